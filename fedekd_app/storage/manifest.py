"""Which files we wrote. Only those may be removed or replaced.

Each folder's manifest lists the digest of every file that `files.writing` put there, so a file that was edited since is
its editor's, and so is a copy under another name. A manifest travels with its folder, and losing it loses only proof.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedekd_app.errors import InTheWayError
from fedekd_app.storage.signatures import is_released, signed

MANIFEST = ".fedekd-manifest"
FORMAT_VERSION = 1
#: What a resume needs, and the logs. They change as a run goes, and must outlast a manifest, so each has a header.
_HEADERS = {
    "settings.json": rb'\A(?=.*"format_version": \d).*"config": (?=.*"rounds": ).*"method": ',
    "*.jsonl": rb'\A\{"format_version": \d+, "(round|time)": ',
    "*.safetensors": rb'\A.{8}\{"__metadata__":(?=.*?"format_version":"\d).*?"(checksum|method)":"',
    "site.log": rb"\A\d{4}-\d\d-\d\d [\d:]{8},\d{3} [A-Z]+ ",
    "flower.log": rb"FedeKD: |Starting Flower SuperLink",
    "events.out.tfevents.*": rb"round/bytes_down",
}


class _Entry(NamedTuple):
    name: str
    sha256: str
    #: Found when the folder got its manifest. It may be a user's copy of our file under another name.
    found: bool = False


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record(path: Path, content: Path) -> None:
    """Call it before `content` takes the name `path`, so that after a crash the old file and the new are both ours."""
    listed, new = _entries(path.parent), [_Entry(path.name, digest(content))]
    if not listed:
        new += [_Entry(old.name, digest(old), found=True) for old in path.parent.iterdir() if is_released(old)]
    lines = [json.dumps({"format_version": FORMAT_VERSION, **entry._asdict()}) for entry in new if entry not in listed]
    with path.with_name(MANIFEST).open("a", encoding="utf-8") as file:
        file.write("".join(f"\n{line}" for line in lines))  # on a new line, even after one that a crash cut short


def _entries(folder: Path) -> list[_Entry]:
    entries = []
    for line in (folder / MANIFEST).read_bytes().splitlines() if (folder / MANIFEST).is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a damaged line proves nothing
            entry = json.loads(line)
            entries.append(_Entry(entry["name"], entry["sha256"], entry.get("found", False)))
    return entries


def is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name == MANIFEST or signed(path, _HEADERS):
        return True
    if not (listed := _entries(path.parent)):
        return is_released(path)
    digests = {entry.sha256 for entry in listed if entry.name == path.name}
    return bool(digests) and digest(path) in digests


def is_spent(path: Path) -> bool:
    """Whether removing the file loses nothing of a user's. A crash can leave an empty one."""
    return is_ours(path) or (path.is_file() and not path.is_symlink() and not path.stat().st_size)


def recorded(folder: Path) -> list[Path]:
    """The files that are still as this release wrote them, and last the manifest."""
    names = dict.fromkeys(entry.name for entry in _entries(folder) if not entry.found)
    listed = (folder / name for name in (*names, MANIFEST))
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
