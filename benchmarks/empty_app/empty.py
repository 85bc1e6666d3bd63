"""One empty exchange between apps that import torch."""

import time

import torch  # noqa: F401
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    while len(nodes := list(grid.get_node_ids())) < 6:
        time.sleep(0.02)
    grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
    print("starting with every node", flush=True)


@client.query()
def answer(message: Message, context: Context) -> Message:
    return Message(RecordDict(), reply_to=message)
