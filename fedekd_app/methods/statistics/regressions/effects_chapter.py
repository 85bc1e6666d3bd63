"""The effects' table, their forest plot, and what a reader must know of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedekd_app.config.sections import FEWEST_IN_A_SUM, SMALLEST_CELL
from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.methods.statistics.regressions.census import Census, RegressionAnalysis, listed
from fedekd_app.methods.statistics.regressions.forest import Estimate, Line, forest
from fedekd_app.methods.statistics.regressions.maximum import Maximum
from fedekd_app.methods.statistics.regressions.terms import TOO_FEW, Term

TITLE = "Effects"
_REFERENCE = "reference"


@dataclass(frozen=True)
class Fitted:
    sites: np.ndarray
    columns: np.ndarray
    terms: list[Term]
    rows: int
    incomplete: int
    #: Among the complete rows. None where the count would give a small cell or a site's own away.
    events: int | None
    #: The terms that rest on too few patients.
    rare: frozenset[Term]
    #: In the user's units.
    maximum: Maximum | None = None
    #: Or else what some site had, and would have given away.
    refused: Sequence[str] = ()


class Effect(NamedTuple):
    """A row of effects.csv."""

    column: str
    level: str
    coefficient: float = np.nan
    standard_error: float = np.nan
    ratio: float = np.nan
    low: float = np.nan
    high: float = np.nan
    sites: int = 0
    note: str = ""
    outcome: str = ""
    unit: str = ""

    @property
    def shown(self) -> Estimate | str:
        if np.isnan(self.coefficient):
            return self.note.partition(":")[0]
        return Estimate(self.coefficient if np.isnan(self.ratio) else self.ratio, self.low, self.high)


@dataclass(frozen=True)
class EffectsChapter:
    analysis: RegressionAnalysis
    census: Census
    #: For each outcome.
    fits: Sequence[Sequence[Fitted]]

    def chapter(self) -> Chapter:
        models, terms = self.analysis.models, self.analysis.terms
        effects = [[self._effect(outcome, term) for term in terms] for outcome in range(len(models))]
        every, kind = [effect for own in effects for effect in own], models[0].effect
        shown = {"Outcome": [effect.outcome for effect in every]} if len(models) > 1 else {}
        shown |= {
            "Term": list(map(self._label, terms)) * len(models),
            f"{kind.capitalize()} (95% interval)": [str(effect.shown) for effect in every],
            "Sites": [str(effect.sites) for effect in every],
            "Note": [effect.note.rpartition(": ")[2] * (effect.note != _REFERENCE) for effect in every],
        }
        caption = f"Each {kind} is for one unit of a number, or against a category's first level."
        if unit := models[0].measured and (task := self.analysis.settings.task).units.get(task.target_name):
            caption += f" It is in {unit}."
        cautions = [text for outcome in range(len(models)) for text in self._cautions(outcome)]
        parts: list[str | Table | Plot] = [*cautions, *self._method()]
        parts += [text for outcome in range(len(models)) for text in self._account(outcome)]
        parts.append(Table("effects", caption, pd.DataFrame(every), pd.DataFrame(shown)))
        for outcome, (model, own) in enumerate(zip(models, effects, strict=True)):
            if any(isinstance(effect.shown, Estimate) for effect in own):
                lines = [Line(self._label(term), effect.shown) for term, effect in zip(terms, own, strict=True)]
                caption = f"The {kind}s for {model.name}, with 95% intervals."
                name, ratios = self.analysis.numbered("effects", outcome), not model.measured
                parts.append(forest(name, caption, lines, kind.capitalize(), float(ratios), log=ratios))
        return Chapter(TITLE, parts, warnings=cautions, counts=dict(self._counts()))

    def _label(self, term: Term) -> str:
        unit = self.analysis.settings.task.units.get(term.column)
        return f"{term} ({unit})" if unit else str(term)

    def _counts(self) -> Iterator[tuple[str, int | None]]:
        """For the flow of rows. With several outcomes only the text has them, rounded."""
        fits, sites = self.fits[0] if len(self.fits) == 1 else [], len(self.analysis.settings.site_names)
        for number, fit in enumerate(fits, 1):
            if fit.maximum:
                name = "Effects" + f", fit {number}" * (len(fits) > 1)
                name += f" at {fit.sites.sum()} of {sites} sites" * (not fit.sites.all())
                few = 0 < fit.incomplete < SMALLEST_CELL
                yield f"{name}: incomplete rows left out", None if few else fit.incomplete
                yield f"{name}: complete rows", None if few else fit.rows
                if not self.analysis.models[0].measured:
                    yield f"{name}: events", fit.events

    def _spared(self, outcome: int) -> np.ndarray:
        """The sites that could tell of the outcome, and are in no fit."""
        return np.asarray(self.census.held[outcome].any(1) & ~np.any([fit.sites for fit in self.fits[outcome]], 0))

    def _cautions(self, outcome: int) -> Iterator[str]:
        analysis, held = self.analysis, self.census.held[outcome]
        name, informing, spared = analysis.models[outcome].name, held.any(1), self._spared(outcome)
        if not self.fits[outcome]:
            yield f"No effect for {name} was estimated: {self._unfitted(outcome)}."
        elif spared.any():
            lacked = np.any([fit.columns for fit in self.fits[outcome]], 0) & ~held[spared].all(0)
            cure = (
                f"take {analysis.named(lacked)} out of the task" if lacked.any() else "use the columns that all share"
            )
            yield (
                f"Every effect for {name} leaves out {analysis.sites_named(spared)}, and comes from "
                f"{analysis.sites_named(informing & ~spared)} only. Sites lack different columns, and under the secure "
                f"sum two fits must differ by {FEWEST_IN_A_SUM} sites, or their difference would give a site's own "
                f"sums away. For effects from all sites, {cure}."
            )

    def _unfitted(self, outcome: int) -> str:
        informing = self.census.held[outcome].any(1)
        idle = f"the complete rows at {self.analysis.sites_named(~informing)} do not differ in their outcome"
        if not informing.any():
            return idle
        needs = f"the secure sum needs {FEWEST_IN_A_SUM} sites with the same columns"
        return needs if informing.all() else f"{idle}, and {needs} where they do"

    def _effect(self, outcome: int, term: Term) -> Effect:
        model, held = self.analysis.models[outcome], self.census.held[outcome]
        settings = self.analysis.settings
        effect = Effect(term.column, term.level, outcome=model.name, unit=settings.task.units.get(term.column, ""))
        if not self.fits[outcome]:
            return effect._replace(note=f"not estimated: {self._unfitted(outcome)}")
        if not (fits := [fit for fit in self.fits[outcome] if fit.columns[term.place]]):
            why = "no site's complete rows can tell of it"
            kept_home = term.column in settings.at_home and any(
                term.column not in own for own in settings.peers.values()
            )
            if kept_home or held[:, term.place].any():
                why = "too few sites have it for the secure sum, which would single them out"
            return effect._replace(note=f"not estimated: {why}")
        fit = max(fits, key=lambda one: (bool(one.maximum), one.sites.sum()))
        if not (found := fit.maximum):
            return effect._replace(note="withheld: with no secure sum, it would give a few patients away")
        effect = effect._replace(sites=int(fit.sites.sum()))
        if not term.code:
            return effect._replace(note=_REFERENCE)
        if any(rare == term or (rare.place, rare.code) == (term.place, 0) for rare in fit.rare):
            cure = "" if term in fit.rare else " in the reference level, so list a commoner level first"
            return effect._replace(note=TOO_FEW + cure)
        if fault := _fault(found, fit.terms, at := fit.terms.index(term)):
            return effect._replace(note=fault)
        coefficient, error = float(found.coefficients[at]), float(found.errors[at])
        ends = coefficient + found.reach * error * np.array([0, -1, 1])
        ratio, low, high = [np.nan, *ends[1:]] if model.measured else np.exp(ends.clip(max=700))
        note = f"from {self.analysis.sites_named(fit.sites)} only" * bool(effect.sites < held.any(1).sum())
        if (spared := self._spared(outcome)).any():
            note += f", since the secure sum allows no second fit with {self.analysis.sites_named(spared)}"
        return effect._replace(
            coefficient=coefficient, standard_error=error, ratio=ratio, low=low, high=high, note=note
        )

    def _method(self) -> Iterator[str]:
        models = self.analysis.models
        yield (
            f"These come from a {models[0].method}, as if the sites' rows were pooled. Unlike the predictors, it is "
            "unpenalised and linear, and it uses every complete row, test rows too. Each effect is adjusted for the "
            "other columns, and is an association: it need not be a cause."
        )
        if models[0].horizons:
            yield "Proportional hazards are assumed, and were not tested."
        if len(models) > 1:
            yield f"Each of these has its own fit, on the rows that it concerns: {listed(m.name for m in models)}."
        if self.census.repeats:
            yield "Some patients have several rows, so the intervals are cluster-robust, by patient."
        else:
            yield "The intervals take each row for another patient. Where that is not so, set the site's key `patient`."

    def _account(self, outcome: int) -> Iterator[str]:
        analysis, held = self.analysis, self.census.held[outcome]
        start, informing = f"For {analysis.models[outcome].name}, ", held.any(1)
        if not informing.all():
            yield (
                f"{start}nothing can be learned from {analysis.sites_named(~informing)}: the complete rows there, if "
                "any, do not differ in their outcome. Pooling the rows would leave them out too."
            )
        for fit in self.fits[outcome]:
            without = f", without {analysis.named(~fit.columns)}," * (not fit.columns.all())
            which = f"{start}the fit at {analysis.sites_named(fit.sites)}{without}"
            if not (found := fit.maximum):
                yield (
                    f"{which} is withheld. With no secure sum the coordinator reads each site's cross-products, and a "
                    f"site has {listed(fit.refused)}. Use privacy.secure-sum, which needs {FEWEST_IN_A_SUM} sites, or "
                    "merge rare categories in the sites' values, or take those columns out of the task."
                )
                continue
            if 0 < fit.incomplete < SMALLEST_CELL:
                yield f"{which} leaves out fewer than {SMALLEST_CELL} rows for a missing value."
            else:
                rows, others = map(analysis.counted, (fit.rows, fit.incomplete))
                events = f" with {analysis.counted(fit.events)} events" if fit.events else ""
                yield f"{which} has {rows} complete rows{events}, and leaves out {others} for a missing value."
            if leading := listed(str(term) for term in compress(fit.terms, found.leading) if term not in fit.rare):
                yield f"Some of its rows are predicted perfectly, chiefly by {leading}. This is called separation."


def _fault(found: Maximum, terms: Sequence[Term], at: int) -> str:
    if found.constant[at]:
        return "not estimated: it does not vary among the complete rows of any site"
    if found.collinear[at].any():
        others = [term for term, tied in zip(terms, found.collinear[at], strict=True) if tied and term != terms[at]]
        if all(term.place == terms[at].place for term in others):
            return "collinear: no site's complete rows have both it and the reference, so list a commoner level first"
        return f"collinear: it follows exactly from {listed(map(str, others))}"
    if found.separated[at]:
        return "separation: some rows are predicted perfectly, so it has no finite estimate"
    return "" if found.settled else "not estimated: the fit did not converge, or has too few rows for its terms"
