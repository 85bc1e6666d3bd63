"""What `fedekd status` says, short of real Flower processes."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from support import cli, fedekd, tiny

from fedekd_app.deploy.launch import SIMULATING, simulations
from fedekd_app.deploy.processes import free_port, holding
from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server import monitor
from fedekd_app.federation.server.roster import Roster
from fedekd_app.site.governance.ledger import Ledger


def test_the_server_says_what_has_changed(monkeypatch):
    said, clock = [], SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(notices, "say", said.append)
    monkeypatch.setattr(monitor, "time", clock)
    # site-0 has answered, site-1 has only connected, and site-2's node has gone.
    grid = DirectGrid(None, {1: {}, 2: {}}, {2: "site-1"})
    watch = monitor.Watch(grid, Roster(tiny().site_names, nodes={"site-0": 1, "site-2": 3}), 5, [600.0])
    now = 0
    watch.begin(2)
    for now, awaited in ((0, ["site-1"]), (1, ["site-0"]), (5, ["site-1"]), (240, ["site-1"]), (6000, ["site-1"])):  # noqa: B007
        watch.awaiting(awaited)
    sites = "waiting for site-1; online: site-0, site-1; offline: site-2"
    assert said == [
        f"round 2/5; about 50 min left; {sites}",  # rounds 2 to 5, and the closing exchange
        f"round 2/5, for 4 min; about 46 min left; {sites}",
        f"round 2/5, for 1 h 40 min; about 40 min left; {sites}",
    ]


def test_an_event_comes_back_from_the_log_as_it_was_said(caplog):
    said = [notices.Event("step", "round 2/5  1 s", (2, 5)), notices.Event("completed"), "round 9/9 of the cup"]
    with caplog.at_level("INFO", "flwr"):
        for event in said:
            notices.say(event)
    heard = notices.read(caplog.text)
    assert heard == said
    assert [(event.kind, event.progress) for event in heard] == [("step", (2, 5)), ("completed", None), ("note", None)]


def logged(out, *lines):
    out.mkdir(parents=True)
    (out / "flower.log").write_text("".join(f"\x1b[92mINFO \x1b[0m: FedeKD: {line}\n" for line in lines))
    return out


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        (["step 1/1: round 1/1", "status: closing", "a table", "completed"], ["completed", "a table"]),
        (
            ["step 1/9: round 1/9", "failed: no room", "north: why"],
            ["failed", "no room", "north: why", "last: round 1/9"],
        ),
        (
            ["failed: once", "started: again", "step: resuming after round 4"],
            ["stopped", "last: resuming after round 4", "fedekd run --resume --out 'results/a b' goes on"],
        ),
    ],
)
def test_how_a_simulation_ended(lines, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logged(tmp_path / "results/a b", *lines)
    assert cli("status") == "results/a b: " + "\n  ".join(shown) + "\n"
    assert cli("stop").startswith("nothing is running")


def test_a_running_simulation_is_found_by_its_own_mark_alone(tmp_path):
    out = logged(
        tmp_path / "out", "status: round 1/3", "step 1/3: round 1/3  9 s", "status: round 2/3; waiting for north"
    )
    marks = (f"{os.getpid()}:{out}", f"{os.getppid()}:{tmp_path}")
    children = [subprocess.Popen(["sleep", "60"], env=os.environ | {SIMULATING: mark}) for mark in marks]
    try:
        assert tmp_path not in simulations()
        assert cli("status", out) == f"{out}: running\n  round 2/3\n  waiting for north\n  last: round 1/3  9 s\n"
        with pytest.raises(FedeKDError, match="another run is writing"):
            cli("run", "--out", out)
    finally:
        for child in children:
            child.kill()
            child.wait()
    with pytest.raises(FedeKDError, match="holds no run"):
        cli("stop", tmp_path)


def test_a_site_sees_itself(tmp_path):
    cli("provision", f"127.0.0.1:{free_port()}", "north", "--out", tmp_path)
    state = (site := tmp_path / "sites/north") / "state"
    assert "north: not running\n  waiting for the coordinator at" in cli("status", site)
    assert not state.exists()
    for entry in ({"type": "query", "terms": {"rounds": 9}}, *({"type": "train", "round": n} for n in (1, 2))):
        Ledger(state / "first").append(entry)
    Ledger(state).append({"type": "train", "round": 3, "refusal": "fedekd:data:north"})
    with holding(state):
        status = cli("status", site)
    assert all(text in status for text in ("north: running", "answered round 2/9", " left", "cannot use its data"))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units_and_an_older_federation_gains_them(tmp_path):
    cli("provision", "hub", "north", "--out", tmp_path)
    units = [tmp_path / "coordinator/fedekd-coordinator.service", tmp_path / "sites/north/fedekd-site.service"]
    for unit in units:
        unit.unlink()
    cli("provision", "hub", "north", "--out", tmp_path)
    for unit in units:  # systemd checks that the program exists
        unit.write_text(unit.read_text().replace("/opt/fedekd/bin/fedekd", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert not done.returncode and "fedekd-" not in done.stderr, done.stderr


@pytest.mark.slow
def test_help_explains_an_argument():
    assert "A run's folder" in fedekd("status", "--help").stdout
