from flwr.server import ServerApp
from task import Network

from fedekd_app import FedeKD

app = ServerApp()


@app.main()
def main(grid, context):
    FedeKD().start(grid, Network(width=8), context.run_config["rounds"], out=f"results/{context.run_id}")
