from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from task import loaders, network

from fedekd_app import respond

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    model, (train, test) = network(), loaders(context)
    return respond(message, context, private=model, proxy=network(width=8), train=train, test=test)
