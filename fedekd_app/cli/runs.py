"""Finding a run that another command started, telling where it stands, and stopping it."""

import os
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import psutil

from fedekd_app.deploy.guard import alive
from fedekd_app.deploy.launch import LOG, flwr, flwr_json, simulations
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.notices import Event
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.manifest import is_ours

_STOP_SECONDS = 120
_RECENT_WARNINGS = 3


@dataclass(frozen=True)
class Standing:
    state: Literal["running", "completed", "failed", "stopped"]
    lines: list[str]


def standing(events: list[Event], *, running: bool, way_on: str) -> Standing:
    last = [f"last: {step}" for step in _from_last("step", events)[:1]]
    if running:
        status = [part for event in _from_last("status", events)[:1] for part in event.split("; ")]
        warnings = _shown(event for event in events if event.kind == "warning")[-_RECENT_WARNINGS:]
        return Standing("running", [*status, *last, *warnings] or ["starting"])
    if events and events[-1].kind == "completed":
        return Standing("completed", _shown(_from_last("step", events)[1:] if last else events))
    if failure := _from_last("failed", events):
        return Standing("failed", [failure[0], *_shown(failure), *last])
    return Standing("stopped", [*last, way_on])


def _from_last(kind: notices.Kind, events: list[Event]) -> list[Event]:
    return events[max((index for index, event in enumerate(events) if event.kind == kind), default=len(events)) :]


def _shown(events: Iterable[Event]) -> list[str]:
    return [text for event in events if (text := event.shown())]


@dataclass(frozen=True)
class SimulatedRun:
    """Or a study."""

    out: Path
    poll_seconds = 1

    def __str__(self) -> str:
        return str(self.out)

    @cached_property
    def _attendant(self) -> psutil.Process | None:
        """Kept, since it outlasts its mark for as long as it takes to tidy up and log a failure's causes."""
        return simulations().get(self.out.resolve())

    def _running(self) -> bool:
        return self._attendant is not None and alive(self._attendant)

    def look(self) -> Standing:
        running = self._running()
        said = notices.read((self.out / LOG).read_text(encoding="utf-8", errors="replace"))
        way_on = f"fedekd run --resume --out {shlex.quote(str(self.out))} goes on"
        if is_ours(self.out / "study.json"):
            way_on = "running the study again goes on"
        latest = _from_last("started", said) or said
        return standing(latest, running=running, way_on=way_on)

    def stop(self) -> None:
        if self._attendant:
            with suppress(psutil.NoSuchProcess):
                # As Ctrl-C, which a notebook's kernel survives.
                self._attendant.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        _await_end(self.out, self._running)


@dataclass(frozen=True)
class DeployedRun:
    id: str
    connection: str
    environment: Mapping[str, str]
    poll_seconds = 10

    def __str__(self) -> str:
        return f"Flower run {self.id}"

    def look(self) -> Standing:
        run = flwr_json(["list", self.connection, "--run-id", self.id], self.environment)["runs"][0]
        said = self.said() if run["running-at"] != "N/A" else []
        out = self.out(said)
        way_on = f"the same command with --resume --out {shlex.quote(str(out or 'DIR'))} goes on"
        now = standing(said, running=not run["status"].startswith("finished"), way_on=way_on)
        if now.state == "stopped" and run["status"] != "finished:stopped":
            return Standing("failed", [f"{run['status']} ({run['status-details']})", *now.lines])
        return Standing(now.state, [*now.lines, f"results go to {out}"]) if now.state == "running" and out else now

    def said(self) -> list[Event]:
        done = flwr(["log", self.id, self.connection, "--show"], self.environment)
        if done.returncode:
            raise FederationError(f"flwr log: {' '.join((done.stdout + done.stderr).split())}")
        return notices.read(done.stdout)

    @staticmethod
    def out(said: list[Event]) -> Path | None:
        return next((Path(str(event)) for event in said if event.kind == "results"), None)

    def stop(self) -> None:
        flwr_json(["stop", self.id, self.connection], self.environment)
        if out := self.out(self.said()):
            _await_end(out, lambda: RunFolder(out).in_use)  # which one on another machine never is


def deployed_runs(connection: str, environment: Mapping[str, str], out: Path | None) -> list[DeployedRun]:
    """Those under way, or else the newest. With `out`, just the newest that writes there."""
    listed = [run for run in flwr_json(["list", connection], environment)["runs"] if run["fab-name"] == "fedekd"]
    listed.sort(key=lambda run: (not run["status"].startswith("finished"), run["pending-at"]), reverse=True)
    runs = [DeployedRun(run["run-id"], connection, environment) for run in listed]
    if out is None:
        return runs[: max(1, sum(not run["status"].startswith("finished") for run in listed))]
    for run in runs:
        if (theirs := run.out(run.said())) and theirs.parts[-len(out.parts) :] == out.parts:
            return [run]
    raise FedeKDError(f"no run on the connection {connection} writes to {out}")


@dataclass(frozen=True)
class StoredRun:
    """A deployed run, as far as its folder on the coordinator tells."""

    out: Path
    poll_seconds = 1

    def __str__(self) -> str:
        return str(self.out)

    def look(self) -> Standing:
        running, work = RunFolder(self.out).in_use, RunFolder(self.out).newest()
        last = [f"last: round {row['round']}/{work.settings()['rounds']}" for row in work.rounds()[-1:]]
        if running:
            return Standing("running", [*last, "given the coordinator's folder, this command shows the sites too"])
        if work.completed:
            return Standing("completed", [f"results are in {self.out}; open report.html"])
        return Standing("stopped", [*last, "--resume goes on"])

    def stop(self) -> None:
        raise FedeKDError(f"the run in {self.out} is a SuperLink's: give the coordinator's folder, or --superlink")


Run = SimulatedRun | DeployedRun | StoredRun


def run_in(folder: Path) -> Run | None:
    if is_ours(folder / LOG):
        return SimulatedRun(folder)
    return StoredRun(folder) if is_ours(folder / "settings.json") else None


def started_here() -> list[Run]:
    """The simulations that were started from the current folder and are under way, or else the newest just below it."""
    if going := list(_going_from(Path.cwd())):
        return [*going]
    logs = sorted([*Path().glob(f"*/{LOG}"), *Path().glob(f"results/*/{LOG}")], key=os.path.getmtime, reverse=True)
    return [run for log in logs if (run := run_in(log.parent))][:1]


def _going_from(folder: Path) -> Iterator[SimulatedRun]:
    for out, attendant in sorted(simulations().items()):
        with suppress(psutil.Error):
            if Path(attendant.cwd()) == folder:
                yield SimulatedRun(out)


def _await_end(out: Path, running: Callable[[], bool]) -> None:
    """So that --resume can follow at once."""
    deadline = time.monotonic() + _STOP_SECONDS
    while running():
        if time.monotonic() > deadline:
            raise FederationError(f"the run was told to stop, and after {_STOP_SECONDS} s it still writes to {out}")
        time.sleep(0.2)
