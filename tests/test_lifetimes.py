"""Nothing that we start outlives us."""

import signal
import subprocess
import sys

import psutil
import pytest
from processes import until

from fedekd_app.deploy import guard
from fedekd_app.deploy.processes import exit_on_signals

# Its child's children ignore polite signals and lose their parent. One has its own session, and one no environment.
PARENT = """
import os, subprocess, sys
from fedekd_app.deploy.processes import ProcessGroup

script = "trap '' TERM HUP; setsid sleep 600 & echo $!; (env -i sleep 600 & echo $!); sleep 600"
with ProcessGroup() as family:
    family.if_killed(remove=sys.argv[1])
    family.if_killed(run=["touch", sys.argv[2]])
    child = family.start(["sh", "-c", script], os.environ, stdout=subprocess.PIPE)
    print(child.pid, int(child.stdout.readline()), int(child.stdout.readline()), flush=True)
    input()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_a_family_ends_with_its_parent(killed, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", PARENT, scratch, tmp_path / "stopped"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        started = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(started) == 3
        started += psutil.Process(parent.pid).children(recursive=True)
        parent.kill() if killed else parent.communicate(b"\n")
    until(lambda: not any(map(guard.alive, started)), 30)
    assert (tmp_path / "stopped").exists() == killed != scratch.exists()


def test_nohup_is_obeyed():
    numbers = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
    before = [signal.getsignal(number) for number in numbers]
    try:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        exit_on_signals()
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and callable(signal.getsignal(signal.SIGTERM))
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
