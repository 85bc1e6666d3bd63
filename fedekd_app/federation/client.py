"""The ClientApp. Its imports wait for a message, inside the guard that keeps their errors at home."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedekd_app.federation.outbound import Answer, Outbox

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    outbox = Outbox(message, console="site" in context.node_config)

    def work() -> Answer:
        from fedekd_app.federation.tuning import quick_imports

        with quick_imports():
            from fedekd_app.federation.serving import serve

        return serve(outbox, context.node_config)

    return outbox.reply(work)
