from types import SimpleNamespace

from fedekd_app.federation.server import transport


class InMemoryGrid:
    """Named as the grid of a simulation is. It answers its oldest message at every tenth look."""

    __module__ = "flwr.simulation"

    def __init__(self):
        self.queue, self.longest, self.looks = [], 0, 0

    def push_messages(self, messages):
        ids = [message.id for message in messages]
        self.queue += ids
        self.longest = max(self.longest, len(self.queue))
        return ids

    def pull_messages(self, ids):
        self.looks += 1
        if self.looks % 10:
            return []
        return [SimpleNamespace(metadata=SimpleNamespace(reply_to_message_id=self.queue.pop(0)))]


def test_a_simulation_keeps_few_messages_waiting_and_sends_them_all_in_order(monkeypatch):
    monkeypatch.setattr(transport, "_DISPATCH_SECONDS", 0)
    messages = [SimpleNamespace(id=str(node), metadata=SimpleNamespace(dst_node_id=node)) for node in range(40)]
    replies = transport.exchange(grid := InMemoryGrid(), messages, 30, workers=2)
    assert [reply.metadata.reply_to_message_id for reply in replies] == [message.id for message in messages]
    assert grid.longest == 12
