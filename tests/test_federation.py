"""The strategy and the sites, with messages passed in this process."""

import json
import random
import time

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from safetensors.torch import load_file
from support import MARKER, result_in, round_of, run, scores, site_of, table_experiment, tiny, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import allowlist
from fedekd_app.federation.client import app, egress
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.jobs import _count_nodes
from fedekd_app.federation.simulated import InProcess
from fedekd_app.methods.fedekd import FedeKDMethod
from fedekd_app.methods.registry import method_for
from fedekd_app.site.arms import Arm
from fedekd_app.storage import tensorfile

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
NORMED = """
from torch import nn
def build(shape, n):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, n))
"""


def tampering(change, site=1, round=1):
    def handler(message, context):
        reply = app(message, context)
        if (site_of(context), round_of(message)) == (site, round):
            change(reply.content)
        return reply

    return handler


def recording(replies):
    def handler(message, context):
        replies.append(app(message, context))
        return replies[-1]

    return handler


def test_a_run_leaves_its_results(tmp_path):
    result = run(tmp_path, tiny({"model.private": "mlp-small,cnn-small,linear"}))
    assert result == result_in(tmp_path)
    assert (result["format_version"], result["status"], result["metric"]) == (2, "completed", "accuracy")
    assert [row["round"] for row in result["rounds"]] == [1, 2]
    assert all(site["delta"] == site["score"] - site["local_score"] for site in result["sites"].values())
    assert sum(site["n_train"] + site["n_validation"] + site["n_test"] for site in result["sites"].values()) == 210
    assert {key: tuple(value.shape) for key, value in load_file(tmp_path / "proxy.safetensors").items()} == {
        "1.weight": (10, 64),
        "1.bias": (10,),
    }


class Shuffling(DirectGrid):
    def pull_messages(self, message_ids):
        return random.sample(replies := list(super().pull_messages(message_ids)), len(replies))


@pytest.mark.slow
def test_the_seed_alone_decides_the_result(tmp_path):
    changes = {"data.sites": 5, "federation.fraction": 0.8, "rounds": 3}
    first = run(tmp_path / "first", tiny(changes))
    nodes = {node: InProcess({"partition-id": index}) for index, node in enumerate([9, 3, 700, 1, 42])}
    run(tmp_path / "shuffled", tiny(changes), grid=Shuffling(app, dict(sorted(nodes.items()))))
    other = run(tmp_path / "other", tiny(changes | {"seed": 1}))
    assert weights_in(tmp_path / "first") == weights_in(tmp_path / "shuffled") != weights_in(tmp_path / "other")
    chosen, others = ([sorted(row["sites"]) for row in result["rounds"]] for result in (first, other))
    assert {len(names) for names in chosen} == {4} and chosen != others


def test_a_site_goes_on_from_its_own_model_after_sitting_out(tmp_path, monkeypatch):
    entries, exits, step = {}, {}, Arm.step

    def noted(arm, broadcast, site):
        if type(arm) is not Arm:
            return step(arm, broadcast, site)
        entries.setdefault(site.name, []).append(tensorfile.checksum(arm.state.private.state()))
        payload = step(arm, broadcast, site)
        exits.setdefault(site.name, []).append(tensorfile.checksum(arm.state.private.state()))
        return payload

    monkeypatch.setattr(Arm, "step", noted)
    run(tmp_path, tiny({"rounds": 3}), lambda m, c: None if (site_of(c), round_of(m)) == (1, 2) else app(m, c))
    assert {name: len(hashes) for name, hashes in exits.items()} == {"site-0": 4, "site-1": 3, "site-2": 4}
    assert all(entries[name][1:] == exits[name][:-1] for name in exits)
    assert len({digest for hashes in exits.values() for digest in hashes}) == 11


def test_batch_norm_buffers_are_averaged_and_counters_take_the_maximum(tmp_path):
    (tmp_path / "normed.py").write_text(NORMED)
    replies = []
    result = run(
        tmp_path / "out", tiny({"model.proxy": "normed:build", "model.code-dir": str(tmp_path)}), recording(replies)
    )
    proxy, last = (
        load_file(tmp_path / "out" / "proxy.safetensors"),
        [r.content for r in replies if "arrays" in r.content][-3:],
    )
    means, sizes = zip(
        *((c["arrays"]["1.running_mean"].numpy(), c["metrics"]["num-examples"]) for c in last), strict=True
    )
    np.testing.assert_allclose(proxy["1.running_mean"], np.average(means, 0, sizes), atol=1e-6)
    counter = proxy["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape) == (torch.int64, ())
    assert counter == 2 * -(-max(scores(result, "n_train").values()) // 16)


def weight(value):
    return lambda content: content["arrays"].__setitem__("1.bias", Array(value))


def figure(name, value):
    return lambda content: content["metrics"].__setitem__(name, value)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (weight(np.full(10, np.nan, np.float32)), "not finite"),
        (weight(np.full(10, 1e30, np.float32)), "plausible size"),
        (weight(np.zeros(1, np.float32)), "wrong shape"),
        (weight(np.zeros(10, np.int32)), "not finite numbers"),
        (weight(np.zeros(1_000_000, np.float32)), "far more bytes"),
        (lambda content: content["arrays"].pop("1.bias"), "wrong keys"),
        (lambda content: content.__setitem__("arrays", ArrayRecord()), "wrong keys"),
        (lambda content: setattr(content["arrays"]["1.bias"], "data", b"junk"), "cannot be decoded"),
        (figure("num-examples", 0), "reported 0 training samples"),
        (figure("num-examples", -5), "reported -5"),
        (figure("num-examples", 10**12), "reported 1000000000000"),
        (figure("num-examples", 5000), "after declaring"),
        (figure("val-score", float("nan")), "not a finite number"),
        (lambda content: content["site"].__setitem__("name", "site-0"), "another site's name"),
        (lambda content: content.pop("metrics"), "not FedeKD's"),
    ],
)
@pytest.mark.slow
def test_a_bad_reply_is_left_out_by_name(change, why, tmp_path, without_site_1):
    result = run(tmp_path, tiny(), tampering(change))
    assert list(result["rounds"][0]["left_out"]) == ["site-1"]
    assert why in result["rounds"][0]["left_out"]["site-1"]
    assert weights_in(tmp_path) == without_site_1


@pytest.fixture(scope="module")
def without_site_1(tmp_path_factory):
    out = tmp_path_factory.mktemp("lost")
    run(out, tiny(), lambda m, c: None if (site_of(c), round_of(m)) == (1, 1) else app(m, c))
    return weights_in(out)


def test_a_late_reply_is_never_used(tmp_path, without_site_1):
    class Late(DirectGrid):
        held = None

        def pull_messages(self, message_ids):
            replies = list(super().pull_messages(message_ids))
            for reply in replies:
                if self.held is None and reply.metadata.group_id == "1" and reply.content["site"]["name"] == "site-1":
                    self.held = reply
            late = [self.held] if any(reply.metadata.group_id == "2" for reply in replies) else []
            return [reply for reply in replies if reply is not self.held] + late

    result = run(tmp_path, tiny(), grid=Late.simulating(app, 3))
    assert result["rounds"][0]["left_out"] == {"site-1": "did not answer in time"}
    assert weights_in(tmp_path) == without_site_1


def test_when_every_site_diverges_the_run_fails_and_keeps_the_last_good_state(tmp_path):
    with pytest.raises(FederationError, match=r"0 of the 2 replies.*site-0 reached a loss that is not finite"):
        run(tmp_path, tiny({"train.lr": 1e30, "train.optimizer": "sgd"}))
    assert result_in(tmp_path)["status"] == "failed"
    assert not list(tmp_path.glob("sites/*/model")) and not (tmp_path / "proxy.safetensors").exists()
    assert {path.name for path in tmp_path.glob("sites/*/state/round-*")} == {"round-0.safetensors"}


def test_running_out_of_memory_names_the_setting_to_lower(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FedeKDMethod, "client_update", exhausted)
    with pytest.raises(FederationError, match=r"ran out of memory: lower runtime\.workers"):
        run(tmp_path, tiny())


def test_a_missing_site_is_named_and_a_single_site_works(tmp_path):
    with pytest.raises(FederationError, match="absent: site-2"):
        run(tmp_path / "short", tiny({"federation.start-timeout": 0.2}), grid=DirectGrid.simulating(app, 2))
    assert list(run(tmp_path / "one", tiny({"data.sites": 1}))["sites"]) == ["site-0"]


def test_nodes_that_appear_late_are_in_round_one(tmp_path):
    class Slow(DirectGrid):
        full_at = time.monotonic() + 0.6

        def get_node_ids(self):
            return list(self.nodes)[: None if time.monotonic() > self.full_at else 1]

    assert len(run(tmp_path, tiny(), grid=Slow.simulating(app, 3))["rounds"][0]["sites"]) == 3


def test_spare_nodes_are_counted_and_then_ignored(tmp_path):
    grid = DirectGrid.simulating(app, 5)
    assert _count_nodes(grid, 1) == 5
    assert len(run(tmp_path, tiny(), grid=grid)["sites"]) == 3


def test_a_checkout_in_the_code_folder_never_replaces_the_running_package(tmp_path):
    (tmp_path / "fedekd_app").mkdir()
    (tmp_path / "fedekd_app" / "__init__.py").write_text("raise ImportError")
    assert type(method_for(tiny({"model.code-dir": str(tmp_path)}))) is FedeKDMethod


def test_a_node_cannot_take_another_sites_name(tmp_path):
    nodes = {node: InProcess({"partition-id": index}) for node, index in ((1, 0), (2, 1), (3, 2))}
    grid = DirectGrid(app, nodes, names={1: "site-0", 2: "site-1", 3: "visitor"})
    with pytest.raises(FederationError, match="absent: site-2"):
        run(tmp_path, tiny({"federation.start-timeout": 0.2}), grid=grid)


def test_only_the_closed_list_leaves_and_the_ledger_holds_it(tmp_path):
    file, replies = table_experiment(tmp_path / MARKER, head='rounds = 2\nmethod = "fedekd-plus"', note=MARKER), []
    run(tmp_path / "out", load_settings(file), recording(replies))
    shapes = {"moments": (3, 7), "pool": (), "rows": (), "slices": (2, 6), "losses": (24,)}
    shapes |= {"hessian": (1, 17 * 18 // 2), "right": (5, 24, 1, 17)}
    for content in (reply.content for reply in replies):
        assert set(content) <= {"arrays", "metrics", "site"}
        assert set(content["metrics"]) <= allowlist.ALLOWED_METRICS
        assert all(isinstance(value, int | float) for value in content["metrics"].values())
        assert set(content["site"]) <= {"name", "buffers", "precision", "device"}
        assert MARKER not in repr(content)
        assert {key: tuple(array.shape) for key, array in content.get("arrays", {}).items()} in ({}, shapes)
    ledger = [json.loads(line) for line in (tmp_path / "out/sites/north/ledger.jsonl").read_text().splitlines()]
    sent = [reply.content for reply in replies if reply.content["site"]["name"] == "north"]
    assert [(entry["sha256"], entry["bytes"]) for entry in ledger] == [
        (egress.hash_of(c), egress.size_of(c)) for c in sent
    ]
    assert [entry["round"] for entry in ledger] == [0, 1, 2, 3]


@pytest.mark.parametrize("leak", ["metric", "weights", "exception"])
def test_a_method_cannot_send_more(leak, tmp_path, monkeypatch):
    def update(self, state, broadcast, site):
        if leak == "exception":
            raise ValueError(MARKER)
        site.metrics.update({MARKER: 1.0} if leak == "metric" else {})
        return state, state.private.model.state_dict() if leak == "weights" else broadcast

    monkeypatch.setattr(FedeKDMethod, "client_update", update)
    replies = []
    with pytest.raises(FederationError):
        run(tmp_path, tiny({"twin": False}), recording(replies))
    assert [reply.error.reason for reply in sorted(replies[3:], key=lambda r: r.error.reason)] == [
        f"fedekd:error:site-{n}" for n in range(3)
    ]
    assert MARKER not in (tmp_path / "result.json").read_text()


@pytest.mark.parametrize("fault", ["cell", "image"])
def test_a_data_errors_text_stays_in_the_sites_log(fault, tmp_path):
    file = table_experiment(tmp_path)
    if fault == "cell":
        (tmp_path / "north.csv").write_text((tmp_path / "north.csv").read_text().replace("east", MARKER, 1))
    else:
        (tmp_path / "a").mkdir()
        (tmp_path / "a" / f"{MARKER}.png").write_text(MARKER)
        file.write_text('[task]\nclasses=["a","b"]\nimage=[1,8,8]\n[sites.north]\ndata="."')
    replies, out = [], tmp_path / ".out"
    with pytest.raises(FederationError, match="site north cannot use its data") as raised:
        run(out, load_settings(file), recording(replies))
    assert MARKER not in str(raised.value) + repr(replies)
    assert [path for path in out.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()] == [
        out / "sites/north/site.log"
    ]


def test_a_deployed_site_decides_its_own_data_and_model(tmp_path):
    settings = load_settings(table_experiment(tmp_path))
    nodes = {}
    for node, name in enumerate(settings.site_names):
        own = f'name = "{name}"\ndata = "{name}.csv"\nstate = "{name}"\nmodel = "mlp"\n'
        (tmp_path / f"{name}.toml").write_text(own + "policy.require-approval = false")
        nodes[node] = {"site": str(tmp_path / f"{name}.toml")}
    hostile = {
        name: {"data": "/nowhere", "model": "linear", "share-class-counts": True} for name in settings.site_names
    }
    deployed = run(
        tmp_path / "deployed",
        load_settings(tmp_path / "experiment.toml", {"sites": hostile}),
        grid=DirectGrid(app, nodes),
    )
    assert scores(deployed) == scores(run(tmp_path / "simulated", settings))
    assert set(scores(deployed, "class_counts").values()) == {None}
    # Twelve test samples make a small class, whose size an exact AUROC would tell.
    assert result_in(tmp_path / "simulated")["sites"]["north"]["auroc"]
    others = ("log_loss", "auroc", "kappa", "balanced_accuracy")
    assert [key for key in others if deployed["sites"]["north"][key] is not None] == ["log_loss"]
    assert deployed["sites"]["north"]["undefined"]["auroc"] == "a class has fewer than 10 test samples"
    assert not (tmp_path / "deployed" / "sites").exists()
    assert (tmp_path / "north" / deployed["experiment"] / "model" / "model.json").exists()


def test_a_real_node_without_its_file_takes_no_paths_from_the_run(tmp_path):
    with pytest.raises(FederationError, match="cannot work with these settings"):
        run(tmp_path, tiny(), grid=DirectGrid(app, {1: {"partition-id": 0, "direct": True}}))
    assert not (tmp_path / "sites").exists()
