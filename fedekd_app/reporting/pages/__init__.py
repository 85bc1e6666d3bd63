"""The HTML pages, and their figures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def if_drawable(folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    """A lean install has no plotting library, and its results must not be lost for that."""
    try:
        yield
    except ModuleNotFoundError as error:
        warn(f"report.html needs {error.name}: after a plain install of FedeKD, `fedekd report {folder}` draws it")
