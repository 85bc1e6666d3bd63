"""Samples as they were read, before any are dealt out or split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Pool:
    #: N×H×W×C bytes, memory-mapped; or a table's numbers and category indices, with NaN for missing.
    inputs: np.ndarray
    #: Class indices, or regression targets in their own units.
    targets: np.ndarray
    ids: list[str] | None = None
    patients: np.ndarray | None = None
    #: Each sample's index into SPLITS, where the source says.
    splits: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def aligned(self, kept: list[int]) -> "Pool":
        """Drop the labels of the images that `inputs` lacks because they were skipped."""
        patients, splits = (None if column is None else column[kept] for column in (self.patients, self.splits))
        return Pool(self.inputs, self.targets[kept], self.ids and [self.ids[row] for row in kept], patients, splits)


def mapped(path: Path) -> np.ndarray:
    """Every process that maps the file shares one copy of it."""
    array: np.ndarray = np.load(path, mmap_mode="r")
    return array
