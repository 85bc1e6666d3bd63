"""Leave-one-site-out: what a site measures of a model that never saw it, and the chapter that sums that up."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.methods.statistics.regressions import meta_analysis
from fedekd_app.methods.statistics.regressions.census import RegressionAnalysis, listed
from fedekd_app.methods.statistics.regressions.forest import Estimate, Line, forest
from fedekd_app.methods.statistics.regressions.maximum import Sums, by_patient, maximise
from fedekd_app.methods.statistics.regressions.terms import Rows, ample, scant
from fedekd_app.tasks.outcome_models import SLOPE, OutcomeModel, RiskModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLE = "Validation at an unseen site"
#: Everybody is treated at the first.
THRESHOLDS = np.concatenate([np.arange(10), np.arange(10, 100, 5)]) / 100


def performance(model: OutcomeModel, predicted: np.ndarray, rows: Rows, at: int, smallest: int) -> np.ndarray:
    """For each criterion: the rows, the value and its standard error. All are 0 where it is withheld or undefined."""
    found = {}
    if not np.isnan(predicted).any() and min(map(rows.count, model.judges(rows.outcome, at))) >= smallest:
        for key, (value, influence) in model.performance(predicted, rows.outcome, at).items():
            found[key] = len(rows), value, np.linalg.norm(by_patient(influence, rows.patients))
        outcome, patients = model.until(rows.outcome, at), rows.patients if rows.count() < len(rows) else None
        if np.ptp(predicted) > 1e-9 * np.abs(predicted).max() and model.informs(outcome):
            design = (predicted - predicted.mean())[:, None] / (spread := predicted.std())
            slope = maximise(model, lambda at: Sums.of(model.likelihood(design, outcome, at), patients), 1, len(rows))
            if not np.isnan(slope.coefficients[0]):
                found[SLOPE.key] = len(rows), slope.coefficients[0] / spread, slope.errors[0] / spread
    return np.array([found.get(criterion.key, (0, 0, 0)) for criterion in model.criteria])


def treated(model: RiskModel, predicted: np.ndarray, rows: Rows, at: int, smallest: int) -> np.ndarray:
    """At each threshold, the rows that reach it, with the event and without, and then the support of each."""
    weights = model.events(rows.outcome, at)[1]
    # The weights fall short where nobody was followed as far as the horizon.
    if np.isnan(predicted).any() or not np.isclose(weights.sum(), len(rows)):
        return np.zeros((4, len(THRESHOLDS)))
    groups, reached = np.stack(model.judges(rows.outcome, at)), model.risks(predicted)[:, None] >= THRESHOLDS
    supports = (by_patient(group[:, None] & reached, rows.patients).clip(max=1).sum(0) / smallest for group in groups)
    return np.vstack([groups * weights @ reached, *(own.clip(max=1) for own in supports)])


@dataclass(frozen=True)
class ValidationChapter:
    analysis: RegressionAnalysis
    #: Sites × outcomes × horizons, and then as `performance` gives it.
    figures: np.ndarray
    #: Outcomes × horizons, and then as `treated` gives it, over all sites.
    decisions: np.ndarray | None

    def chapter(self) -> Chapter:
        models, sites = self.analysis.models, self.analysis.settings.site_names
        by_site, shown, summaries, summaries_shown, curves, plots, uncurved = [], [], [], [], [], [], []
        for (outcome, model), at in product(enumerate(models), range(models[0].baselines)):
            case: dict[str, Any] = {"outcome": model.name} if len(models) > 1 else {}
            case |= {"horizon": f"{model.horizons[at]:g}"} if model.horizons else {}
            headed, suffix = (
                {key.capitalize(): value for key, value in case.items()},
                f"-{at + 1}" * (model.baselines > 1),
            )
            about = model.name + (f" by {case['horizon']}" if model.horizons else "")
            counts, values, errors = self.figures[:, outcome, at].T
            values, rows = np.where(counts > 0.5, values, np.nan), np.rint(counts.max(0)).astype(int).tolist()
            own = [{"site": site, **case, "rows": count or None} for site, count in zip(sites, rows, strict=True)]
            page = [{"Site": one["site"], **headed, "Rows": f"{one['rows'] or '–'}"} for one in own]
            for (key, label, scale, ideal), value, error in zip(model.criteria, values, errors, strict=True):
                estimates = meta_analysis.intervals(scale, value, error)
                for row, cells, estimate in zip(own, page, estimates, strict=True):
                    row |= {key: estimate.value, f"{key}_low": estimate.low, f"{key}_high": estimate.high}
                    cells[label] = str(estimate)
                pooled = meta_analysis.pooled(scale, value, error)
                summaries.append({"metric": key, **case, **_numbers(pooled), "scale": scale})
                summaries_shown.append({"Measure": label, **headed, **_words(pooled)})
                lines = [*map(Line, sites, estimates), Line("Summary", pooled.mean, "D")]
                lines.append(Line("Next site", pooled.prediction, "none"))
                name = self.analysis.numbered(f"validation-{key.replace('_', '-')}", outcome) + suffix
                if not np.isnan(value).all():
                    plots.append(forest(name, f"{label} for {about}.", lines, label, ideal, log=False))
            by_site += own
            shown += page
            if self.decisions is not None and not ample(self.decisions[outcome, at, 2:, 0]).all():
                uncurved.append(
                    f"The decision curve for {about} is withheld: fewer patients than the smallest cell had the "
                    "outcome, or were followed so far without it."
                )
            elif self.decisions is not None:
                curves.append((curve := _net_benefit(self.decisions[outcome, at])).assign(**case))
                plots.append(_decision_curve(self.analysis.numbered("decision-curve", outcome) + suffix, about, curve))
        each = "Each site under a model that never saw it, with 95% intervals."
        tables = [
            Table("validation", each, pd.DataFrame(by_site).astype({"rows": "Int64"}), pd.DataFrame(shown)),
            Table("validation-summary", "Over the sites.", pd.DataFrame(summaries), pd.DataFrame(summaries_shown)),
        ]
        if curves:
            caption = "Net benefit at each threshold. The model's is withheld where only a few patients reach it."
            tables.append(Table("decision-curve", caption, pd.concat(curves), pd.DataFrame()))
        return Chapter(TITLE, [*self._method(), *tables[:2], *plots, *uncurved, *tables[2:]])

    def _method(self) -> Iterator[str]:
        model = self.analysis.models[0]
        yield (
            "Each site in turn was left out. The shared model was made again from the other sites, with their scaling, "
            "their penalty and their average baseline, and was judged on all the rows of the site that it never saw. "
            "A calibration slope under 1 means that its predictions are too extreme there."
        )
        scales = listed(f"{one.label[0]}{one.label[1:].lower()} ({one.scale})" for one in model.criteria)
        yield (
            "The summary has random effects, with Paule and Mandel's variance and Hartung and Knapp's interval. I² is "
            "the share of the variation that is not chance, and the prediction interval is where 95% of other such "
            f"sites should lie. It is unsure with few sites. The scales are: {scales}."
        )
        if (self.figures[..., 0] < 0.5).any():
            yield (
                "A dash stands for a figure that rests on fewer patients than the site's smallest cell, with the "
                "outcome or without it, or that its rows cannot give. The summary leaves it out."
            )
        if self.decisions is None and isinstance(model, RiskModel):
            yield "There is no decision curve: with no secure sum, its counts would give a site's small cells away."


def _numbers(pooled: meta_analysis.Pooled) -> dict[str, float]:
    names = ("sites", "estimate", "low", "high", "prediction_low", "prediction_high", "tau_squared", "i_squared")
    return dict(zip(names, (pooled.sites, *pooled.mean, *pooled.prediction[1:], *pooled[3:]), strict=True))


def _words(pooled: meta_analysis.Pooled) -> dict[str, str]:
    _, bracket, ends = str(Estimate(*pooled.prediction)).partition("(")
    return {
        "Sites": str(pooled.sites),
        "Summary (95% interval)": str(pooled.mean),
        "Prediction interval": ends[:-1] if bracket else "–",
        "I²": "–" if np.isnan(pooled.i_squared) else f"{pooled.i_squared:.0%}",
    }


def _net_benefit(reached: np.ndarray) -> pd.DataFrame:
    """Vickers and Elkin's (2006): true positives less false ones at the threshold's odds, for each patient."""
    (true, false), odds = reached[:2] / reached[:2, 0].sum(), THRESHOLDS / (1 - THRESHOLDS)
    model = np.where(scant(reached[2:].sum(0)), np.nan, true - odds * false)
    curves = {"threshold": THRESHOLDS, "model": model, "treat_all": true[0] - odds * false[0]}
    return pd.DataFrame(curves)[1:]


def _decision_curve(name: str, about: str, curve: pd.DataFrame) -> Plot:
    def draw(axes: "Axes") -> None:
        top = max(curve[["model", "treat_all"]].max().max(), 0.01)
        axes.plot(curve["threshold"], curve["model"], color="#2b6cb0", label="By the model")
        axes.plot(curve["threshold"], curve["treat_all"], color="#7b8794", linestyle="--", label="Treat all")
        axes.axhline(0, color="#1c2530", linewidth=0.8, label="Treat none")
        axes.set(
            xlabel="Risk at which one would treat", ylabel="Net benefit", xlim=(0, 1), ylim=(-0.15 * top, 1.1 * top)
        )
        axes.legend()

    return Plot(name, f"The decision curve for {about}, with every patient scored by a model from other sites.", draw)
