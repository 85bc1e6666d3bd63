"""A site's rows as one regression sees them, and the small cells that their cross-products would give away."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.regressions.maximum import by_patient
from fedekd_app.tasks.outcome_models import OutcomeModel
from fedekd_app.tasks.task import Task

#: With fewer patients for each coefficient, a site's cross-products come close to being its rows.
_PATIENTS_PER_TERM = 3
_ROUNDING = 1e-4
TOO_FEW = "withheld: it rests on fewer patients than the smallest cell"


def ample(support: np.ndarray) -> np.ndarray:
    """Whether the sites' summed `Rows.support` makes a whole cell."""
    return support > 1 - _ROUNDING


def scant(support: np.ndarray) -> np.ndarray:
    """Whether it stands for some patients, but too few."""
    return np.asarray((support > _ROUNDING) & ~ample(support))


class Term(NamedTuple):
    #: Its column's place in `task.columns`.
    place: int
    column: str
    #: A category and its code, or "" and -1 for a number. Code 0 is the reference.
    level: str = ""
    code: int = -1

    def __str__(self) -> str:
        return f"{self.column} = {self.level}" if self.code >= 0 else self.column


def terms_of(task: Task) -> list[Term]:
    terms = [Term(place, name) for place, name in enumerate(task.numeric)]
    for place, (name, levels) in enumerate(task.categorical.items(), len(task.numeric)):
        terms += [Term(place, name, level, code) for code, level in enumerate(levels)]
    return terms


@dataclass(frozen=True)
class Rows:
    #: As `Cohort.inputs`.
    inputs: np.ndarray
    numeric: int
    outcome: np.ndarray
    patients: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort, model: OutcomeModel) -> Self:
        outcome = model.outcome(cohort.targets.numpy())
        rows = cls(cohort.inputs.numpy(), cohort.numeric, outcome, cohort.patients.numpy())
        first = outcome if outcome.ndim == 1 else outcome[:, 0]
        # Cox's likelihood sorts by time at every step, which is quick where the rows are in order. NaN sorts last.
        return rows[first.argsort()[: np.count_nonzero(~np.isnan(first))]]

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, inputs=self.inputs[rows], outcome=self.outcome[rows], patients=self.patients[rows])

    @property
    def held(self) -> np.ndarray:
        """Which columns have any value."""
        return np.asarray(~np.isnan(self.inputs).all(0))

    def complete(self, columns: np.ndarray) -> np.ndarray:
        return np.asarray(~np.isnan(self.inputs[:, columns]).any(1))

    def count(self, rows: np.ndarray | slice = slice(None)) -> int:
        """Of patients."""
        return len(np.unique(self.patients[rows]))

    def only(self, columns: np.ndarray) -> Self:
        """With the other columns blank."""
        return replace(self, inputs=np.where(columns, self.inputs, np.nan))

    def design(self, terms: list[Term]) -> np.ndarray:
        """Rows × terms, with NaN where the column is missing."""
        values, codes = self.inputs[:, [term.place for term in terms]], np.array([term.code for term in terms])
        return np.where((codes < 0) | np.isnan(values), values, values == codes)

    def support(self, rows: np.ndarray, smallest: int) -> float:
        """Their patients as a share of the site's smallest cell, and 1 at most."""
        return min(self.count(rows) / smallest, 1)

    def supports(self, terms: list[Term], smallest: int) -> np.ndarray:
        """Of each term, and then of each column's missing flag. A number rests on the patients off its median."""
        found = []
        for term, values in zip(terms, self.design(terms).T, strict=True):
            usual = np.nanmedian(values) if term.code < 0 and not np.isnan(values).all() else 0
            found.append(self.support(np.abs(values - usual) > 0, smallest))
        for missing in np.isnan(self.inputs).T:
            found.append(min(self.support(missing, smallest), self.support(~missing, smallest)))
        return np.array(found)

    def too_few(self, terms: int, smallest: int) -> bool:
        return self.count() < max(smallest, _PATIENTS_PER_TERM * terms)

    def with_small_cells(self, smallest: int) -> np.ndarray:
        """Which columns have a small cell, alone or against another. The outcome comes last."""
        table = _CrossTable.of(self)
        places = table.places[table.small(smallest).any(1)].clip(max=self.inputs.shape[1])
        return np.bincount(places, minlength=self.inputs.shape[1] + 1) > 0

    def without_small_cells(self, smallest: int) -> Self:
        """Rare values take their column's commonest, until no two columns make a small cell.

        If the outcome alone makes one, no row is left.
        """
        table, inputs = _CrossTable.of(self), self.inputs.copy()
        sizes = table.counts.diagonal().copy()
        commonest = np.array([np.where(table.places == place, sizes, -1).argmax() for place in table.places], int)
        spare = (commonest != np.arange(len(sizes))) & (table.places < inputs.shape[1])
        while (small := table.small(smallest).sum(1) > 0).any():
            # A cell of two commonest values can only grow by what joins one of them.
            options = spare & (small if (spare & small).any() else small[commonest])
            if not options.any():
                return self[:0]
            rare = int(np.where(options, sizes, np.inf).argmin())
            inputs[table.members[:, rare] > 0, table.places[rare]] = table.values[commonest[rare]]
            for counts in (table.counts, table.counts.T):
                counts[commonest[rare]] += counts[rare]
                counts[rare] = 0
            spare[rare] = False
        return replace(self, inputs=inputs)


class _CrossTable(NamedTuple):
    """Of every value of every column, and of the outcome. A number with many values is only known or missing."""

    #: Each value's column, and the value, which for "known" is the median.
    places: np.ndarray
    values: np.ndarray
    #: Rows × values, and values × values.
    members: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, rows: Rows) -> Self:
        places, values, members = [], [], []
        for place, column in enumerate(np.column_stack([rows.inputs, rows.outcome]).T):
            missing = np.isnan(column)
            distinct = np.unique(column[~missing])
            if len(distinct) <= SMALLEST_CELL or rows.numeric <= place < rows.inputs.shape[1]:
                found = [(value, column == value) for value in distinct]
            else:
                found = [(np.median(column[~missing]), ~missing)]
            for value, own in found + [(np.nan, missing)] * bool(missing.any()):
                places.append(place)
                values.append(value)
                members.append(own)
        marks = np.array(members, np.float64).reshape(len(places), len(rows)).T
        patients = by_patient(marks, rows.patients).clip(max=1)
        return cls(np.array(places, int), np.array(values), marks, np.minimum(marks.T @ marks, patients.T @ patients))

    def small(self, smallest: int) -> np.ndarray:
        """A value that is rare by itself is not held against each of the others too."""
        small = (self.counts > 0) & (self.counts < smallest)
        rare = small.diagonal()
        return np.asarray(small & np.outer(~rare, ~rare) | np.diag(rare))
