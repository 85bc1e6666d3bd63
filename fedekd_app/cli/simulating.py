"""Seeing a simulated run through, in this process or in one that is detached from the terminal."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedekd_app.cli import launch
from fedekd_app.cli.processes import exit_on_signals, quiet_environment
from fedekd_app.cli.runs import LOG, SimulatedRun, simulations
from fedekd_app.cli.terminal import progress
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation import notices
from fedekd_app.reporting.folder import RunFolder


def simulate(job: Mapping[str, Any], settings: Settings, nodes: int, out: Path) -> None:
    with progress() as show:
        show(notices.STARTING)
        _note(out, notices.STARTING)
        launch.simulate(job, settings.runtime, nodes, out / LOG, show)


def attend(job: Mapping[str, Any]) -> None:
    """Run a job whose folder has been started."""
    settings, folder = validate(Settings, job["settings"]), RunFolder(Path(job["out"]))
    work = folder.to_resume() if job["resume"] else folder.newest()
    logged = {log: log.stat().st_size for log in work.path.glob("sites/*/site.log")}
    try:
        simulate(job, settings, len(settings.site_names), folder.path)
    except (FedeKDError, OSError) as error:
        kept = [f"the earlier result in {folder.path} is untouched"] if work != folder and work.path.exists() else []
        text = "\n".join([str(error), *_causes(work.path, logged), *kept])
        _note(folder.path, f"{notices.FAILED}{text}")
        if isinstance(error, FederationError):
            raise FederationError(text) from None
        raise


def detach(job: Mapping[str, Any]) -> None:
    """Returns as soon as `status` and `stop` can find the run."""
    out = Path(job["out"])
    with (out / LOG).open("a") as log:
        attendant = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=quiet_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        )
    assert attendant.stdin
    with attendant.stdin as pipe:
        pipe.write(json.dumps(job).encode())
    while out.resolve() not in simulations() and attendant.poll() is None:
        time.sleep(0.1)
    if attendant.returncode:
        raise FederationError("\n".join(SimulatedRun(out).look().lines))


def _note(out: Path, text: str) -> None:
    """For `status`. On a full disk the run's own error is the one to tell."""
    with suppress(OSError), (out / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
        log.writelines(f"{notices.PREFIX}{line}\n" for line in text.splitlines())


def _causes(out: Path, logged: dict[Path, int]) -> Iterator[str]:
    """Simulated sites are on this machine, so the causes that they withheld from the server can be shown."""
    seen = set()
    for log in sorted(out.glob("sites/*/site.log")):
        errors = re.findall(
            r"^\S+ \S+ ERROR (.*)", log.read_bytes()[logged.get(log, 0) :].decode(errors="replace"), re.MULTILINE
        )
        if errors and errors[-1] not in seen:
            seen.add(errors[-1])
            yield f"{log.parent.name}: {errors[-1]}"


if __name__ == "__main__":
    exit_on_signals()
    try:
        attend(json.load(sys.stdin))
    except (FedeKDError, OSError):  # it is in the log
        sys.exit(1)
