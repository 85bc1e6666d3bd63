"""Samples as they were read, before any are dealt out or split."""

from dataclasses import dataclass, field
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
    #: What the reader left out because the site allows it to.
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.targets)


def mapped(path: Path) -> np.ndarray:
    """Every process that maps the file shares one copy of it."""
    array: np.ndarray = np.load(path, mmap_mode="r")
    return array
