"""Starting Flower's programs so that they call nobody, and ending them with all that they started."""

import ctypes
import os
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import Timeout

from fedekd_app.errors import FedeKDError
from fedekd_app.files import lock, unwritable

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_PR_SET_PDEATHSIG = 1


def quiet_environment() -> dict[str, str]:
    """Flower starts its helpers by name, so this interpreter's scripts come first on the path."""
    scripts = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).absolute().parent)]
    path = os.pathsep.join([*(p for p in scripts if Path(p, "flwr").exists()), os.environ.get("PATH", "")])
    return {**os.environ, **QUIET, "PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}


def simulation_environment(scratch: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses where it runs unless HOME has this file, so it gets a HOME of its own."""
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    caches = {"XDG_CACHE_HOME": str(Path.home() / ".cache"), "PYTHONUSERBASE": site.getuserbase()}
    environment = caches | quiet_environment() | {"HOME": str(scratch), "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("FEDEKD_SITE", None)
    if "RAY_ADDRESS" not in environment:
        # Despite its name, the second keeps Ray on 127.0.0.1 on Linux too.
        environment |= {"RAY_TMPDIR": str(scratch), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return environment


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@contextmanager
def holding(state: Path) -> Iterator[None]:
    """Prove that a service can write to its state folder, and that no second one is using it."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=state).close()
        held = lock(state / ".service.lock", timeout=0).acquire()
    except Timeout:
        raise FedeKDError(f"another process is already serving from {state}") from None
    except OSError as error:
        raise unwritable(state, error) from None
    with held:
        yield


def exit_on_signals() -> None:
    """Make a polite kill or a closed terminal unwind like Ctrl-C, so that clean-up runs."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Family:
    """Child processes and their descendants, remembered even after a parent in between has died."""

    def __init__(self, grace: float = 0.0) -> None:
        self._grace = grace
        self._members: set[psutil.Process] = set()
        self._children: list[subprocess.Popen[str]] = []
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def start(
        self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[str]":
        if sys.platform == "linux":
            # Flower's and Ray's helpers each watch their parent, so this reaches them all should we be killed outright.
            prctl = ctypes.CDLL(None).prctl
            options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        options |= {"stdin": subprocess.DEVNULL, "start_new_session": True}
        child = subprocess.Popen(command, env=environment, encoding="utf-8", errors="replace", **options)
        self._children.append(child)
        return child

    def members(self) -> list[psutil.Process]:
        for child in self._children:
            if child.poll() is None:
                with suppress(psutil.Error):
                    process = psutil.Process(child.pid)
                    self._members |= {process, *process.children(recursive=True)}
        self._members = {member for member in self._members if member.is_running()}
        return list(self._members)

    def _watch(self) -> None:
        while not self._over.wait(2.0):
            self.members()

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not cut the clean-up short.
        main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if main else None
        self._over.set()
        self._watcher.join()
        if self._grace:
            psutil.wait_procs(self._signal("terminate"), self._grace)
        # Stopped first, so that none can start another while they are being killed.
        stopped: set[psutil.Process] = set()
        while not stopped.issuperset(self.members()):
            stopped.update(self._signal("suspend"))
        killed = self._signal("kill")
        for child in self._children:
            child.wait()
        for _attempt in range(100):
            if not any(map(_alive, killed)):
                break
            threading.Event().wait(0.05)
        if main:
            signal.signal(signal.SIGINT, handler)

    def _signal(self, action: str) -> list[psutil.Process]:
        members = self.members()
        for member in members:
            with suppress(psutil.Error):
                getattr(member, action)()
        return members


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
