from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from task import Network, weights_of


def components(context):
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters(weights_of(Network())))
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["rounds"]))


app = ServerApp(server_fn=components)
