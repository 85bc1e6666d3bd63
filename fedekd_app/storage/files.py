"""Writing files so that a reader sees the old content or the new, never a part; and removing only our own."""

import csv
import itertools
import json
import mmap
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from fedekd_app.errors import FedeKDError, InTheWayError, StateError
from fedekd_app.storage import manifest

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d*\.?\d*|\d*\.?\d+[eE][+-]?\d+|inf)")
_SCRATCH = re.compile(r"\.[0-9a-f]{32}\.partial")
_ROUND = re.compile(r"round-(0|[1-9][0-9]*)\.safetensors")
LOCK_SECONDS = 0.2
#: Of result.json and verdict.json, which both sites and reports read.
RESULT_VERSION, VERDICT_VERSION = 2, 2
_EXCERPT_BYTES = 4096
_LONGEST_TENSOR_HEADER = 100_000_000  # safetensors' own limit

#: `writing`, or `replacing` for a file outside a results folder, whose caller knows that it may be replaced.
Way = Callable[[Path], AbstractContextManager[Path]]


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` on success. `durable` also outlasts a power cut."""
    # A folder, so that it also holds the temporary files of the library that writes.
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial") / path.name
    scratch.parent.mkdir(parents=True)
    try:
        yield scratch
        if durable:
            _sync(scratch)
        scratch.replace(path)
        if durable and os.name == "posix":
            _sync(path.parent)
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`replacing` for a results folder: it replaces only a file of ours, and records the new one in the manifest."""
    manifest.refuse_obstacles(path.parent, path.name)
    with replacing(path) as scratch:
        yield scratch
        manifest.record(path, scratch)


def remove_scratch(folder: Path) -> None:
    """Remove what `replacing` left when its process was killed. The caller holds the folder's lock."""
    for path in folder.glob(".*.partial"):
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove(files: Iterable[Path], root: Path) -> None:
    """Remove the files in order, and then the folders under `root` that this leaves empty."""
    folders: set[Path] = set()
    for file in files:
        file.unlink(missing_ok=True)
        folders.update(root / parent for parent in file.relative_to(root).parents[:-1])
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it holds something else
            folder.rmdir()


def set_aside(path: Path) -> Path:
    """Free a name that we need, and keep the file that had it."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def lock(path: Path, timeout: float = -1) -> BaseFileLock:
    """Taking a lock may empty its file, so one with content is not used."""
    if path.is_file() and path.stat().st_size:
        raise InTheWayError(path)
    return FileLock(path, timeout=timeout)


def is_locked(path: Path) -> bool:
    """It takes the lock for an instant, so one who must not wait for it still allows LOCK_SECONDS."""
    if not path.exists():
        return False
    try:
        with lock(path, timeout=0):
            return False
    except Timeout:
        return True


def append_line(path: Path, line: str, *, durable: bool = False) -> None:
    """Add a whole line or nothing. The stump of one that a crash cut short goes first."""
    try:
        with path.open("a+b", buffering=0) as file:
            end = file.seek(0, os.SEEK_END)
            if end and not excerpt(path, end=True).endswith(b"\n"):
                end = file.truncate(path.read_bytes().rfind(b"\n") + 1)
            rest = f"{line}\n".encode()
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                if durable:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(end)
                raise
    except OSError as error:
        raise unwritable(path, error) from error


def last_line(path: Path) -> bytes:
    """The last whole one, or nothing."""
    if not (path.exists() and path.stat().st_size):
        return b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = max(content.rfind(b"\n"), 0)
        return content[content.rfind(b"\n", 0, end) + 1 : end]


def excerpt(path: Path, *, end: bool = False) -> bytes:
    """A file's first bytes, or its last."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _EXCERPT_BYTES) if end else 0)
        return file.read(_EXCERPT_BYTES)


def tensor_metadata(path: Path) -> dict[str, str]:
    """A safetensors file's metadata, even if its tensors are cut short. Empty for any other file."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) <= _LONGEST_TENSOR_HEADER:
            return dict(json.loads(file.read(length))["__metadata__"])
    return {}


def round_files(folder: Path) -> dict[int, Path]:
    """The files that are named as checkpoints are, oldest first."""
    named = ((_ROUND.fullmatch(path.name), path) for path in folder.glob("round-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def round_in(path: Path) -> int | None:
    """The round that a checkpoint says it holds, or None if the file is no checkpoint of ours."""
    with suppress(ValueError, KeyError, TypeError):
        note = json.loads(tensor_metadata(path)["note"])
        return int(note["round"] if "round" in note else note["progress"]["round"])
    return None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unwritable(folder: Path, error: Exception) -> StateError:
    user = f" as uid {os.getuid()}" if hasattr(os, "getuid") else ""
    return StateError(f"cannot write to {folder}{user}: {getattr(error, 'strerror', None) or error}")


def write_text(path: Path, text: str, by: Way = writing) -> None:
    try:
        with by(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise unwritable(path, error) from error


def write_json(path: Path, content: Any, by: Way = writing) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", by)


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing one from a later release."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_version(path, content["format_version"], version)
    except OSError as error:
        raise FedeKDError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise FedeKDError(f"{path} is damaged, or was not written by FedeKD: restore it, or move it away") from error
    return content


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise FedeKDError(f"{path} has format version {found} and this release reads up to {known}: upgrade fedekd")


def write_csv(path: Path, rows: Iterable[Iterable[Any]], by: Way = writing) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        runs = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if runs else cell

    with by(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)
