"""Which files we wrote. Only those may be removed or replaced.

Each folder's manifest lists the digest of every file that `files.writing` put there, so a file that was edited since is
its editor's, and so is a copy under another name. A manifest travels with its folder, and losing it loses only proof.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedekd_app.errors import InTheWayError
from fedekd_app.storage.signatures import is_released_output, is_stored_format

MANIFEST = ".fedekd-manifest"
FORMAT_VERSION = 1


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record(path: Path, content: Path) -> None:
    """Call it before `content` takes the name `path`, so that after a crash the old file and the new are both ours."""
    entry = {"format_version": FORMAT_VERSION, "name": path.name, "sha256": digest(content)}
    if entry["sha256"] not in _digests(path.parent).get(path.name, ()):
        with path.with_name(MANIFEST).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}")  # on a new line, even after one that a crash cut short


def _digests(folder: Path) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for line in (folder / MANIFEST).read_bytes().splitlines() if (folder / MANIFEST).is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a damaged line proves nothing
            entry = json.loads(line)
            found.setdefault(entry["name"], set()).add(entry["sha256"])
    return found


def is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name == MANIFEST or is_stored_format(path):
        return True
    digests = _digests(path.parent).get(path.name)
    return digest(path) in digests if digests else is_released_output(path)


def is_spent(path: Path) -> bool:
    """Whether removing the file loses nothing of a user's. A crash can leave an empty one."""
    return is_ours(path) or (path.is_file() and not path.is_symlink() and not path.stat().st_size)


def recorded(folder: Path) -> list[Path]:
    """The files that are still as the manifest lists them, and last the manifest."""
    listed = (folder / name for name in (*_digests(folder), MANIFEST))
    return [path for path in listed if path.parent == folder and is_ours(path)]


def present(folder: Path, layout: Iterable[str]) -> list[Path]:
    """What has one of these names, which may be glob patterns."""
    paths: list[Path] = []
    for name in layout:
        paths += sorted(folder.glob(name)) if "*" in name or "[" in name else [folder / name]
    return [path for path in paths if path.exists() or path.is_symlink()]


def refuse_obstacles(folder: Path, *layout: str) -> None:
    """Raise if writing files of these names would replace one that we cannot prove we wrote."""
    parents = dict.fromkeys(str(parent) for name in layout for parent in Path(name).parents[:-1])
    found = [path for path in present(folder, layout) if not is_spent(path)]
    if found := found + [path for path in present(folder, parents) if not path.is_dir()]:
        raise InTheWayError(*found)
