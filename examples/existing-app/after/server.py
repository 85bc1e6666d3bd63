from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from task import network

from fedekd_app import FedeKD

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config["rounds"]
    result = FedeKD().start(grid, ArrayRecord(network(width=32).state_dict()), num_rounds=rounds)
    print(f"final accuracy: {result.evaluate_metrics_clientapp[rounds]['score']:.3f}")
    print(f"alone: {result.evaluate_metrics_clientapp[rounds]['local-score']:.3f}")
