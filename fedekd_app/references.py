"""Finding users' code from a `module:name` reference."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fedekd_app.errors import ModelError


def resolve(reference: str, folder: Path | None = None) -> Any:
    """Import `module:name` from `folder` if it is there, and otherwise from what is installed."""
    module_name, _, name = reference.partition(":")
    package = module_name.partition(".")[0]
    # The folder may be a checkout, and a second copy of this package would have its own classes.
    if folder is not None and package != __package__:
        _prefer(folder, package)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        where = f"in {folder} or " if folder else ""
        raise ModelError(f"cannot import {reference!r}, sought {where}among installed packages: {error}") from error
    if not hasattr(module, name):
        raise ModelError(f"{module.__file__} has no {name!r}, which {reference!r} names")
    return getattr(module, name)


def _prefer(folder: Path, package: str) -> None:
    """Make `package` come from `folder`, even if another folder's namesake was imported before."""
    importlib.invalidate_caches()
    wanted = PathFinder.find_spec(package, [str(folder)])
    if wanted is None or wanted.origin is None:
        return
    if getattr(sys.modules.get(package), "__file__", None) != wanted.origin:
        for loaded in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
            del sys.modules[loaded]
        sys.path.insert(0, str(folder))
