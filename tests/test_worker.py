"""The resident worker, against a stand-in for its SuperNode."""

import threading
from types import SimpleNamespace

import pytest

from fedekd_app.federation import internals

pytestmark = pytest.mark.skipif(not internals.can_launch(), reason="this Flower serves only the plug-in")


class NoMoreTasksError(Exception):
    pass


class SuperNode:
    """Each task is the number of looks after which its message is whole, or None if the node gave up fetching it."""

    def __init__(self, **tasks):
        self.looks, self.pending, self.ended, self.lock = tasks, list(tasks), {}, threading.Lock()
        self.current, self.patience = None, 200

    def AcquireTask(self, request):  # noqa: N802 (Flower's name)
        with self.lock:
            busy = self.current and self.current not in self.ended and self.looks[self.current] is not None
            if not (busy or self.pending):
                raise NoMoreTasksError
            self.current = self.current if busy else self.pending.pop(0)
            return SimpleNamespace(token="" if busy else self.current)

    def pull(self, name):
        with self.lock:
            self.patience -= 1
            assert self.patience > 0, "the worker is stuck"
            if self.looks[name]:
                self.looks[name] -= 1
            return SimpleNamespace(object_found=True, object_available=self.looks[name] == 0, object_content=b"x")

    def client(self, interceptors, **_):
        name = interceptors[-1]
        return SimpleNamespace(
            name=name,
            AcquireTask=self.AcquireTask,
            PullObject=lambda request: self.pull(name),
            SendTaskHeartbeat=lambda request: SimpleNamespace(success=True),
            PushTaskOutput=lambda request: self.ended.update({name: request.sub_status}),
            close=lambda: None,
        )


def test_a_message_that_will_never_arrive_gives_way_and_a_slow_one_does_not(tmp_path, monkeypatch):
    from flwr.proto.node_pb2 import Node
    from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
    from flwr.supercore.inflatable.inflatable_utils import pull_objects

    def pull_task_input(task):
        pull_objects(["a", "b", "c"], make_pull_object_fn_protobuf(task.PullObject, Node(), 1), initial_backoff=0)
        return task.name, None, None, SimpleNamespace(content=b"")

    node, answered = SuperNode(slow=30, stopped=None, stopped_too=None, later=0), []
    monkeypatch.setattr(internals, "_POLL_SECONDS", 0)
    monkeypatch.setattr("flwr.supercore.runtime.RuntimeHttpClient.from_server_address", node.client)
    monkeypatch.setattr("flwr.supercore.interceptors.RuntimeTokenHttpInterceptor", str)
    runtime = "flwr.supernode.runtime.run_clientapp"
    monkeypatch.setattr(f"{runtime}.pull_task_input", pull_task_input)
    monkeypatch.setattr(f"{runtime}.push_message", lambda task, reply, context: answered.append(reply))
    (secret := tmp_path / "secret").write_bytes(b"0" * 32)
    with pytest.raises(NoMoreTasksError):
        internals.answer_messages("unused", secret, lambda message, context, bundle: message)
    assert answered == ["slow", "later"]
    assert node.ended == {"slow": "completed", "stopped": "stopped", "stopped_too": "stopped", "later": "completed"}
