"""Finding users' code from a `module:name` reference."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedekd_app.errors import ModelError


def resolve(reference: str, folder: Path | None = None) -> Any:
    """Import `module:name` from `folder` if it is there, and otherwise from what is installed."""
    module_name, _, name = reference.partition(":")
    if folder is not None:
        _prefer(folder, module_name)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        where = f"in {folder} or " if folder else ""
        raise ModelError(f"cannot import {reference!r}, sought {where}among installed packages: {error}") from error
    if not hasattr(module, name):
        raise ModelError(f"{module.__file__} has no {name!r}, which {reference!r} names")
    return getattr(module, name)


def holds(folder: Path, reference: str) -> bool:
    """Whether `resolve` would take this module from `folder`. Nothing is imported to find out."""
    parts = reference.partition(":")[0].split(".")
    # The folder may be a checkout, and a second copy of this package would have its own classes.
    if parts[0] == __package__ or any(not part or {"/", "\\"} & set(part) for part in parts):
        return False
    importlib.invalidate_caches()
    found = PathFinder.find_spec(parts[-1], [str(folder.joinpath(*parts[:-1]))])
    return bool(found and found.origin)


def _prefer(folder: Path, module_name: str) -> None:
    """Make the module come from `folder` if it is there, even if another folder's namesake was imported before."""
    if not holds(folder, module_name):
        return
    parts = module_name.split(".")
    family = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] == parts[0]}
    files = filter(None, (getattr(module, "__file__", None) for module in family.values()))
    if not all(Path(file).with_suffix("").is_relative_to(folder / parts[0]) for file in files):
        for name in family:
            del sys.modules[name]
    if module_name not in sys.modules:
        sys.path.insert(0, str(folder))


def installed(group: str, built_in: Mapping[str, str]) -> dict[str, str]:
    """By name, our references and those of other packages' entry points, which only a machine's owner can add."""
    return {point.name: point.value for point in entry_points(group=group)} | dict(built_in)


def named(group: str, name: str, built_in: Mapping[str, str]) -> Any:
    """Raises KeyError for a name that is neither built in nor installed."""
    return resolve(built_in.get(name) or installed(group, built_in)[name])
