"""The first stage of a regression: which sites can tell of which columns, and roughly how large the numbers are."""

from abc import ABC
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.regressions.terms import Rows, Term, terms_of
from fedekd_app.methods.statistics.statistic import Analysis, Statistic
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.outcome_models import OutcomeModel

CENSUS = ("columns", "sizes")
#: Of outcomes × terms², since a site sends a few numbers for each.
MOST_PRODUCTS = 40_000
_UNIT = 16.0  # a site tells a deviation only as a power of this


class Census(NamedTuple):
    #: Outcomes × sites × columns. A site whose rows can tell nothing of an outcome holds no column for it.
    held: np.ndarray
    #: Whether any patient has several rows.
    repeats: bool
    #: For each column, and then a measured outcome. They keep the sums' digits, and no result depends on them.
    centres: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, totals: Tensors) -> Self:
        columns, (sites, powers, centres) = totals["columns"].numpy().swapaxes(0, 1) > 0.5, totals["sizes"].numpy()
        sites = sites.clip(min=1)
        return cls(columns[..., :-1], bool(columns[..., -1].any()), centres / sites, _UNIT ** np.rint(powers / sites))


@dataclass(frozen=True)
class RegressionAnalysis(Analysis, ABC):
    """Every later stage carries the census, so that each site works out for itself which sums it may be part of."""

    @cached_property
    def models(self) -> tuple[OutcomeModel, ...]:
        return self.settings.task.outcome_models

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.settings.task)

    @property
    def fewest_sites(self) -> int:
        return FEWEST_IN_A_SUM if self.settings.privacy.secure_sum else 1

    @property
    def obstacle(self) -> str | None:
        if not (self.terms and self.models):
            return "it needs a table, and a kind of task that has a regression"
        if len(self.models) * len(self.terms) ** 2 > MOST_PRODUCTS:
            most = int((MOST_PRODUCTS / len(self.models)) ** 0.5)
            return f"the task has {len(self.terms)} numbers and categories, and the most is {most}"
        return None

    def informs(self, model: OutcomeModel, rows: Rows) -> bool:
        return model.informs(rows.outcome)

    def census(self) -> list[Statistic[Cohort]]:
        columns = len(self.settings.task.columns) + 1
        told = "which columns have any value, whether the outcome varies, and whether any patient has several rows"
        sized = "the size of each numeric column, to within a factor of four of its standard deviation"
        held = Statistic("columns", (len(self.models), columns), told, self._columns, smallest_cell=0, by_site=True)
        return [replace(held, needs_approval=False), Statistic("sizes", (3, columns), sized, self._sizes)]

    def agreed(self, cohort: Cohort, given: Tensors) -> Census:
        """All sites are sent the same census, so it is true if each finds its own part to be."""
        own = given["columns"][self.settings.site_names.index(cohort.site)].numpy() > 0.5
        if not np.array_equal(own, self._columns(cohort, given)):
            raise ValueError("the server's list of this site's columns is not the one that the site sent")
        return Census.of(given)

    def _columns(self, cohort: Cohort, _: Tensors) -> np.ndarray:
        each = [(model, Rows.of(cohort, model)) for model in self.models]
        return np.array([[*rows.held & self.informs(model, rows), rows.count() < len(rows)] for model, rows in each])

    def _sizes(self, cohort: Cohort, _: Tensors) -> np.ndarray:
        columns = dict(enumerate(cohort.inputs.numpy().T[: cohort.numeric]))
        if self.models[0].measured:
            columns[-1] = self.models[0].outcome(cohort.targets.numpy())
        sizes = np.zeros((3, cohort.inputs.shape[1] + 1))
        for place, values in columns.items():
            if len(known := values[~np.isnan(values)]) and np.ptp(known):
                power = np.rint(np.log(known.std()) / np.log(_UNIT))
                sizes[:, place] = 1, power, np.rint(known.mean() / _UNIT**power) * _UNIT**power
        return sizes

    def named(self, columns: np.ndarray) -> str:
        names = (*self.settings.task.columns, "the outcome")
        return listed(name for name, marked in zip(names, columns, strict=False) if marked)

    def sites_named(self, sites: np.ndarray) -> str:
        return listed(name for name, marked in zip(self.settings.site_names, sites, strict=True) if marked)

    def numbered(self, name: str, outcome: int) -> str:
        return f"{name}-{outcome + 1}" if len(self.models) > 1 else name

    def counted(self, rows: float) -> str:
        """Exact counts for several outcomes would give a small class's size away."""
        return f"about {round(rows / 20) * 20:,}" if len(self.models) > 1 else f"{round(rows):,}"


def listed(names: Iterable[str]) -> str:
    *first, last = [*names] or [""]
    return f"{', '.join(first)} and {last}" if first else last
