"""A site's account of what it was asked, what it sent and what it spent. Each line's hash covers all before it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedekd_app.errors import LedgerError
from fedekd_app.storage.files import append_line, check_version, excerpt, last_line, lock, unwritable
from fedekd_app.storage.records import Entry

FORMAT_VERSION = 2  # lines of version 1 have no hash
NAME = "ledger.jsonl"


@dataclass(frozen=True)
class Ledger:
    folder: Path
    durable: bool = False

    @property
    def path(self) -> Path:
        return self.folder / NAME

    def append(self, entry: Entry, *, cost: float = 0.0, pays_for: str = "") -> str:
        """Returns the line. Each carries the budget forward, so that the last one holds all that was ever spent."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            held = lock(self.folder / ".ledger.lock").acquire()
        except OSError as error:
            raise unwritable(self.folder, error) from error
        with held:
            last = self._last()
            budget: Entry = {"spent": last.get("spent", 0.0), "paid_for": last.get("paid_for", "")}
            if cost and pays_for != budget["paid_for"]:  # sending the same noisy reply again reveals no more
                budget = {"spent": budget["spent"] + cost, "paid_for": pays_for}
            when = datetime.now(UTC).isoformat(timespec="seconds")
            body: Entry = {"format_version": FORMAT_VERSION, "time": when, **entry, **budget}
            line = json.dumps(body | {"hash": _chained(last.get("hash", ""), body)})
            append_line(self.path, line, durable=self.durable)
        return line

    def spent(self, *, apart_from: str = "") -> float | None:
        """In μ². None if that is what was last paid for."""
        last = self._last()
        return None if apart_from and last.get("paid_for") == apart_from else float(last.get("spent", 0.0))

    def verified(self) -> list[Entry]:
        """Every entry, or an error that names the first line that is not as it was written."""
        entries, previous = [], ""
        for number, entry in read_entries(self.path):
            if previous or entry["format_version"] > 1:
                body = {key: value for key, value in entry.items() if key != "hash"}
                if (previous := _chained(previous, body)) != entry.get("hash"):
                    raise LedgerError(f"{self.path}, line {number}: it was changed, or a line before it is gone")
            entries.append(entry)
        chain = {entry.get("hash"): entry for entry in entries}
        for extract in sorted(self.folder.glob(f"*/{NAME}")):
            for number, entry in read_entries(extract):
                if entry["format_version"] > 1 and chain.get(entry.get("hash")) != entry:
                    raise LedgerError(f"{extract}, line {number}, is not in {self.path}: one was changed or cut short")
        return entries

    def unchained_extracts(self) -> int:
        return sum(excerpt(path).startswith(b'{"format_version": 1,') for path in self.folder.glob(f"*/{NAME}"))

    def _last(self) -> Entry:
        line = last_line(self.path)
        return _entry(line, self.path, "the last line") if line else {}


def _chained(previous: str, body: Mapping[str, object]) -> str:
    return hashlib.sha256((previous + json.dumps(body, sort_keys=True)).encode()).hexdigest()


def read_entries(path: Path) -> Iterator[tuple[int, Entry]]:
    """A last line with no end is the stump of a write that a crash cut short, and whose reply was never sent."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    yield number, _entry(line, path, f"line {number}")


def _entry(line: bytes, path: Path, where: str) -> Entry:
    try:
        entry: Entry = json.loads(line)
        check_version(path, entry["format_version"], FORMAT_VERSION)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise LedgerError(f"{path}, {where}: this is no entry of a ledger. Restore the file from a backup") from None
    return entry
