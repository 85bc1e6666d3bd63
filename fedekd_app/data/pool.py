"""Samples as they were read, before any are shared out or split."""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
#: Raised whenever files that an earlier release read would now give a model other inputs or other splits.
READER_VERSION = 3
#: Why a row of a site's file may be in none of its splits.
REASONS = NO_PARTNER, NO_OUTCOME, SET_ASIDE = ("no single partner in the joined file", "no outcome", "set aside unseen")
_BYTES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Pool:
    #: N×H×W×C bytes, memory-mapped; or a table's numbers and category indices, with NaN for missing.
    inputs: np.ndarray
    #: Class indices; regression targets in their own units; or N×L ones and zeros, with NaN for a masked label.
    targets: np.ndarray
    ids: list[str] | None = None
    patients: np.ndarray | None = None
    #: Each sample's index into SPLITS, where the source says.
    splits: np.ndarray | None = None
    #: Where the patients were found, in words.
    patients_from: str = ""
    #: What might be patients but is not taken for them, by the warning to give if one spans two splits.
    possible_patients: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Each sample's value in each of the site's `groups` columns.
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: The ids as they were found, with "" for none, where `patients` numbers some by their place in the file.
    patient_ids: np.ndarray | None = None
    #: Whether `splits` holds out the last two of some numbered folds, so that it depends on every row.
    numbered_folds: bool = False
    #: Each sample's patient as the file writes it, where a column or the site's pattern names one.
    patient_names: np.ndarray | None = None
    #: The places in `inputs` of the site's own columns, whose kinds and categories depend on every row.
    own: tuple[int, ...] = ()
    #: How many of a table's rows are not here, by the reason.
    left_out: Mapping[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.targets)


#: Some rows of a pool, and optionally a weight for each.
Selection = tuple[Pool, np.ndarray, np.ndarray | None]


def mapped(path: Path) -> np.ndarray:
    """Every process that maps the file shares one copy of it."""
    array: np.ndarray = np.load(path, mmap_mode="r")
    return array


def in_chunks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Copies of these rows, a few at a time. A mapped file's pages are given back, so memory stays flat."""
    step = max(1, _BYTES_AT_ONCE // max(1, array[:1].nbytes))
    for start in range(0, len(rows), step):
        yield np.asarray(array[rows[start : start + step]])
        if mapping := getattr(array, "_mmap", None):
            mapping.madvise(mmap.MADV_DONTNEED)
