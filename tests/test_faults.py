"""Torn, damaged and stray files, and other faults that need no training to show."""

import resource
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Message, RecordDict
from support import tiny

from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.roster import Roster
from fedekd_app.federation.study import runner
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.site.store import SiteState, Store
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import append_line

ROW = {"round": 1, "seconds": 2.0, "bytes_up": 3, "bytes_down": 4, "finished_at": 5.0, "sites": {}, "left_out": {}}


def test_a_log_holds_whole_lines_only(tmp_path):
    (log := tmp_path / "ledger.jsonl").write_text("first\nsec")
    append_line(log, "second")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        with pytest.raises(FedeKDError, match=r"cannot write to .*ledger\.jsonl"):
            append_line(log, "more than fits")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert log.read_text() == "first\nsecond\n"


@pytest.mark.parametrize("line", [b"{", b"\xff", b"[]", b'{"format_version": 1}'])
def test_a_damaged_round_is_named_by_its_line(line, tmp_path):
    RunFolder(tmp_path).log_round(ROW)
    with (tmp_path / "rounds.jsonl").open("ab") as log:
        log.write(line + b"\n")
    with pytest.raises(FedeKDError, match=r"line 2 of .*rounds\.jsonl is damaged: delete that line"):
        RunFolder(tmp_path).rounds()


def test_stray_copies_of_a_checkpoint_are_named_and_kept(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path, tiny())
    checkpoints.save({}, Progress(round=1))
    copy = shutil.copy(tmp_path / "round-1.safetensors", tmp_path / "round-1 (copy).safetensors")
    assert checkpoints.load()[1].round == 1 and f"{copy} is not named as a checkpoint" in caplog.text
    shutil.copy(copy, tmp_path / "round-3.safetensors")
    with pytest.raises(FedeKDError, match=r"round-3\.safetensors is a copy of another checkpoint: move it"):
        checkpoints.load()
    for round in range(2, 6):
        checkpoints.save({}, Progress(round=round))
    assert (tmp_path / "round-3.safetensors.kept-1").read_bytes() == copy.read_bytes()


def test_a_site_prunes_only_its_own_state(tmp_path):
    store, own = Store(tmp_path, {}, durable=False), [f"round-{name}.safetensors" for name in ("0", "1 copy", "2")]
    for name in own:
        (tmp_path / name).write_text("mine")
    for round in range(1, 7):
        store.save(round, {}, SiteState(), accepted=round - 1)
    assert store.rounds() == [0, 4, 5, 6]
    assert sum(path.read_bytes() == b"mine" for path in tmp_path.iterdir()) == len(own)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaded_state_does_not_map_its_file(tmp_path):
    tensorfile.save(path := tmp_path / "state", {"weight": torch.ones(5000)}, {})
    tensors, _ = tensorfile.load(path)
    assert str(path) not in Path("/proc/self/maps").read_text() and tensors["weight"].sum() == 5000


@pytest.mark.parametrize(("count", "leaves"), [(np.array(7), True), (np.arange(30), False)])
def test_an_integer_buffer_leaves_only_in_its_declared_shape(count, leaves):
    DirectGrid(None, {})  # lets messages be made
    reply = Reply(weights={"count": count}, like={"count": np.array(0)})
    assert Outbox(Message(RecordDict(), 1, "train"), "north").reply(lambda: reply).has_content() == leaves


@pytest.mark.parametrize(
    ("kind", "nodes", "cause"),
    [("InMemoryGrid", 1, "Ray is still starting"), ("HttpGrid", 1, "yet to answer"), ("HttpGrid", 0, "not connected")],
)
def test_a_start_that_times_out_gives_its_cause_and_the_setting(kind, nodes, cause):
    grid = type(kind, (DirectGrid,), {}).simulating(lambda *_: None, nodes)
    with pytest.raises(FederationError, match=rf"{cause}.*federation\.start-timeout"):
        Roster(["north"]).assemble(grid, lambda node: Message(RecordDict(), node, "query"), 0.01, wanted=1, needed=1)


def test_a_study_names_a_change_of_precision_once(caplog):
    hardware = runner._Hardware()
    for label, precision in enumerate(("bfloat16", "bfloat16", "float32", "float32")):
        result = {"sites": {"north": {"precision": precision, "device": "cpu"}}}
        cell = SimpleNamespace(dataset="digits", label=f"cell {label}", settings=tiny())
        hardware.note(cell, SimpleNamespace(completed=True, result=result.copy))
    (warning,) = caplog.messages
    assert "cell 2 trained in float32 on cpu, and earlier cells in bfloat16 on cpu" in warning


def test_a_study_sets_a_damaged_twin_aside(tmp_path):
    for name in "ab":
        tensorfile.save(tmp_path / f"{name * 16}.safetensors", {"weight": torch.ones(9)}, {})
    damaged = tmp_path / f"{'a' * 16}.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    runner._set_damaged_twins_aside(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".kept-1", ".safetensors"] and not damaged.exists()
