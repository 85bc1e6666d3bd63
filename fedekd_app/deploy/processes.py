"""Starting Flower's programs so that they call nobody, and ending them with all that they started."""

import ctypes
import json
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import Timeout

from fedekd_app.deploy import guard, proxies
from fedekd_app.errors import FedeKDError, Terminated
from fedekd_app.storage.files import LOCK_SECONDS, is_locked, lock, unwritable

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_PR_SET_PDEATHSIG = 1
_SERVICE_LOCK = ".service.lock"
_POLITE_KILLS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def quiet_environment() -> dict[str, str]:
    """Flower starts its helpers by name, so this interpreter's scripts come first on the path."""
    scripts = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).absolute().parent)]
    path = os.pathsep.join([*(p for p in scripts if Path(p, "flwr").exists()), os.environ.get("PATH", "")])
    return {
        **os.environ,
        **QUIET,
        **proxies.loopback_exempted(),
        "PATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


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


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def holding(state: Path) -> Iterator[None]:
    """Prove that a service can write to its state folder, and that no second one is using it."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=state).close()
        held = lock(state / _SERVICE_LOCK, timeout=LOCK_SECONDS).acquire()
    except Timeout:
        raise FedeKDError(f"another process is already serving from {state}") from None
    except OSError as error:
        raise unwritable(state, error) from None
    with held:
        yield


def is_serving(state: Path) -> bool:
    return is_locked(state / _SERVICE_LOCK)


@contextmanager
def new_secret(family: "ProcessGroup") -> Iterator[Path]:
    """A file for Flower's --superexec-auth-secret-file. Without one, any local account could take a task."""
    with tempfile.TemporaryDirectory() as folder:
        family.if_killed(remove=folder)
        (file := Path(folder, "secret")).write_text(secrets.token_hex(32))
        yield file


def exit_on_signals() -> None:
    """Make a polite kill or a closed terminal unwind like Ctrl-C, so that clean-up runs. `nohup` is obeyed."""

    def unwind(number: int, _: object) -> None:
        for other in _POLITE_KILLS:  # a terminal that closes sends more than one
            signal.signal(other, lambda *_: None)
        raise Terminated(128 + number)

    for number in _POLITE_KILLS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, unwind)
    signal.signal(signal.SIGINT, signal.default_int_handler)


class ProcessGroup:
    """Child processes and all that they start. They end with the `with` block, or with us if we are killed."""

    def __init__(self, grace: float = 0.0) -> None:
        self._grace, self._mark = grace, f"FEDEKD_FAMILY_{secrets.token_hex(8).upper()}"
        self._children: list[subprocess.Popen[str]] = []

    def __enter__(self) -> Self:
        self._guard = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, self._mark, str(self._grace)],
            env=quiet_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )
        return self

    def start(
        self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[str]":
        if sys.platform == "linux":  # for when the guard is killed along with us
            prctl = ctypes.CDLL(None).prctl
            options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        # In a session of its own, which `guard.members` counts on.
        options |= {"stdin": subprocess.DEVNULL, "start_new_session": True, "env": {**environment, self._mark: "1"}}
        self._children.append(child := subprocess.Popen(command, encoding="utf-8", errors="replace", **options))
        return child

    def if_killed(self, **wish: str | list[str]) -> None:
        """Leave the guard a command to `run`, or a scratch folder to `remove`."""
        print(json.dumps(wish), file=self._guard.stdin, flush=True)

    def __exit__(self, *_: object) -> None:
        # A second signal must not cut the clean-up short.
        main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, *_POLITE_KILLS) if main}
        guard.end(self._mark, self._grace)
        for process in (*self._children, self._guard):
            process.kill()
            process.wait()
        assert self._guard.stdin
        self._guard.stdin.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
