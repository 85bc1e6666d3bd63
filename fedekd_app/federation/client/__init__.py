"""The ClientApp. Its imports wait for a message, inside the guard that keeps their errors at home."""

import os
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.parcels import unwrap, wrapped

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    return answer(message, context)


def site_file(context: Context) -> Path | None:
    """A real node's site.toml."""
    file = context.node_config.get("site") or os.environ.get("FEDEKD_SITE")
    return Path(str(file)) if file else None


def answer(message: Message, context: Context, bundle: bytes | None = None) -> Message:
    file, in_a_parcel = site_file(context), unwrap(message)
    outbox = Outbox(message, console=bool(file))

    def work() -> Reply:
        from fedekd_app.federation.startup import quick_imports

        with quick_imports():
            from fedekd_app.federation.client.handlers import serve

        return serve(outbox, context.node_config, file, bundle)

    return wrapped(outbox.reply(work)) if in_a_parcel else outbox.reply(work)
