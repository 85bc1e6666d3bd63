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

from fedekd_app.cli.runs import LOG, SimulatedRun, simulations
from fedekd_app.cli.terminal import progress
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.deploy import launch
from fedekd_app.deploy.processes import exit_on_signals, quiet_environment
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation import notices
from fedekd_app.reporting.folder import RunFolder

_WITHHELD = "; its own log has the cause"
#: With the lines that follow it, up to a traceback or the next entry.
_ERROR = re.compile(r"^\S+ \S+ ERROR (.*(?:\n(?!Traceback|\d{4}-\d\d-\d\d ).+)*)", re.MULTILINE)


def simulate(job: Mapping[str, Any], settings: Settings, nodes: int, out: Path, logs: Path) -> None:
    """`logs` is the folder somewhere under which the sites write theirs."""
    causes = _Causes(logs)
    with progress() as show:

        def show_with_causes(notice: str) -> None:
            show(notice.replace(_WITHHELD, ""))
            for cause in causes.new() if notice.startswith(notices.WARNING) or "FAILED" in notice else ():
                show(cause)
                _note(out, cause)

        show(notices.STARTING)
        _note(out, notices.STARTING)
        try:
            launch.simulate(job, settings.runtime, nodes, out / LOG, show_with_causes)
        except FederationError as error:
            found = list(causes.new())
            text = str(error).replace(_WITHHELD, "" if causes.seen else f"; {out / LOG} has the cause")
            raise FederationError("\n".join([text, *found])) from None


def attend(job: Mapping[str, Any]) -> None:
    """Run a job whose folder has been started."""
    settings, folder = validate(Settings, job["settings"]), RunFolder(Path(job["out"]))
    work = folder.to_resume() if job["resume"] else folder.newest()
    try:
        simulate(job, settings, len(settings.site_names), folder.path, work.path)
    except (FedeKDError, OSError) as error:
        kept = [f"the earlier result in {folder.path} is untouched"] if work != folder and work.path.exists() else []
        text = "\n".join([str(error), *kept])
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


class _Causes:
    """Simulated sites are on this machine, so the causes that they withheld from the server can be shown."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.seen = folder, set[str]()
        self._earlier = {log: log.stat().st_size for log in self._logs()}

    def _logs(self) -> list[Path]:
        return sorted([*self._folder.glob("sites/*/site.log"), *self._folder.glob("*/sites/*/site.log")])

    def new(self) -> Iterator[str]:
        for log in self._logs():
            with suppress(FileNotFoundError):  # a study tidies its cells meanwhile
                errors = _ERROR.findall(log.read_bytes()[self._earlier.get(log, 0) :].decode(errors="replace"))
                if errors and errors[-1] not in self.seen:
                    self.seen.add(errors[-1])
                    yield f"{log.parent.name}: {errors[-1]}"


if __name__ == "__main__":
    exit_on_signals()
    try:
        attend(json.load(sys.stdin))
    except (FedeKDError, OSError):  # it is in the log
        sys.exit(1)
