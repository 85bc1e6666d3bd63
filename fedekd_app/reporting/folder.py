"""A run's folder."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from fedekd_app.config.defaults import migrated
from fedekd_app.config.loading import validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.errors import DamagedStateError, FedeKDError, InTheWayError
from fedekd_app.reporting import layout
from fedekd_app.reporting.run_result import read_result
from fedekd_app.storage.files import (
    LOCK_SECONDS,
    append_line,
    check_version,
    is_locked,
    lock,
    read_versioned,
    remove,
    remove_scratch,
    round_files,
    unwritable,
    write_json,
    write_text,
)
from fedekd_app.storage.manifest import is_ours, is_spent, present, recorded, refuse_obstacles
from fedekd_app.storage.records import RoundRow, RunRecord, Tree

FORMAT_VERSION = 1  # of settings.json and rounds.jsonl

# An --overwrite runs in the first of these. Once the old result has gone, it is renamed to the second and moves up.
_REPLACEMENT, _MOVING = "overwrite.unfinished", "overwrite.finished"
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, settings: Settings) -> "RunFolder":
        """A folder under results/ that no other run has, even one started in the same second."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{settings.data.name or 'own-data'}"
        Path("results").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = Path("results", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
        return cls(path)

    @property
    def proxy(self) -> Path:
        return self.path / "proxy.safetensors"

    @property
    def completed(self) -> bool:
        return (self.path / "result.json").exists() and self.result()["status"] == "completed"

    @property
    def has_checkpoint(self) -> bool:
        return bool(round_files(self.path / "checkpoints"))

    @property
    def holds_work(self) -> bool:
        """A run that ended before its first round left nothing worth keeping."""
        checkpoints = round_files(self.path / "checkpoints")
        valuable = {self.proxy, self.path / "rounds.jsonl", *(path for round, path in checkpoints.items() if round)}
        return any(
            path in valuable or path.parent.name == "model" or (path.name == "result.json" and self.completed)
            for path in self.files()
            if path.stat().st_size
        )

    @property
    def overwrite_was_cut_short(self) -> bool:
        """Whether one completed, and has yet to take the old result's place."""
        return self._replacement._proves_completed() or RunFolder(self.path / _MOVING)._proves_completed()

    def _proves_completed(self) -> bool:
        return is_ours(self.path / "result.json") and self.completed

    @property
    def _replacement(self) -> "RunFolder":
        return RunFolder(self.path / _REPLACEMENT)

    @property
    def in_use(self) -> bool:
        return is_locked(self.path / _LOCK)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = lock(self.path / _LOCK, timeout=LOCK_SECONDS).acquire()
        except Timeout:
            raise FedeKDError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise unwritable(self.path, error) from None
        with held:
            self.finish_overwrite()
            yield

    def _layout(self) -> tuple[str, ...]:
        """The run's settings say which folders under sites/ are its own."""
        known = is_ours(self.path / "settings.json")
        return (layout.EVENTS, *layout.run(validate(Settings, self.settings()).site_names if known else []))

    def _folders(self) -> list[Path]:
        return present(self.path, sorted({str(Path(name).parent) for name in self._layout()}, reverse=True))

    def files(self) -> list[Path]:
        """The run's files that we can prove we wrote. A manifest follows its files, and settings.json is last."""
        named = filter(is_spent, present(self.path, self._layout()))
        found = dict.fromkeys([*named, *(path for folder in self._folders() for path in recorded(folder))])
        return sorted(found, key=lambda path: path == self.path / "settings.json")

    def check_free(self, settings: Plan, *, simulated: bool, overwrite: bool) -> None:
        """Raise unless a new run can be written here and lose nothing that it was not told to replace."""
        for sign, kind in (("study.json", "a study"), ("verdict.json", "a site's results")):
            if is_ours(self.path / sign):
                raise FedeKDError(f"{self.path} holds {kind}: choose another --out")
        names = layout.run(settings.site_names, homes=simulated)
        refuse_obstacles(self.path, *names)
        if strays := set(filter(is_ours, present(self.path, names))) - set(self.files()):
            raise InTheWayError(*sorted(strays))
        if not overwrite and (self.holds_work or self._replacement.holds_work):
            raise FedeKDError(
                f"{self.path} already holds a result: choose another --out, or pass --resume or --overwrite"
            )

    def start(self, settings: Settings, *, simulated: bool, overwrite: bool) -> "RunFolder":
        """The folder that a new run works in: this one, or one inside it while an earlier result must stay whole."""
        self.check_free(settings, simulated=simulated, overwrite=overwrite)
        work = self._replacement if self.holds_work else self
        work.check_free(settings, simulated=simulated, overwrite=True)
        for spent in {self._replacement, work}:
            spent.discard(spent.files())
        work.write_settings(settings)
        return work

    def newest(self) -> "RunFolder":
        """The folder of the run that was started last."""
        replacement = self._replacement
        return replacement if (replacement.path / "settings.json").exists() or replacement.has_checkpoint else self

    def to_resume(self) -> "RunFolder":
        """An unfinished --overwrite, unless it never did a round and the run before it is unfinished too."""
        newest = self.newest()
        return newest if newest == self or newest.holds_work or self.completed else self

    def check_started(self) -> None:
        """A mistyped --out must not start an experiment afresh."""
        if not (self.has_checkpoint or any((self.path / name).exists() for name in (_LOCK, "settings.json"))):
            raise FedeKDError(f"{self.path} holds no experiment to resume")

    def settings_to_resume(self) -> Tree:
        self.check_started()
        with self.claimed():
            return self.to_resume().settings()

    def check_resumable(self, settings: Plan, *, simulated: bool) -> None:
        refuse_obstacles(self.path, *layout.run(settings.site_names, homes=simulated, state=False))
        self.rounds()

    def finish_overwrite(self) -> None:
        """Put a completed --overwrite in the old result's place. Cut short at any point, it goes on from there."""
        replacement, moving = self._replacement, RunFolder(self.path / _MOVING)
        if replacement._proves_completed():
            old = self.files()
            self._refuse_to_replace(replacement.path, but=set(old))
            self.discard(old)
            replacement.path.rename(moving.path)
        if moving._proves_completed():
            self._refuse_to_replace(moving.path, but=set())
            for source in _contents(moving.path):
                target = self.path / source.relative_to(moving.path)
                target.parent.mkdir(mode=source.parent.stat().st_mode, parents=True, exist_ok=True)
                shutil.move(source, target)
        for folder in sorted([moving.path, *moving.path.rglob("*/")], reverse=True):
            with suppress(OSError):  # there is none, or it holds something else
                folder.rmdir()

    def _refuse_to_replace(self, source: Path, *, but: set[Path]) -> None:
        targets = [self.path / path.relative_to(source) for path in _contents(source)]
        if taken := [path for path in targets if path not in but and (path.exists() or path.is_symlink())]:
            raise InTheWayError(*taken)

    def tidy(self) -> None:
        """Remove the scratch files of writers that were killed."""
        for folder in self._folders():
            remove_scratch(folder)

    def discard(self, files: list[Path]) -> None:
        self.tidy()
        remove(files, self.path.parent if self.path.name == _REPLACEMENT else self.path)

    def write_settings(self, settings: Settings) -> None:
        write_json(
            self.path / "settings.json", {"format_version": FORMAT_VERSION, "config": settings.model_dump(mode="json")}
        )

    @property
    def has_settings(self) -> bool:
        """A crash can leave an empty file."""
        return (file := self.path / "settings.json").exists() and file.stat().st_size > 0

    def settings(self) -> Tree:
        if not self.has_settings:
            way_on = ": name its settings file too" if self.has_checkpoint else ": run it again without --resume"
            raise FedeKDError(f"{self.path} has no settings.json to resume from{way_on}")
        refuse_obstacles(self.path, "settings.json")
        return migrated(read_versioned(self.path / "settings.json", FORMAT_VERSION)["config"])

    def log_round(self, row: RoundRow) -> None:
        append_line(self.path / "rounds.jsonl", _line(row))

    def rounds(self) -> list[RoundRow]:
        log, rows = self.path / "rounds.jsonl", []
        # The last piece is empty, or a line that a crash cut short.
        for number, line in enumerate(log.read_bytes().split(b"\n")[:-1] if log.exists() else [], 1):
            try:
                check_version(log, (row := json.loads(line))["format_version"], FORMAT_VERSION)
                rows.append(row | {key: row[key] for key in RoundRow.__required_keys__})
            except (ValueError, KeyError, TypeError):
                raise DamagedStateError(
                    f"line {number} of {log} is damaged: delete that line, and --resume goes on without its metrics"
                ) from None
        return rows

    def forget_rounds_after(self, last: int) -> None:
        kept = [row for row in self.rounds() if row["round"] <= last]
        write_text(self.path / "rounds.jsonl", "".join(f"{_line(row)}\n" for row in kept))

    def result(self) -> RunRecord:
        return read_result(self.path / "result.json")

    def write_result(self, result: RunRecord, timing: Mapping[str, float]) -> None:
        """A resume that had nothing left to do keeps the timing on record."""
        earlier = self.result()["timing"] if not timing and self.completed else {}
        write_json(self.path / "result.json", {**result, "timing": earlier or dict(timing)})


def _contents(folder: Path) -> list[Path]:
    """result.json is last, since it says that the rest is there."""
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    return sorted(files, key=lambda path: (path == folder / "result.json", len(path.parts), path))


def _line(row: RoundRow) -> str:
    metrics = {name: {key.replace("-", "_"): site[key] for key in site} for name, site in row["sites"].items()}
    return json.dumps({"format_version": FORMAT_VERSION, **row, "sites": metrics})
