"""Writing files so that a reader sees the old content or the new, never a part."""

import csv
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedekd_app.errors import FedeKDError, StateError

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d*")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` on success. `durable` also outlasts a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        if durable:
            _sync(scratch)
        scratch.replace(path)
        if durable and os.name == "posix":
            _sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unwritable(folder: Path, error: Exception) -> StateError:
    user = f" as uid {os.getuid()}" if hasattr(os, "getuid") else ""
    return StateError(f"cannot write to {folder}{user}: {getattr(error, 'strerror', None) or error}")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing one from a later release."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_version(path, content["format_version"], version)
    except OSError as error:
        raise FedeKDError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise FedeKDError(f"{path} is damaged, or was not written by FedeKD") from error
    return content


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise FedeKDError(f"{path} has format version {found} and this release reads up to {known}: upgrade fedekd")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        runs = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if runs else cell

    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)
