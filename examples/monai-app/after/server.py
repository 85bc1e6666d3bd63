from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from task import network

from fedekd_app import FedeKD

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config["rounds"]
    strategy = FedeKD(settings={"train.epochs": 1, "proxy.epochs": 1})
    result = strategy.start(grid, network(width=8), num_rounds=rounds)
    print(f"final score: {result.evaluate_metrics_clientapp[rounds]['score']:.3f}")
