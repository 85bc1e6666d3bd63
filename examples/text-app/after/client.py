from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from task import MODELS, adamw, loaders, network

from fedekd_app import respond

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    model, (train, test) = network(MODELS[context.node_config["partition-id"] % len(MODELS)]), loaders(context)
    proxy = network(layers=1, head_only=True)
    return respond(message, context, private=model, proxy=proxy, train=train, test=test, optimizer=adamw(model))
