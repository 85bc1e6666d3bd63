from flwr.clientapp import ClientApp
from task import LOSS, Network, auc, loaders

from fedekd_app import respond

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message, context):
    train, test = loaders(context)
    own = {"loss": LOSS, "metrics": auc, "batch_keys": ((0, 1), 2)}
    return respond(message, context, private=Network(), proxy=Network(width=8), train=train, test=test, **own)
