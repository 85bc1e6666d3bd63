"""One site's samples, split and scaled, and the snapshot that spares later messages from reading them again."""

import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from fedekd_app.data.pool import READER_VERSION, SPLITS, Pool, Selection, in_chunks, mapped
from fedekd_app.data.scaling import NEVER_SEEN, Scaling, encode_rows, fit_scaling
from fedekd_app.data.splits.register import Register
from fedekd_app.data.unused import blank_columns, blanked
from fedekd_app.errors import DataError, ForeignStateError, MissingStateError, StateError
from fedekd_app.storage import tensorfile
from fedekd_app.storage.records import SnapshotNote, SplitNote
from fedekd_app.tasks.task import Columns, Task

_FEWEST = {"train": 2, "validation": 1, "test": 1}

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Split:
    #: Memory-mapped images, of which `rows` are this split's; or this split's encoded table rows.
    array: np.ndarray
    rows: np.ndarray
    targets: np.ndarray
    ids: list[str]
    patients: np.ndarray | None = None
    weights: np.ndarray | None = None
    #: Each sample's value in each of the site's `groups` columns, with "" for missing.
    groups: Mapping[str, list[str]] = field(default_factory=dict)
    #: An encoder's, row for row.
    features: np.ndarray | None = None
    #: Under ε: a table's encoded rows, but with the numbers as they were read and with no column taken for unused,
    #: since scales and unused columns depend on the other rows.
    numbers: np.ndarray | None = None
    #: Each sample's patient as the site's files write it, where they do.
    patient_ids: list[str] | None = None

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class SiteData:
    #: "train", "validation" and "test", and perhaps "unlabelled".
    splits: dict[str, Split]
    scaling: Scaling
    #: Of the samples alone, so that moving or touching the files changes nothing.
    checksum: str
    #: How many samples were moved between sites to give each its minimum.
    moved: int = 0
    reader_version: int = READER_VERSION
    #: The fingerprint of the encoder that gave the features.
    encoder: str = ""
    #: For a run that goes on from this one, where the site has files of its own.
    register: Register | None = None
    #: The columns that the site lacks or that are blank in all training rows. They are left out of all others too.
    unused: tuple[str, ...] = ()
    #: The site's `own-columns`, as they were when its first run began.
    own: Columns = field(default_factory=dict)

    @classmethod
    def assemble(
        cls,
        name: str,
        task: Task,
        selections: dict[str, Selection],
        moved: int = 0,
        *,
        keep_numbers: bool = False,
        scaling: Scaling | None = None,
    ) -> "SiteData":
        sizes = {split: len(selections[split][1]) for split in SPLITS if split in selections}
        if any(size < _FEWEST[split] for split, size in sizes.items()):
            found = ", ".join(f"{size} {split}" for split, size in sizes.items())
            raise DataError(f"site {name} has {found} samples, and needs at least 2, 1 and 1")
        pool, rows, _ = selections["train"]
        kept = {name: own for name, own in (scaling or {}).items() if own != NEVER_SEEN}
        scaling = fit_scaling(task, pool.inputs, pool.targets, rows) | kept

        def split(pool: Pool, rows: np.ndarray, weights: np.ndarray | None) -> Split:
            ids = [pool.ids[row] if pool.ids else str(row) for row in rows]
            patients = None if pool.patients is None else np.unique(pool.patients[rows], return_inverse=True)[1]
            groups = {name: values[rows].tolist() for name, values in pool.groups.items()}
            own = Split(pool.inputs, rows, pool.targets[rows], ids, patients, weights, groups)
            own = replace(own, patient_ids=patient_ids(pool, rows))
            if task.image:
                return own
            encoded, count = encode_rows(task, scaling, pool.inputs, rows), len(task.numeric)
            numbers = np.concatenate([pool.inputs[rows, :count], encoded[:, count:]], 1) if keep_numbers else None
            return replace(own, array=encoded, rows=np.arange(len(rows)), numbers=numbers)

        splits = {key: split(*selection) for key, selection in selections.items()}
        checksum, unused = _checksum(splits), blank_columns(task, pool.inputs, rows)
        for column in unused:
            if not all(column in blank_columns(task, own.inputs, some) for own, some, _ in selections.values()):
                log.warning("column %r is blank in all training rows, so its values in other rows are ignored", column)
        splits = {key: replace(own, array=blanked(task, unused, own.array)) for key, own in splits.items()}
        return cls(splits, scaling, checksum, moved, unused=unused)

    def encoded(self, encoder: str, features: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> "SiteData":
        splits = {
            name: replace(split, features=features(split.array, split.rows)) for name, split in self.splits.items()
        }
        return replace(self, splits=splits, encoder=encoder)

    def save(self, path: Path) -> None:
        arrays, notes = {}, dict[str, SplitNote]()
        for name, split in self.splits.items():
            file = str(split.array.filename) if isinstance(split.array, np.memmap) else None
            notes[name] = {"file": file, "ids": split.ids, "groups": split.groups, "patient_ids": split.patient_ids}
            kept = {
                key: getattr(split, key)
                for key in (
                    "rows",
                    "targets",
                    "patients",
                    "weights",
                    "features",
                    "numbers",
                    *([] if file else ["array"]),
                )
            }
            arrays[name] = {key: torch.from_numpy(array) for key, array in kept.items() if array is not None}
        arrays["register"] = self.register.stored() if self.register else {}
        note: SnapshotNote = {"splits": notes, "scaling": self.scaling, "checksum": self.checksum, "moved": self.moved}
        note |= {"reader_version": self.reader_version, "encoder": self.encoder, "unused": self.unused}
        tensorfile.save(path, tensorfile.nest(arrays), note | {"own": list(self.own.items())})

    @classmethod
    def load(cls, path: Path) -> "SiteData":
        tensors, stored = tensorfile.load(path)
        note, splits = cast(SnapshotNote, stored), {}
        for name, entry in note["splits"].items():
            arrays: dict[str, Any] = {key: tensor.numpy() for key, tensor in tensorfile.group(tensors, name).items()}
            if entry["file"]:
                if not Path(entry["file"]).exists():
                    raise MissingStateError(f"the decoded images in {entry['file']} are gone; a resume rebuilds them")
                arrays["array"] = mapped(Path(entry["file"]))
            splits[name] = Split(
                ids=entry["ids"], groups=entry.get("groups", {}), patient_ids=entry.get("patient_ids"), **arrays
            )
        return cls(
            splits,
            {key: (centre, scale) for key, (centre, scale) in note["scaling"].items()},
            note["checksum"],
            note["moved"],
            note.get("reader_version", 1),
            note.get("encoder", ""),
            Register.restore(tensors),
            tuple(note.get("unused", ())),
            dict(note.get("own", ())),
        )

    @classmethod
    def resumed(cls, snapshot: Path, read: Callable[[], "SiteData"]) -> "SiteData":
        """What `read` gives, unless an earlier release began this run: then the samples as that release read them."""
        try:
            note = cast(SnapshotNote, tensorfile.load(snapshot)[1])
        except StateError:
            return read()
        if note.get("reader_version", 1) == READER_VERSION:
            return read()
        if all(not entry["file"] or Path(entry["file"]).exists() for entry in note["splits"].values()):
            log.warning(
                "an earlier release began this run, so it goes on with the samples and splits that it stored, and the "
                "files are not read again. A new run would also look for patients that span splits"
            )
            return cls.load(snapshot)
        data = read()
        if data.checksum != note["checksum"]:
            raise ForeignStateError(
                "an earlier release began this run, and its decoded images are gone from the cache. Either the files "
                "have changed, or this release reads their pixels or patients differently: finish the run with the "
                "earlier release, or start a new one"
            )
        return data


def patient_ids(pool: Pool, rows: np.ndarray) -> list[str] | None:
    if pool.patients is None:
        return None
    ids = next(own for own in (pool.patient_names, pool.patient_ids, pool.patients) if own is not None)
    return list(map(str, ids[rows]))


def _checksum(splits: dict[str, Split]) -> str:
    def crc(split: Split) -> int:
        value = zlib.crc32(split.targets.tobytes())
        for chunk in in_chunks(split.array, split.rows):
            value = zlib.crc32(chunk.tobytes(), value)
        return value

    return "-".join(f"{crc(splits[name]):08x}" for name in (*SPLITS, "unlabelled") if name in splits)
