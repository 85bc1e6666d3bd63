"""A run's folder."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError
from fedekd_app.files import read_versioned, write_json, write_text
from fedekd_app.reporting.results import Json, read_result, underscored

FORMAT_VERSION = 1  # of settings.json and rounds.jsonl

_OURS = ("result.json", "rounds.jsonl", "report.html", "proxy.safetensors", "checkpoints", "figures", "tensorboard")
_OURS_AT_A_SITE = ("state", "model", "site.log", "ledger.jsonl", "report.html", "verdict.json", "test.csv", "figures")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, settings: Settings) -> "RunFolder":
        """A folder under results/ that no other run has, even one started in the same second."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{settings.data.name or 'own-data'}"
        for attempt in itertools.count(1):
            path = Path("results", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
            try:
                path.mkdir(parents=True)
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

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise FedeKDError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise FedeKDError(f"cannot write to {self.path}: {error.strerror}") from None
        with lock:
            yield

    def check_unused(self) -> None:
        """A run of ours that failed before its first round left nothing worth keeping."""
        ours = (self.path / "settings.json").exists() and (self.path / "checkpoints").is_dir()
        taken = (
            self.rounds() or self.completed
            if ours
            else any((self.path / n).exists() for n in (*_OURS, "settings.json"))
        )
        if taken:
            raise FedeKDError(
                f"{self.path} already holds a result: choose another --out, or pass --resume or --overwrite"
            )

    def start_afresh(self, *, overwrite: bool) -> None:
        """Removes only what a run writes, since the folder may also hold the user's own files."""
        if not overwrite:
            self.check_unused()
        if (self.path / "settings.json").exists():
            at_sites = [
                site / name
                for site in self.path.glob("sites/*/")
                for name in _OURS_AT_A_SITE
                if (site / "ledger.jsonl").exists()
            ]
            for path in [self.path / name for name in _OURS] + at_sites:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def write_settings(self, settings: Settings) -> None:
        write_json(
            self.path / "settings.json", {"format_version": FORMAT_VERSION, "config": settings.model_dump(mode="json")}
        )

    def settings(self) -> Json:
        if not (self.path / "settings.json").exists():
            raise FedeKDError(f"{self.path} holds no experiment to resume")
        config: Json = read_versioned(self.path / "settings.json", FORMAT_VERSION)["config"]
        return config

    def log_round(self, row: Mapping[str, Any]) -> None:
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as log:
            log.write(_line(row))

    def rounds(self) -> list[Json]:
        log = self.path / "rounds.jsonl"
        lines = log.read_text(encoding="utf-8").split("\n") if log.exists() else []
        # The last piece is empty, or a line that a crash cut short.
        return [json.loads(line) for line in lines[:-1]]

    def forget_rounds_after(self, last: int) -> None:
        write_text(self.path / "rounds.jsonl", "".join(_line(row) for row in self.rounds() if row["round"] <= last))

    def result(self) -> Json:
        return read_result(self.path / "result.json")

    def write_result(self, result: Json, timing: Mapping[str, float]) -> Json:
        """A resume that had nothing left to do keeps the timing on record."""
        earlier = self.result()["timing"] if not timing and self.completed else {}
        write_json(self.path / "result.json", result := result | {"timing": earlier or dict(timing)})
        return result


def _line(row: Mapping[str, Any]) -> str:
    figures = {name: underscored(site) for name, site in row["sites"].items()}
    return json.dumps({"format_version": FORMAT_VERSION, **row, "sites": figures}) + "\n"
