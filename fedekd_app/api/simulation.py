"""Seeing a simulated run through, on either engine."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedekd_app.api.engines import simulate_here
from fedekd_app.config.loading import validate
from fedekd_app.config.sections import Runtime
from fedekd_app.config.settings import Settings
from fedekd_app.deploy import Show, launch
from fedekd_app.deploy.launch import LOG
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation.job import Job
from fedekd_app.federation.notices import Event
from fedekd_app.reporting.folder import RunFolder

_WITHHELD = "; its own log has the cause"
#: With the lines that follow it, up to a traceback or the next entry.
_ERROR = re.compile(r"^\S+ \S+ ERROR (.*(?:\n(?!Traceback|\d{4}-\d\d-\d\d ).+)*)", re.MULTILINE)


def simulate(job: Job, runtime: Runtime, out: Path, logs: Path, show: Show) -> None:
    """`logs` is the folder somewhere under which the sites write theirs."""
    causes, direct = _Causes(logs), job.engine == "direct"

    def hear(event: Event) -> None:
        if text := event.shown():
            show(text.replace(_WITHHELD, "") if _WITHHELD in text else text)
        for cause in causes.new() if event.kind == "warning" or (event.kind == "step" and job.study) else ():
            show(cause)
            _note(out, Event("note", cause))

    where = "this process" if job.forks == 1 else f"{job.forks} processes"
    started = Event("started", f"simulating the sites in {where}" if direct else "starting Flower's simulation")
    show(started)
    _note(out, started)
    try:
        with launch.findable(out):
            if direct:
                simulate_here(job, out / LOG, hear)
            else:
                launch.simulate(job, runtime, job.nodes, out / LOG, hear)
    except FederationError as error:
        fresh = list(causes.new())
        found = fresh if job.study else list(causes.seen.values())  # a caller may not have heard them
        text = str(error).replace(_WITHHELD, "" if causes.seen else f"; {out / LOG} has the cause")
        raise FederationError("\n".join([text, *found])) from error.__cause__


def attend(job: Job, show: Show) -> None:
    """Run a job whose folder has been started."""
    settings, folder = validate(Settings, job.settings), RunFolder(Path(job.out))
    work = folder.to_resume() if job.resume else folder.newest()
    try:
        simulate(job, settings.runtime, folder.path, work.path, show)
    except (FedeKDError, OSError) as error:
        kept = [f"the earlier result in {folder.path} is untouched"] if work != folder and work.path.exists() else []
        text = "\n".join([str(error), *kept])
        _note(folder.path, Event("failed", text))
        if isinstance(error, FederationError):
            raise FederationError(text) from error.__cause__
        raise


def _note(out: Path, event: Event) -> None:
    """For `status`. On a full disk the run's own error is the one to tell."""
    with suppress(OSError), (out / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
        log.writelines(f"{line}\n" for line in event.lines())


class _Causes:
    """Simulated sites are on this machine, so the causes that they withheld from the server can be shown."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.seen = folder, dict[str, str]()
        self._earlier = {log: log.stat().st_size for log in self._logs()}

    def _logs(self) -> list[Path]:
        return sorted([*self._folder.glob("sites/*/site.log"), *self._folder.glob("*/sites/*/site.log")])

    def new(self) -> Iterator[str]:
        for log in self._logs():
            with suppress(FileNotFoundError):  # a study tidies its cells meanwhile
                errors = _ERROR.findall(log.read_bytes()[self._earlier.get(log, 0) :].decode(errors="replace"))
                if errors and errors[-1] not in self.seen:
                    yield self.seen.setdefault(errors[-1], f"{log.parent.name}: {errors[-1]}")
