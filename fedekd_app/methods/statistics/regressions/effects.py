"""Odds ratios, hazard ratios or slopes, as if the sites' complete rows were pooled: Newton's steps on their sums."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.evaluation.exhibits import Chapter
from fedekd_app.methods.statistics.analyses import MOST_EXTRA_EXCHANGES
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.regressions.census import CENSUS, Census, RegressionAnalysis
from fedekd_app.methods.statistics.regressions.effects_chapter import TITLE, EffectsChapter, Fitted
from fedekd_app.methods.statistics.regressions.maximum import POINTS, Sums, search
from fedekd_app.methods.statistics.regressions.terms import Rows, Term, scant
from fedekd_app.methods.statistics.statistic import Ask, Stages, Statistic
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.outcome_models import OutcomeModel

#: Of one outcome, on different columns.
MOST_FITS = 4
_MOST_ASKINGS = 30
_LOST = 1e20


class Scope(NamedTuple):
    """One fit's sites, and all the columns that they share."""

    sites: np.ndarray
    columns: np.ndarray


def scopes(held: np.ndarray, fewest: int) -> list[Scope]:
    """The fits that give each column its effect from as many sites as they can. Later ones have fewer columns.

    Two fits' sums differ by those of the sites that are in only one. So sites must come and go `fewest` at a time.
    """
    wanted = np.unique(np.concatenate([held, np.eye(held.shape[1], dtype=bool)]), axis=0)
    groups = np.unique([held[:, columns].all(1) & held.any(1) for columns in wanted], axis=0)
    options = [Scope(sites, held[sites].all(0)) for sites in groups if sites.any()]
    chosen: list[Scope] = []
    for option in sorted(options, key=lambda one: (-one.columns.sum(), -one.sites.sum())):
        tried = [*chosen, option]
        tried = [tried[index] for index in np.unique(sources(tried)) if index >= 0]
        memberships = np.array([one.sites for one in tried], bool).reshape(-1, len(held)).T
        together = np.unique(memberships[memberships.any(1)], axis=0, return_counts=True)[1]
        if len(tried) <= MOST_FITS and min(together, default=0) >= fewest:
            chosen = tried
    return chosen


def sources(fits: Sequence[Scope]) -> np.ndarray:
    """For each column, the largest of the fits that have it, or -1."""
    sizes = np.array([one.columns * one.sites.sum() for one in fits])
    return np.where(sizes.any(0), sizes.argmax(0), -1)


class Effects(RegressionAnalysis):
    def informs(self, model: OutcomeModel, rows: Rows) -> bool:
        return model.informs(rows.outcome[rows.complete(rows.held)])

    def statistics(self) -> Sequence[Statistic[Cohort]]:
        if self.obstacle:
            return []
        shape = len(self.models), self._counts + POINTS * Sums.size(len(self._estimated()))
        words = "the number of complete rows and of events, which terms rest on few, "
        words += "and a regression's likelihood, gradient and Hessian over them"
        fits = (partial(self._part, index) for index in range(MOST_FITS))
        return self.census() + [Statistic(f"fit-{at}", shape, words, of, smallest_cell=0) for at, of in enumerate(fits)]

    def stages(self) -> Stages:
        if self.obstacle:
            return [Chapter(TITLE, [f"No effect was estimated: {self.obstacle}."])]
        census = Census.of(counted := (yield Ask(CENSUS)))
        fits = {
            (outcome, index): self._fit(model, scope, census, outcome)
            for outcome, model in enumerate(self.models)
            for index, scope in enumerate(scopes(census.held[outcome], self.fewest_sites))
        }
        asked, fitted = {key: next(fit) for key, fit in fits.items()}, {}
        while asked:
            given = {f"points-{outcome}-{index}": torch.from_numpy(own) for (outcome, index), own in asked.items()}
            totals = yield Ask(sorted({f"fit-{index}" for _, index in asked}), counted | given)
            for outcome, index in list(asked):
                try:
                    asked[outcome, index] = fits[outcome, index].send(totals[f"fit-{index}"][outcome].numpy())
                except StopIteration as end:
                    fitted[outcome, index] = end.value
                    del asked[outcome, index]
        each = [[fitted[key] for key in fits if key[0] == outcome] for outcome in range(len(self.models))]
        return [EffectsChapter(self, census, each).chapter()]

    @property
    def _counts(self) -> int:
        """A part begins with the complete and other rows, their events, causes of refusal, and each term's support."""
        return len(self.settings.task.columns) + 7 + len(self.terms)

    def _tells_events(self, scope: Scope, held: np.ndarray) -> bool:
        """Table 1 has the events of all sites, so those of a fit tell of the sites that it leaves out."""
        return not 0 < (held.any(1) & ~scope.sites).sum() < self.fewest_sites

    def _estimated(self, scope: Scope | None = None) -> list[Term]:
        return [term for term in self.terms if term.code and (not scope or scope.columns[term.place])]

    def _fit(
        self, model: OutcomeModel, scope: Scope, census: Census, outcome: int
    ) -> Generator[np.ndarray, np.ndarray, Fitted]:
        terms = self._estimated(scope)

        def unpacked(total: np.ndarray) -> list[Sums]:
            return [Sums.unpacked(one, len(terms)) for one in total[self._counts :].reshape(POINTS, -1)]

        total = yield np.zeros((1, len(terms)))
        counts, supports = np.split(total[: self._counts], [-len(self.terms)])
        rows, incomplete, events, others, too_few, few_incomplete, *small = np.rint(counts).astype(int).tolist()
        told = self._tells_events(scope, census.held[outcome]) and not (incomplete and self.settings.exposes_updates)
        told &= not any(0 < cell < SMALLEST_CELL for cell in (events, rows - events, others, incomplete - others))
        rare = frozenset(compress(self.terms, scant(supports)))
        fitted = Fitted(scope.sites, scope.columns, terms, rows, incomplete, events if told else None, rare)
        if causes := [
            *["too few patients for so many terms"] * bool(too_few),
            *["only a few rows with a missing value"] * bool(few_incomplete),
            *[f"a small cell in the cross-table of {self.named(np.array(small))}"] * any(small),
        ]:
            return replace(fitted, refused=causes)
        askings = min(_MOST_ASKINGS, self.settings.rounds + MOST_EXTRA_EXCHANGES - 2)
        steps = search(model, unpacked(total)[0], rows, int(scope.sites.sum()), askings)
        try:
            points = next(steps)
            while True:
                points = steps.send(unpacked((yield points)))
        except StopIteration as end:
            units = census.units[-1] / census.units[[term.place for term in terms]]
            found = replace(end.value, coefficients=units * end.value.coefficients, errors=units * end.value.errors)
            return replace(fitted, maximum=found)

    @np.errstate(all="ignore")
    def _part(self, index: int, cohort: Cohort, given: Tensors) -> np.ndarray:
        census, size = self.agreed(cohort, given), Sums.size(len(self._estimated()))
        counts, sums = np.zeros((len(self.models), self._counts)), np.zeros((len(self.models), POINTS, size))
        for outcome, model in enumerate(self.models):
            if (points := given.get(f"points-{outcome}-{index}")) is None:
                continue
            scope = scopes(census.held[outcome], self.fewest_sites)[index]
            if not scope.sites[self.settings.site_names.index(cohort.site)]:
                continue
            every, terms = Rows.of(cohort, model).only(scope.columns), self._estimated(scope)
            rows = every[complete := every.complete(scope.columns)]
            if cohort.exposed:
                smallest = cohort.smallest_cell
                few = rows.too_few(len(terms), smallest), 0 < every.count(~complete) < smallest
                counts[outcome, 4 : -len(self.terms)] = *few, *rows.with_small_cells(smallest)
                if counts[outcome].any():
                    continue
            counts[outcome, :2] = len(rows), len(every) - len(rows)
            if self._tells_events(scope, census.held[outcome]):
                happened = model.happened(every.outcome)
                counts[outcome, 2:4] = happened[complete].sum(), 0 if cohort.exposed else happened[~complete].sum()
            if len(points) == 1:  # only the first asking's are read
                counts[outcome, -len(self.terms) :] = rows.supports(self.terms, cohort.smallest_cell)[: len(self.terms)]
            design = rows.design(terms)
            # No shift changes the likelihood, and this one makes a constant column exactly 0.
            design = (design - design[0]) / census.units[[term.place for term in terms]]
            for place, point in enumerate(points.numpy()):
                likelihood = model.likelihood(design, rows.outcome / census.units[-1], point)
                packed = Sums.of(likelihood, rows.patients if census.repeats else None).packed()
                # A step that is far too long may overflow. It only has to lose.
                sums[outcome, place, : len(packed)] = packed if np.abs(packed).max() < _LOST else [-_LOST] * len(packed)
        return np.concatenate([counts, sums.reshape(len(counts), -1)], 1)
