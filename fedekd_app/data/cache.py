"""Decoded arrays kept on disk, under a key that changes when their source files do."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict, cast

from fedekd_app.config.identity import digest
from fedekd_app.errors import FedeKDError, StateError
from fedekd_app.storage.files import lock, read_versioned, remove, remove_scratch, replacing, set_aside, write_json

_LAYOUT = 2  # raise when decoding changes, so that older entries are rebuilt
_RECORD, _RECORD_VERSION = "entry.json", 1
# A deployed site has no process between its messages, so no lock could show that it is in a run.
_IDLE_SECONDS = 24 * 3600

_user: ContextVar[Path | None] = ContextVar("user", default=None)
log = logging.getLogger("fedekd.site")


def stamps(files: Iterable[Path]) -> list[Any]:
    def stamp(file: Path) -> Any:
        real = os.path.realpath(file)  # another spelling of the path must not evict a running experiment's entry
        try:
            status = file.stat()
        except OSError:
            return real
        return real, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return [stamp(file) for file in files]


@contextmanager
def used_by(state: Path) -> Iterator[None]:
    """Entries that are asked for meanwhile stay for as long as this site's state folder goes on changing."""
    token = _user.set(state.absolute())
    try:
        yield
    finally:
        _user.reset(token)


def cached(cache: Path, source: Any, content: Any, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this source with this content. It replaces older ones that no run uses."""
    home = cache / "decoded" / digest([_LAYOUT, source])
    entry = home / digest(content)
    try:
        if not entry.is_dir() or _damaged(entry):
            cache.mkdir(parents=True, exist_ok=True)
            home.parent.mkdir(mode=0o700, exist_ok=True)
            with lock(home.with_suffix(".lock")):
                _build(entry, fill)
    except OSError as error:
        raise StateError(f"cannot write the cache in {cache}: {error.strerror}; FEDEKD_CACHE_DIR moves it") from error
    # Whoever can only read the cache has the entry all the same.
    with suppress(OSError, StateError), lock(home.with_suffix(".lock")):
        if (user := _user.get()) and (record := _record(entry)) and str(user) not in record["users"]:
            write_json(entry / _RECORD, record | {"users": [*filter(_active, record["users"]), str(user)]}, replacing)
        for older in set(home.iterdir()) - {entry}:
            if (record := _record(older)) and not any(map(_active, record["users"])):
                remove([older / name for name in (*record["sizes"], _RECORD)], home)
    return entry


def _build(entry: Path, fill: Callable[[Path], None]) -> None:
    if entry.is_dir() and not _damaged(entry):  # another process was quicker
        return
    remove_scratch(entry.parent)
    if damaged := _damaged(entry):
        log.warning("%s is damaged, so it is decoded again", damaged)
        remove([entry / name for name in (*_record(entry)["sizes"], _RECORD)], entry.parent)
        if entry.exists():
            log.warning("the other files in %s are kept in %s", entry, set_aside(entry))
    with replacing(entry) as scratch:
        scratch.mkdir()
        fill(scratch)
        sizes = {path.name: path.stat().st_size for path in scratch.iterdir()}
        write_json(scratch / _RECORD, {"format_version": _RECORD_VERSION, "sizes": sizes, "users": []}, replacing)


class _Record(TypedDict, total=False):
    format_version: int
    sizes: dict[str, int]
    users: list[str]


def _record(entry: Path) -> _Record:
    """Which files we wrote, and who uses them. An entry without a record is used as it is, and never removed."""
    try:
        return cast(_Record, read_versioned(entry / _RECORD, _RECORD_VERSION))
    except FedeKDError:
        return {}


def _damaged(entry: Path) -> Path | None:
    sizes = {entry / name: size for name, size in _record(entry).get("sizes", {}).items()}
    return next((path for path, size in sizes.items() if not path.exists() or path.stat().st_size != size), None)


def _active(state: str) -> bool:
    try:
        return time.time() - Path(state).stat().st_mtime < _IDLE_SECONDS
    except OSError:
        return False
