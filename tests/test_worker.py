"""A site's SuperNode, on Flower's connection to a stand-in for the SuperLink. And its worker, and the parcels."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from support import run, tiny, weights_in

from fedekd_app.federation import internals, parcels
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.supernode import Worker
from fedekd_app.federation.wire import BadReplyError, read_metrics

pytestmark = pytest.mark.skipif(not internals.can_launch(), reason="this Flower serves only the plug-in")


def message(text="", **records):
    internals.allow_messages()
    return Message(RecordDict({"config": ConfigRecord({"text": text}), **records}), 7, "train")


class SuperLink:
    """The Fleet API. The run of the message "stopped" ends while that is fetched, and "slow" is not yet all there."""

    def __init__(self, *texts):
        self.waiting, self.objects, self.replies, self.calls = list(texts), {}, [], []

    def __getattr__(self, call):
        from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
        from flwr.proto.fab_pb2 import Fab, GetFabResponse

        def answer(request):
            self.calls.append(call)
            return {
                "ActivateNode": lambda: fleet_pb2.ActivateNodeResponse(node_id=7),
                "SendNodeHeartbeat": lambda: heartbeat_pb2.SendNodeHeartbeatResponse(success=True),
                "PullMessages": lambda: fleet_pb2.PullMessagesResponse(**self.next_message()),
                "PullObject": lambda: message_pb2.PullObjectResponse(**self.part(request.object_id)),
                "GetRun": lambda: run_pb2.GetRunResponse(run=run_pb2.Run(fab_hash="hash")),
                "GetFab": lambda: GetFabResponse(fab=Fab(content=f"app {request.hash_str}".encode())),
                "PushMessages": lambda: fleet_pb2.PushMessagesResponse(objects_to_push=self.expect(request)),
                "PushObject": lambda: message_pb2.PushObjectResponse(stored=self.store(request)),
            }.get(call, list)()

        return answer

    def next_message(self):
        from flwr.common.serde import message_to_proto
        from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree

        self.text = self.waiting.pop(0)  # the connection ends when there is none
        if not self.text:
            return {}
        self.sent = message(self.text)
        self.objects |= {key: one.deflate() for key, one in get_all_nested_objects(self.sent).items()}
        return {"messages_list": [message_to_proto(self.sent)], "message_object_trees": [get_object_tree(self.sent)]}

    def part(self, key):
        late, self.text = self.text == "slow", self.text.replace("slow", "whole")
        found = self.text != "stopped"
        return {"object_found": found, "object_available": found and not late, "object_content": self.objects[key]}

    def expect(self, request):
        from flwr.supercore.inflatable.inflatable_object import iterate_object_tree

        self.replies.append((request.messages_list[0].metadata, self.sent.object_id))
        return [part.object_id for part in iterate_object_tree(request.message_object_trees[0])]

    def store(self, request):
        self.objects[request.object_id] = request.object_content
        return True


def test_the_node_answers_each_message_that_arrives_whole_and_leaves_in_good_order(tmp_path, monkeypatch):
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

    def answer(asked, bundle):
        return Message(message(f"{asked.content['config']['text']}, {bundle.decode()}").content, reply_to=asked)

    link, slept = SuperLink("", "slow", "", "stopped", "later"), []
    client = "flwr.supernode.fleet_http_connection.FleetHttpClient"
    monkeypatch.setattr(f"{client}.from_server_address", lambda *_, **__: nullcontext(link))
    monkeypatch.setattr("flwr.supercore.exit.register_signal_handlers", lambda *_: None)
    monkeypatch.setattr(internals, "time", SimpleNamespace(monotonic=lambda: 0.0, sleep=slept.append))
    (authority := tmp_path / "ca.crt").touch()
    internals.answer_messages("unused", authority, ec.generate_private_key(ec.SECP384R1()), answer)
    replies = [inflate_object_from_contents(reply.message_id, link.objects) for reply, _ in link.replies]
    assert [reply.content["config"]["text"] for reply in replies] == ["slow, app hash", "later, app hash"]
    assert all(reply.reply_to_message_id == asked for reply, asked in link.replies)
    assert [link.calls.count(call) for call in ("GetFab", "ConfirmMessageReceived", "DeactivateNode")] == [1, 2, 1]
    assert slept == [3, 0.25]


@pytest.mark.slow
def test_a_worker_that_dies_is_reported_at_once_and_replaced():
    from flwr.common.constant import ErrorCode

    worker = Worker()
    for code in ("pass", "import sys; sys.stdin.buffer.read(1); print(end='\\x80')"):
        worker.command = (sys.executable, "-c", code)
        assert worker.answer(message(), bytes(10**6)).error.code == ErrorCode.CLIENT_APP_CRASHED
    noisy = "import runpy, fedekd_app.federation.client as c; c.answer = lambda m, *_: print('x', flush=True) or m"
    worker.command = (sys.executable, "-c", f"{noisy}; runpy.run_module(c.__name__)")
    assert [worker.answer(message(text), b"").content["config"]["text"] for text in "ab"] == ["a", "b"]
    worker.process.communicate()
    assert worker.process.returncode == 0


def test_a_parcel_comes_back_whole_from_pieces_that_are_alike(monkeypatch):
    monkeypatch.setattr(parcels, "_PIECE_BYTES", 100)
    arrays = ArrayRecord({"z": Array(np.zeros(100)), "a": Array(np.arange(3, dtype=np.uint64))})
    sent = message("kept", arrays=arrays, metrics=MetricRecord({"count": 2, "score": 0.1}))
    before = dict(sent.content)
    pieces = parcels.wrapped(sent).content.config_records
    assert (
        sent.content["config"]["text"] == "kept" and len({one.object_id for one in pieces.values()}) == len(pieces) > 9
    )
    assert parcels.unwrap(sent) and dict(sent.content) == before and list(sent.content["arrays"]) == ["z", "a"]
    assert type(sent.content["metrics"]["count"]) is int and not parcels.unwrap(sent)


@pytest.mark.parametrize("piece", [b"\xff\xff", "text"])
def test_a_parcel_that_cannot_be_read_is_no_reply(piece):
    reply = message(**{"fedekd-parcel-0": ConfigRecord({"fedekd-parcel-0": piece})})
    assert not parcels.unwrap(reply)
    with pytest.raises(BadReplyError, match="not FedeKD's"):
        read_metrics(reply)


@pytest.mark.slow
def test_a_run_in_parcels_is_the_same_run(tmp_path, no_pages):
    settings, records = tiny({"privacy.secure-sum": True, "twin": False}), set()

    def handler(asked, context):
        records.add(tuple(asked.content))
        records.add(tuple((reply := app(asked, context)).content))
        return reply

    run(tmp_path / "parcels", settings, grid=parcels.in_parcels(DirectGrid.simulating(handler, 3)))
    run(tmp_path / "plain", settings)
    assert weights_in(tmp_path / "parcels") == weights_in(tmp_path / "plain")
    assert records == {("config", "fedekd-parcel-0"), ("fedekd-parcel-0",)}
