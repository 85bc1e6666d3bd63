"""A site's labelled rows as an analysis sees them: every split, in their own units, with their missing values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.training.small_cells import merged, merged_if_few


@dataclass(frozen=True)
class Cohort:
    site: str
    #: In float64, with NaN for missing: the task's numbers, and then the index of each category.
    inputs: Tensor
    #: How many of the inputs are numbers.
    numeric: int
    #: As the task reads them, in their own units.
    targets: Tensor
    #: Each row's index into `SPLITS`, before any folds or earlier run moved it.
    splits: Tensor
    #: Each row's patient, as a number.
    patients: Tensor
    #: The columns that it lacks, or that too few sites hold for a secure sum. They are missing in every row.
    lacks: tuple[str, ...] = ()
    #: How many rows of the site's file are not here, by the reason.
    left_out: Mapping[str, int] = field(default_factory=dict)
    #: The site's own minimum.
    smallest_cell: int = SMALLEST_CELL
    #: Whether somebody else reads this site's part of a sum on its own.
    exposed: bool = False

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def is_small(self) -> bool:
        return len(self.patients.unique()) < self.smallest_cell

    def keep(self, rows: Tensor) -> "Cohort":
        kept = {name: getattr(self, name)[rows] for name in ("inputs", "targets", "splits", "patients")}
        return replace(self, **kept)

    def without_small_cells(self, smallest: int = SMALLEST_CELL) -> "Cohort":
        """The few rows of a small cell take the commonest value instead. A site that is itself one has no rows."""
        smallest = max(smallest, self.smallest_cell)
        if replace(self, smallest_cell=smallest).is_small:
            return self.keep(torch.zeros(len(self), dtype=torch.bool))
        inputs, targets = self.inputs.clone(), self.targets.clone()
        for values in inputs.T[: self.numeric]:
            known = merged(values.isfinite().double(), smallest).bool()
            values[:] = values.where(values.isfinite(), values.nanmedian()).where(known, torch.nan)
            values[known] = merged_if_few(values[known], smallest)
        for codes in inputs.T[self.numeric :]:
            codes[:] = merged(codes, smallest)
        for values in targets.view(len(self), -1).T:
            values[:] = (merged_if_few if values.is_floating_point() else merged)(values, smallest)
        return replace(self, inputs=inputs, targets=targets)
