"""Leaving a run, watching it and stopping it, as its user would, with real processes."""

import os
import pty
import shlex
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from processes import FRAGILE, federation, finished, until
from support import fedekd, run, table_experiment, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.deploy import guard
from fedekd_app.deploy.launch import simulations
from fedekd_app.deploy.processes import ProcessGroup, quiet_environment

pytestmark = pytest.mark.drill
SITES = ("north", "south")


@contextmanager
def terminal(family, folder, *command):
    """An interactive shell in which the command is typed. The block's end closes its window."""
    window, line = pty.openpty()
    # The shell leads a session, so the first terminal that it opens becomes its own.
    name = os.ttyname(line)
    shell = family.start(
        ["sh", "-c", f"exec bash --norc -i <{name} >{name} 2>&1"], quiet_environment() | {"HISTFILE": ""}, cwd=folder
    )
    os.write(window, f"{shlex.join(map(str, command))}; echo $? > returned\n".encode())
    yield
    started = psutil.Process(shell.pid).children()
    os.close(line)
    os.close(window)
    shell.wait(60)
    until(lambda: not any(map(guard.alive, started)), 60)


def shows(text, *arguments, **options):
    return until(lambda: text in (output := fedekd("status", *arguments, **options).stdout) and output)


def test_a_detached_simulation_outlives_its_terminal_and_stops_whole(tmp_path):
    file, out = (
        table_experiment(tmp_path, head="rounds = 3\nruntime.workers = 1\nruntime.engine = 'ray'"),
        tmp_path / "out",
    )
    run(tmp_path / "unbroken", load_settings(file))
    file.write_text(file.read_text() + 'model = "fragile:build"\n')
    (tmp_path / "fragile.py").write_text(FRAGILE)
    (tmp_path / "hold-2").touch()
    with ProcessGroup() as family:
        with terminal(family, tmp_path, "fedekd", "run", file, "--out", "out", "--detach"):
            until((tmp_path / "returned").exists)
        assert (tmp_path / "returned").read_text() == "0\n"
        assert "another run is writing" in fedekd("run", file, "--out", out, check=False).stderr
        until((tmp_path / "holding").exists)
        status = shows("round 2/3\n", cwd=tmp_path)
        assert all(text in status for text in (": running", " left\n", "waiting for ", "online: north, south"))

        started = simulations()[out].children(recursive=True)
        assert "stopped\n  last: round 1/3" in fedekd("stop", cwd=tmp_path).stdout
        assert len(started) > 8 and not any(map(guard.alive, started))
        assert fedekd("status", out, "--wait", check=False).returncode == 1

        (tmp_path / "hold-2").unlink()
        resume = ["fedekd", "run", "--resume", "--out", out, "--detach"]
        assert family.start(resume, quiet_environment(), stdout=subprocess.DEVNULL).wait() == 0
        assert "site mean" in fedekd("status", out, "--wait").stdout
    assert weights_in(out) == weights_in(tmp_path / "unbroken")


def test_a_deployed_run_is_left_watched_stopped_and_resumed(tmp_path):
    file, out = table_experiment(tmp_path, head="rounds = 3"), tmp_path / "out"
    run(tmp_path / "unbroken", load_settings(file))
    with federation(tmp_path, SITES) as fed:
        north = fed.make_fragile("north")
        (north / "hold-2").touch()
        assert "coordinator is not running" in fedekd("status", fed.hub, check=False).stderr
        fed.coordinator()
        fed.site("south")
        assert "offline: north" in shows("online: south", fed.hub)

        with terminal(fed.family, tmp_path, fed.hub / "run.sh", file, "--out", out):
            until((out / "checkpoints").exists)
        assert "online: south\n  offline: north" in shows("waiting for north\n", fed.hub)
        fed.site("north")
        until((north / "holding").exists)
        status = shows("waiting for north\n  online: north, south", fed.hub, "--out", "out")
        assert "round 2/3" in status and " left\n" in status
        assert all(text in fedekd("status", north).stdout for text in ("north: running", "round 1/3", "at work"))
        assert "waiting for the coordinator, which" in fedekd("status", north.with_name("south")).stdout

        flower = quiet_environment() | {"FLWR_HOME": str(fed.hub / "state/flwr")}
        assert "stopped\n  last: round 1/3" in fedekd("stop", "--superlink", "fedekd", env=flower).stdout
        interrupted = fed.submit("--resume", "--out", out)
        interrupted.says("resuming after round 1")
        interrupted.process.send_signal(signal.SIGINT)
        finished(interrupted, 130)
        assert ": stopped" in fedekd("status", fed.hub).stdout
        shows(": stopped", out)

        assert "already holds a result" in finished(fed.submit(file, "--out", out, "--detach"), 1)
        assert f"fedekd status {fed.hub}" in finished(fed.submit("--resume", "--out", out, "--detach"))
        (north / "hold-2").unlink()
        assert "site mean" in fedekd("status", fed.hub, "--wait").stdout
        assert "report.html" in fedekd("status", north).stdout
        assert fed.final_weights(out, SITES) == weights_in(tmp_path / "unbroken")
