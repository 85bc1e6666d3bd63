from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from task import fit, loaders, score, with_weights


class Client(NumPyClient):
    def __init__(self, context):
        self.train, self.test = loaders(context)

    def fit(self, parameters, config):
        return fit(with_weights(parameters), self.train)

    def evaluate(self, parameters, config):
        return score(with_weights(parameters), self.test)


app = ClientApp(lambda context: Client(context).to_client())
