"""Whether the app that a coordinator submitted is the code that this site has installed. It is never run."""

import io
import tomllib
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path

import fedekd_app

_PACKAGE = Path(fedekd_app.__file__).parent
_ENTRIES = ("fedekd_app.federation.client:app", "client_app:app")
_LARGEST_FILE = 1_000_000
#: A checkout's entry point, which is not installed.
CLIENT_APP = '''\
"""Flower's entry point for a site."""

from fedekd_app.federation.client import app

__all__ = ["app"]
'''


@lru_cache(maxsize=2)
def foreign_code(bundle: bytes) -> str | None:
    """The first file in it whose code a site would be expected to run, and does not have."""
    installed = {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in _PACKAGE.rglob("*.py")}
    installed["client_app.py"] = CLIENT_APP.encode()
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:

            def read(name: str) -> bytes:
                with archive.open(name) as file:
                    return file.read(_LARGEST_FILE)

            if (
                tomllib.loads(read("pyproject.toml").decode())["tool"]["flwr"]["app"]["components"]["clientapp"]
                not in _ENTRIES
            ):
                return "pyproject.toml"
            code = (name for name in archive.namelist() if name.endswith(".py") and name != "server_app.py")
            return next(
                (name for name in code if read(name).splitlines() != installed.get(name, b"?").splitlines()), None
            )
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, RuntimeError):
        return "an unreadable bundle"
