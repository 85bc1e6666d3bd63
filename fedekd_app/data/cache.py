"""Decoded arrays kept on disk, under a key that changes when their source files do."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedekd_app.config.settings import digest
from fedekd_app.errors import StateError

_LAYOUT = 2  # raise when decoding changes, so that older entries are rebuilt


def stamps(files: Iterable[Path]) -> list[Any]:
    def stamp(file: Path) -> Any:
        real = os.path.realpath(file)  # another spelling of the path must not evict a running experiment's entry
        try:
            status = file.stat()
        except OSError:
            return real
        return real, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return [stamp(file) for file in files]


def cached(cache: Path, source: Any, content: Any, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this source with this content. It replaces the source's older one."""
    home = cache / "decoded" / digest([_LAYOUT, source])
    entry, partial = home / digest(content), home / "partial"
    if entry.is_dir():
        return entry
    try:
        cache.mkdir(parents=True, exist_ok=True)
        home.parent.mkdir(mode=0o700, exist_ok=True)
        with FileLock(home.with_suffix(".lock")):
            if not entry.is_dir():
                shutil.rmtree(home, ignore_errors=True)
                partial.mkdir(parents=True)
                try:
                    fill(partial)
                    partial.rename(entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise StateError(f"cannot write the cache in {cache}: {error.strerror}; FEDEKD_CACHE_DIR moves it") from error
    return entry
