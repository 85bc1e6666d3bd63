"""One site's samples, split and scaled, and the snapshot that spares later messages from reading them again."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedekd_app import tensorfile
from fedekd_app.config.sections import Task
from fedekd_app.data.pool import SPLITS, Pool, mapped
from fedekd_app.data.scaling import Scaling, encode_rows, fit_scaling
from fedekd_app.errors import DataError, MissingStateError

_FEWEST = {"train": 2, "validation": 1, "test": 1}
_ROWS_HASHED_AT_ONCE = 256


@dataclass(frozen=True)
class Split:
    #: Memory-mapped images, of which `rows` are this split's; or this split's encoded table rows.
    array: np.ndarray
    rows: np.ndarray
    targets: np.ndarray
    ids: list[str]
    patients: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)


#: Some rows of a pool, and optionally a weight for each.
Selection = tuple[Pool, np.ndarray, np.ndarray | None]


@dataclass(frozen=True)
class SiteData:
    #: "train", "validation" and "test", and perhaps "unlabelled".
    splits: dict[str, Split]
    scaling: Scaling
    #: Of the samples alone, so that moving or touching the files changes nothing.
    checksum: str
    #: How many samples were moved between sites to give each its minimum.
    moved: int = 0

    @classmethod
    def assemble(cls, name: str, task: Task, selections: dict[str, Selection], moved: int = 0) -> "SiteData":
        sizes = {split: len(selections[split][1]) for split in SPLITS if split in selections}
        if any(size < _FEWEST[split] for split, size in sizes.items()):
            found = ", ".join(f"{size} {split}" for split, size in sizes.items())
            raise DataError(f"site {name} has {found} samples, and needs at least 2, 1 and 1")
        pool, rows, _ = selections["train"]
        scaling = fit_scaling(task, None if task.image else pool.inputs[rows], pool.targets[rows])

        def split(pool: Pool, rows: np.ndarray, weights: np.ndarray | None) -> Split:
            ids = [pool.ids[row] if pool.ids else str(row) for row in rows]
            patients = None if pool.patients is None else np.unique(pool.patients[rows], return_inverse=True)[1]
            if task.image:
                return Split(pool.inputs, rows, pool.targets[rows], ids, patients, weights)
            encoded = encode_rows(task, scaling, pool.inputs[rows])
            return Split(encoded, np.arange(len(rows)), pool.targets[rows], ids, patients, weights)

        splits = {key: split(*selection) for key, selection in selections.items()}
        return cls(splits, scaling, _checksum(splits), moved)

    def save(self, path: Path) -> None:
        arrays, notes = {}, {}
        for name, split in self.splits.items():
            file = str(split.array.filename) if isinstance(split.array, np.memmap) else None
            notes[name] = {"file": file, "ids": split.ids}
            kept = {
                key: getattr(split, key)
                for key in ("rows", "targets", "patients", "weights", *([] if file else ["array"]))
            }
            arrays[name] = {key: torch.from_numpy(array) for key, array in kept.items() if array is not None}
        tensorfile.save(
            path,
            tensorfile.nest(arrays),
            {"splits": notes, "scaling": self.scaling, "checksum": self.checksum, "moved": self.moved},
        )

    @classmethod
    def load(cls, path: Path) -> "SiteData":
        tensors, note = tensorfile.load(path)
        splits = {}
        for name, entry in note["splits"].items():
            arrays: dict[str, Any] = {key: tensor.numpy() for key, tensor in tensorfile.group(tensors, name).items()}
            if entry["file"]:
                if not Path(entry["file"]).exists():
                    raise MissingStateError(f"the decoded images in {entry['file']} are gone; a resume rebuilds them")
                arrays["array"] = mapped(Path(entry["file"]))
            splits[name] = Split(ids=entry["ids"], **arrays)
        return cls(
            splits,
            {key: (centre, scale) for key, (centre, scale) in note["scaling"].items()},
            note["checksum"],
            note["moved"],
        )


def _checksum(splits: dict[str, Split]) -> str:
    def crc(split: Split) -> int:
        value = zlib.crc32(split.targets.tobytes())
        for start in range(0, len(split), _ROWS_HASHED_AT_ONCE):
            value = zlib.crc32(split.array[split.rows[start : start + _ROWS_HASHED_AT_ONCE]].tobytes(), value)
        return value

    return "-".join(f"{crc(splits[name]):08x}" for name in (*SPLITS, "unlabelled") if name in splits)
