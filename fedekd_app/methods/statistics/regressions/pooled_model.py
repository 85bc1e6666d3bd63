"""One model for all sites, with their average baseline, and what each site finds of it when it is left out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from fedekd_app.evaluation.exhibits import Chapter, Equation, Table
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.regressions import transportability
from fedekd_app.methods.statistics.regressions.census import CENSUS, Census, RegressionAnalysis, listed
from fedekd_app.methods.statistics.regressions.summaries import Ridge, Summary
from fedekd_app.methods.statistics.regressions.terms import TOO_FEW, Rows
from fedekd_app.methods.statistics.statistic import Ask, Stages, Statistic
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.outcome_models import OutcomeModel, RiskModel

_TITLE = "The shared model"
_MISSING = "(missing)"
_UNFOLLOWED = "withheld: fewer patients than the smallest cell, or none, were followed so far"


def summable(held: np.ndarray, fewest: int) -> np.ndarray:
    """The columns of which each, and each pair, is at enough sites or at none. The more widely held come first."""
    together, kept = held.T.astype(int) @ held, np.zeros(held.shape[1], bool)
    for column in np.argsort(-together.diagonal(), kind="stable"):
        pairs = together[column, kept]
        kept[column] = together[column, column] >= fewest and not ((pairs > 0) & (pairs < fewest)).any()
    return kept


class SharedModel(RegressionAnalysis):
    def statistics(self) -> Sequence[Statistic[Cohort]]:
        if self.obstacle:
            return []
        model, outcomes = self.models[0], len(self.models)
        words = "each column's count, mean and spread, the site's baseline, and a regression's gradient and Hessian"
        size, cases = Summary.size(model, self.terms), (outcomes, model.baselines)
        found = [*self.census(), Statistic("summary", (outcomes, size), words, self._summary, smallest_cell=0)]
        if self.settings.validation:
            words = "how well the other sites' model predicts here; for that, every site is sent the regression's sums"
            shape = *cases, len(model.criteria), 3
            found.append(Statistic("performance", shape, words, self._performance, smallest_cell=0, by_site=True))
        if self.settings.validation and isinstance(model, RiskModel) and not self.settings.exposes_updates:
            words = "how many patients, with the outcome and without, reach each threshold of risk"
            found.append(Statistic("decisions", (*cases, 4, len(transportability.THRESHOLDS)), words, self._decisions))
        return found

    def stages(self) -> Stages:
        if self.obstacle:
            return [Chapter(_TITLE, [f"There is none: {self.obstacle}."])]
        census = Census.of(counted := (yield Ask(CENSUS)))
        summed = yield Ask(["summary"], counted)
        totals = zip(summed["summary"].numpy(), self.models, strict=True)
        summaries = [Summary.unpacked(total, model, self.terms) for total, model in totals]
        if min(summary.totals[0] for summary in summaries) < 0.5:
            why = "an outcome has no rows, or with no secure sum has too few at every site for their sums to leave"
            return [Chapter(_TITLE, [f"There is none: {why}."])]
        chapters = [self._chapter(census, summaries)]
        if self.settings.validation:
            names = [one.name for one in self.statistics() if one.name not in (*CENSUS, "summary")]
            found = {name: total.numpy() for name, total in (yield Ask(names, counted | summed)).items()}
            validation = transportability.ValidationChapter(self, found["performance"], found.get("decisions"))
            chapters.append(validation.chapter())
        return chapters

    # At a site

    def _rows(self, cohort: Cohort, census: Census, outcome: int) -> Rows:
        """In the census's units."""
        rows = Rows.of(cohort, self.models[outcome]).only(summable(census.held[outcome], self.fewest_sites))
        inputs = (rows.inputs - census.centres[:-1]) / census.units[:-1]
        return replace(rows, inputs=inputs, outcome=rows.outcome / census.units[-1])

    def _summary(self, cohort: Cohort, given: Tensors) -> np.ndarray:
        census = self.agreed(cohort, given)
        parts = np.zeros((len(self.models), Summary.size(self.models[0], self.terms)))
        for outcome, model in enumerate(self.models):
            rows = self._rows(cohort, census, outcome)
            if cohort.exposed:
                rows = rows.without_small_cells(cohort.smallest_cell)
                terms = sum(bool(term.code) for term in self.terms if rows.held[term.place])
                rows = rows[:0] if rows.too_few(terms, cohort.smallest_cell) else rows
            if len(rows):
                # A weight tells of a site's risk, and the sums show that of the sites which lack a column.
                held = census.held[outcome][census.held[outcome].any(1)][
                    :, summable(census.held[outcome], self.fewest_sites)
                ]
                weighted = not held.size or np.unique(held, axis=0, return_counts=True)[1].min() >= self.fewest_sites
                own = Summary.of(
                    model, rows, self.terms, cohort.smallest_cell, exposed=cohort.exposed, weighted=weighted
                )
                parts[outcome] = own.packed()
        return parts

    def _unseen(self, cohort: Cohort, given: Tensors) -> Iterator[tuple[OutcomeModel, np.ndarray, Rows, int]]:
        """For each outcome and horizon, what the other sites' model predicts here, in the outcome's own unit."""
        census, others = self.agreed(cohort, given), given["summary"].numpy() - self._summary(cohort, given)
        for outcome, model in enumerate(self.models):
            rows = self._rows(cohort, census, outcome)
            ridge = Summary.unpacked(others[outcome], model, self.terms).ridge(model, self.terms)
            linear = ridge.scale.design(rows.design(self.terms), rows) @ ridge.coefficients
            for at, baseline in enumerate(ridge.baseline):
                yield model, (linear + baseline) * census.units[-1], Rows.of(cohort, model), at

    def _performance(self, cohort: Cohort, given: Tensors) -> np.ndarray:
        parts = [transportability.performance(*case, cohort.smallest_cell) for case in self._unseen(cohort, given)]
        return np.reshape(parts, (len(self.models), -1, *parts[0].shape))

    def _decisions(self, cohort: Cohort, given: Tensors) -> np.ndarray:
        cases = self._unseen(cohort, given)
        parts = [
            transportability.treated(model, predicted, rows, at, cohort.smallest_cell)
            for model, predicted, rows, at in cases
            if isinstance(model, RiskModel)
        ]
        return np.reshape(parts, (len(self.models), -1, *parts[0].shape))

    # At the server

    def _equation(self, census: Census, ridges: Sequence[Ridge], used: np.ndarray) -> Equation:
        task, count = self.settings.task, len(self.settings.task.numeric)
        places, unit = np.array([term.place for term in self.terms]), census.units[-1]
        means = np.array([ridge.scale.centres * census.units[places] + census.centres[places] for ridge in ridges])
        spreads = np.array([ridge.scale.units * census.units[places] for ridge in ridges])
        scaling = {  # exact ones would give a count of known values away
            name: (round(float(mean), -int(np.floor(np.log10(spread)))), float(f"{spread:.2g}"))
            for name, mean, spread in zip(task.numeric, means[0], spreads[0], strict=False)
        }
        # Where each column's part of the printed equation is 0: at a round number, or at the reference level.
        origin = np.array([scaling[term.column][0] if term.code < 0 else term.code == 0 for term in self.terms])
        coefficients, intercepts = [], []
        for ridge, mean, spread in zip(ridges, means, spreads, strict=True):
            slopes, flags = np.split(unit * ridge.coefficients, [len(places)])
            slopes = slopes / spread
            at_origin = np.bincount(places, slopes * (origin - mean))
            # A number's withheld flag stands for its centre, since its exact mean would give a count away.
            row = [*slopes[:count], *np.where(ridge.withheld[len(places) :], 0, flags - at_origin)[:count]]
            for place in range(count, len(task.columns)):
                own = places == place
                levels = slopes[own] - slopes[own][0]
                tied = ridge.withheld[len(places) + place]
                row += [*levels, levels[mean[own].argmax()] if tied else flags[place] - at_origin[place]]
            coefficients.append(row)
            intercepts.append(unit * ridge.baseline + at_origin.sum())
        if self.models[0].measured:
            scaling[task.target_name] = float(intercepts[0][0]), float(unit)
        unused = tuple(name for name, one in zip(task.columns, used, strict=True) if not one)
        return Equation(scaling, np.array(coefficients), np.array(intercepts), unused)

    def _table(self, equation: Equation, ridges: Sequence[Ridge]) -> Table:
        task, count = self.settings.task, len(self.settings.task.numeric)
        inputs = [(name, level) for level in ("", _MISSING) for name in task.numeric]
        inputs += [(name, level) for name, levels in task.categorical.items() for level in (*levels, _MISSING)]
        order = [at + count * flag for at, flag in product(range(count), (0, 1))] + [*range(2 * count, len(inputs))]
        fitted = [(term.column, term.level) for term in self.terms] + [(name, _MISSING) for name in task.columns]
        rows, shown = [], []
        for model, intercepts, coefficients, ridge in zip(
            self.models, equation.intercepts, equation.coefficients, ridges, strict=True
        ):
            withheld = dict(zip(fitted, ridge.withheld.tolist(), strict=True))
            own = [("(intercept)", "", np.nan, intercepts[0], "", "", "Intercept")] * (not model.horizons)
            for horizon, value in zip(model.horizons, intercepts, strict=False):
                unit, note = task.units.get(task.measures[0], ""), _UNFOLLOWED * math.isnan(value)
                own.append(("(baseline)", f"{horizon:g}", np.nan, value, unit, note, f"Baseline at {horizon:g} {unit}"))
            for (name, level), value in ((inputs[at], coefficients[at]) for at in order):
                centre, unit = (np.nan, "") if level else (equation.scaling[name][0], task.units.get(name, ""))
                times = f"× ({name} {'−' if centre >= 0 else '+'} {abs(centre):.15g} {unit}".rstrip() + ")"
                words = f"if {name} is {'missing' if level == _MISSING else level}" if level else times
                note = TOO_FEW * withheld[name, level]
                own += [(name, level, centre, value, unit, note, words)] * (name not in equation.unused)
            for *term, value, unit, note, words in own:
                rows.append((*term, value, model.name, unit, note))
                shown.append((model.name, "unknown" if math.isnan(value) else f"{value:.6g}", words.rstrip(), note))
        frame = pd.DataFrame(rows, columns=["column", "level", "centre", "coefficient", "outcome", "unit", "note"])
        page = pd.DataFrame(shown, columns=["Outcome", "Add", "Term", "Note"])
        page = page.iloc[:, int(len(self.models) == 1) : None if any(page["Note"]) else -1]
        unit = task.units.get(task.target_name, "") if self.models[0].measured else ""
        return Table("equation", f"The terms of the linear predictor, LP{f', in {unit}' if unit else ''}.", frame, page)

    def _chapter(self, census: Census, summaries: Sequence[Summary]) -> Chapter:
        ridges = [summary.ridge(model, self.terms) for summary, model in zip(summaries, self.models, strict=True)]
        used = np.any([summable(held, self.fewest_sites) for held in census.held], 0)
        equation, model = self._equation(census, ridges, used), self.models[0]
        rows = listed(self.counted(summary.totals[0]) for summary in summaries)
        penalties = listed(f"{ridge.penalty:.3g}" for ridge in ridges)
        parts = [
            f"This is one model for any site, in the folder shared-model. It is a {model.method}, fitted to {rows} "
            "rows, incomplete rows and test rows too, and it carries the average baseline, that of the sites' "
            "mean outcome. Each site's "
            "likelihood enters as a quadratic approximation. Unlike the effects it has a ridge penalty, of "
            f"{penalties} on standardised numbers, which was chosen by marginal likelihood.",
            f"To use it by hand, add up the terms that apply to a patient. That is LP. {model.formula}",
        ]
        if not used.all():
            parts.append(
                f"It ignores {self.named(~used)}, which no site has beside an outcome that varies, or too few sites "
                "for a secure sum."
            )
        if any(ridge.withheld.any() for ridge in ridges):
            parts.append(
                "A withheld term was not fitted. Such a category counts as its column's commonest, and such a number, "
                "or its absence, adds nothing."
            )
        if self.settings.exposes_updates:
            parts.append(
                "With no secure sum, each site first gave a value that made a small cell, alone or against another "
                "column, that column's commonest value. A site with too few patients for that sent nothing."
            )
        if not self.settings.validation:
            parts.append('It has seen every row, so only new data or validation = "leave-one-site-out" can judge it.')
        return Chapter(_TITLE, [*parts, self._table(equation, ridges)], equation)
