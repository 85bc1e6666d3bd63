"""Which split each sample that a site has ever used was in, by digests that find it again in next month's files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch

from fedekd_app.data.pool import SPLITS, TEST, TRAIN, Pool, in_chunks, mapped
from fedekd_app.data.scaling import Scaling, encode_rows
from fedekd_app.storage import tensorfile
from fedekd_app.storage.tensorfile import Tensors, group
from fedekd_app.tasks.task import Task

NEW = len(SPLITS)
_BEYOND_CHANCE = 5
_FEW_REPEATS = 0.05


def _digests(items: Iterable[bytes]) -> list[int]:
    """0 stands for none."""
    return [int.from_bytes(hashlib.blake2b(item, digest_size=8).digest(), signed=True) if item else 0 for item in items]


def _keys(array: np.ndarray | None, rows: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> np.ndarray:
    keys = np.zeros((len(rows), 4), np.int64)
    if array is not None:
        keys[:, Register.INPUT] = _digests(row.tobytes() for chunk in in_chunks(array, rows) for row in chunk)
    keys[:, Register.LABEL] = _digests(target.tobytes() for target in targets.astype(np.float64))
    keys[:, Register.NAME] = _digests(name.encode(errors="replace") for name in names) or 0
    return keys


def keys_of(task: Task, scaling: Scaling, pool: Pool, rows: np.ndarray) -> np.ndarray:
    """A table's row is known by its encoded form, which is all that release 0.1 kept. So the scaling must last."""
    if task.image:
        keys = _keys(pool.inputs, rows, pool.targets[rows], [pool.ids[row] for row in rows] if pool.ids else [])
    else:
        keys = _keys(encode_rows(task, scaling, pool.inputs, rows), np.arange(len(rows)), pool.targets[rows], [])
    if (patients := pool.patients if pool.patient_ids is None else pool.patient_ids) is not None:
        keys[:, Register.PATIENT] = _digests(str(patient).encode(errors="replace") for patient in patients[rows])
    return keys


@dataclass(frozen=True)
class Register:
    """The run's samples, split by split, and then those of earlier runs that have since gone."""

    PATIENT: ClassVar[int] = 0
    INPUT: ClassVar[int] = 1
    LABEL: ClassVar[int] = 2
    NAME: ClassVar[int] = 3

    keys: np.ndarray
    splits: np.ndarray
    gone: np.ndarray

    @classmethod
    def of(cls, keys: dict[str, np.ndarray]) -> Self:
        """From each split's keys. An unlabelled sample is trained on too, and counts as gone until it has a label."""
        parts = {split: keys[name] for split, name in enumerate(SPLITS) if name in keys}
        splits = np.concatenate([np.full(len(own), split) for split, own in parts.items()])
        unlabelled = keys.get("unlabelled", np.zeros((0, 4), np.int64)).copy()
        unlabelled[:, [cls.LABEL, cls.NAME]] = 0
        everyone = np.concatenate([*parts.values(), unlabelled])
        return cls(
            everyone, np.append(splits, np.full(len(unlabelled), TRAIN)), np.arange(len(everyone)) >= len(splits)
        )

    @classmethod
    def read(cls, snapshot: Path) -> Self:
        """From a site's data snapshot. One with no register still has its table's rows, or its images' names."""
        tensors, note = tensorfile.load(snapshot)
        if stored := cls.restore(tensors):
            return stored
        keys = {}
        for name, entry in note["splits"].items():
            own, file = {key: tensor.numpy() for key, tensor in group(tensors, name).items()}, entry["file"]
            array = mapped(Path(file)) if file and Path(file).exists() else own.get("array")
            keys[name] = _keys(array, own["rows"], own["targets"], entry["ids"] if file else [])
        return cls.of(keys)

    @classmethod
    def restore(cls, snapshot: Tensors) -> Self | None:
        stored = group(snapshot, "register")
        return cls(**{key: tensor.numpy() for key, tensor in stored.items()}) if stored else None

    def stored(self) -> Tensors:
        return {key: torch.from_numpy(array) for key, array in vars(self).items()}

    def match(self, keys: np.ndarray, *, images: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's split, or NEW, and whether each entry was found. In doubt, training wins over testing."""
        splits, found = np.full(len(keys), NEW), np.zeros(len(self.keys), bool)
        tested_first = np.argsort(-self.splits, kind="stable")
        # Equal rows of a table may be different patients, so an entry answers for one row only.
        patient, inputs, label, name = self.PATIENT, self.INPUT, self.LABEL, self.NAME
        for columns in ([patient, inputs], [inputs, label], [inputs], [name]):
            waiting, free = defaultdict(list), ~found & self.keys[:, columns].all(1)
            for entry in tested_first[free[tested_first]]:
                waiting[self.keys[entry, columns].tobytes()].append(entry)
            for row in np.flatnonzero(splits == NEW):
                if entries := waiting.get(keys[row, columns].tobytes()):
                    found[entry := entries.pop()] = True
                    splits[row] = self.splits[entry]

        def split_by(column: int) -> np.ndarray:
            by_key = dict(zip(self.keys[tested_first, column], self.splits[tested_first], strict=True)) | {0: NEW}
            return np.array([by_key.get(key, NEW) for key in keys[:, column]], int)

        splits = np.minimum(splits, split_by(patient))
        if images:
            return np.minimum(splits, split_by(inputs)), found
        # Where rows seldom repeat, a further copy is the same patient, from exports that overlap.
        return np.where((splits == NEW) & (self.repeated < _FEW_REPEATS), split_by(inputs), splits), found

    @property
    def repeated(self) -> float:
        """The share of the samples that equal an earlier one. In a table of few columns, different patients' do."""
        inputs = self.keys[~self.gone, self.INPUT]
        return 1 - len(set(inputs)) / len(inputs)

    def learned_among(self, task: Task, scaling: Scaling, pool: Pool, rows: np.ndarray) -> int:
        """How many of these samples were learned from, by their content, or 0 if chance could explain as many."""
        keys = keys_of(task, scaling, pool, rows)
        keys[:, self.PATIENT] = keys[:, self.NAME] = 0  # another hospital may use the same ids
        known = int((self.match(keys, images=bool(task.image))[0] < TEST).sum())
        return known if task.image or known > _BEYOND_CHANCE * self.repeated * len(rows) else 0

    def untraceable(self, found: np.ndarray, keys: np.ndarray) -> int:
        """How many samples that were learned from have gone or changed, with no patient id to know them again by."""
        ids = self.keys[:, self.PATIENT]
        lasting = (ids != 0) & np.isin(ids[ids != 0], keys[:, self.PATIENT]).any()
        return int((~found & ~self.gone & (self.splits < TEST) & ~lasting).sum())

    def followed_by(self, now: "Register", found: np.ndarray) -> "Register":
        return Register(
            np.concatenate([now.keys, self.keys[~found]]),
            np.concatenate([now.splits, self.splits[~found]]),
            np.concatenate([now.gone, np.ones((~found).sum(), bool)]),
        )
