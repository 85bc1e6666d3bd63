"""A Grid that calls the ClientApp in this process, for small simulations and for tests."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedekd_app.federation import internals
from fedekd_app.federation.allowlist import Scalar
from fedekd_app.federation.simulated import InProcess

Handler = Callable[[Message, Context], Message | None]


class DirectGrid(Grid):
    """`nodes` maps node ids to their node configs. A handler that returns None has lost its reply."""

    def __init__(
        self, handler: Handler, nodes: Mapping[int, dict[str, Scalar]], names: Mapping[int, str] | None = None
    ) -> None:
        internals.allow_messages()
        self.handler, self.nodes, self.names = handler, dict(nodes), dict(names or {})
        #: Where the nodes answer, if not here and one after another.
        self.pool: Executor | None = None
        self._replies: dict[str, Message] = {}
        self._ids = itertools.count()

    @classmethod
    def simulating(cls, handler: Handler, count: int) -> "DirectGrid":
        nodes = (InProcess({"partition-id": index, "num-partitions": count}) for index in range(count))
        return cls(handler, dict(enumerate(nodes, 100)))

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def get_nodes(self) -> Iterable[Any]:
        return internals.named_nodes({node: self.names.get(node, "") for node in self.get_node_ids()})

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = {str(next(self._ids)): message for message in messages}
        for key, message in by_id.items():
            internals.set_message_id(message, key)
        nodes = (message.metadata.dst_node_id for message in by_id.values())
        contexts = (Context(1, node, self.nodes[node], RecordDict(), {}) for node in nodes)
        replies = (self.pool.map if self.pool else map)(self.handler, by_id.values(), contexts)
        self._replies |= {key: reply for key, reply in zip(by_id, replies, strict=True) if reply}
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def set_run(self, run: Any) -> None:
        raise NotImplementedError("a DirectGrid belongs to no Flower run")

    @property
    def run(self) -> Any:
        raise NotImplementedError("a DirectGrid belongs to no Flower run")

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def simulated_grid(sites: int) -> DirectGrid:
    return DirectGrid.simulating(_site, sites)


def _site(message: Message, context: Context) -> Message:
    """Our ClientApp. A site sets its number of threads, which the server's sums must not follow."""
    import torch

    from fedekd_app.federation.client import app

    threads = torch.get_num_threads()
    try:
        return app(message, context)
    finally:
        torch.set_num_threads(threads)
