from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from task import network

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config["rounds"]
    result = FedAvg().start(grid, ArrayRecord(network().state_dict()), num_rounds=rounds)
    print(f"final score: {result.evaluate_metrics_clientapp[rounds]['score']:.3f}")
