"""Files that the user names with --out. One is replaced only if it is, to the byte, a file that we wrote."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedekd_app.config.loading import cache_dir
from fedekd_app.errors import FedeKDError
from fedekd_app.storage.manifest import digest


def _receipt(path: Path) -> Path:
    """A CSV has no room for a signature, so what we write is remembered by its digest."""
    return cache_dir() / "written" / digest(path)


@contextmanager
def own_file(path: Path, what: str, recognised: Callable[[Path], bool] = lambda _: False) -> Iterator[None]:
    """Around the writing of `path`. `recognised` knows a file of ours by its content."""
    ours = path.is_file() and (not path.stat().st_size or _receipt(path).exists() or recognised(path))
    if not ours and (path.exists() or path.is_symlink()):
        raise FedeKDError(f"{path} exists and is not {what}, or was edited since: move it, or choose another --out")
    yield
    with suppress(OSError):  # with no receipt the file is only refused next time, by name
        receipt = _receipt(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
