"""How sure a Δ is, for one site and for the federation, and what may therefore be said of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal, TypedDict

import numpy as np

from fedekd_app.evaluation.metrics import Labels, Measured, Metric

Verdict = Literal["helped", "harmed", "can't tell"]
Interval = tuple[float, float]
HELPED: Verdict = "helped"
HARMED: Verdict = "harmed"
UNCLEAR: Verdict = "can't tell"

FEWEST_FOR_INTERVAL = 10
SMALLEST_THAT_MATTERS = 0.002
_CLOSE = 0.05  # of the interval's width
_CONFIDENCE, _POWER = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.8)
_ROUNDING = 1e-7  # outputs this close are the same in float32
_GROWTHS = np.geomspace(1.01, 1000, 700)


@dataclass(frozen=True)
class Difference:
    """Joined less alone, on the same test patients.

    A normal interval is too bold for few patients, or where a few carry the result. So ours allows for one
    more patient, who goes against the finding as far as any one could. For accuracy that is close to the
    exact sign test, and with many patients it makes no difference.
    """

    delta: float
    standard_error: float
    #: How far that one patient would move Δ.
    reach: float
    patients: int

    def _margin(self, quantile: float, growth: float = 1.0) -> float:
        reach = self.reach / growth
        return reach + quantile * math.sqrt(self.standard_error**2 / growth + reach**2)

    @property
    def interval(self) -> Interval | None:
        """At least 95%."""
        return self.interval_among(1)

    def interval_among(self, comparisons: int) -> Interval | None:
        """So many of these all hold with a chance of at least 95% (Bonferroni)."""
        if self.patients < FEWEST_FOR_INTERVAL:
            return None
        margin = self._margin(NormalDist().inv_cdf(1 - 0.025 / comparisons))
        return self.delta - margin, self.delta + margin

    @property
    def patients_needed(self) -> int | None:
        """About how many more test patients would decide a true Δ of this size four times in five.

        None where even a thousand times as many would not.
        """
        for growth in _GROWTHS:
            total = self.patients * float(growth)
            if total >= FEWEST_FOR_INTERVAL and self._margin(_CONFIDENCE + _POWER, growth) < abs(self.delta):
                return int(float(f"{math.ceil(total - self.patients):.2g}"))
        return None


def compare(metric: Metric, labels: Labels, joined: np.ndarray, alone: np.ndarray) -> Difference:
    """The unit is the patient, or the sample where no patient is known."""
    unit = labels.units
    ours, theirs, patients = metric.measure(labels, joined), metric.measure(labels, alone), int(unit.max()) + 1
    if np.allclose(joined, alone, rtol=_ROUNDING, atol=0):
        return Difference(0.0, 0.0, 0.0, patients)
    delta, influence = ours.value - theirs.value, np.bincount(unit, ours.influence - theirs.influence)
    swing = max(float(np.abs(ours.marks - theirs.marks).max()), metric.step)
    leverage = float(np.bincount(unit, np.minimum(ours.leverage, theirs.leverage)).max())
    error, reach = float(np.linalg.norm(influence)), leverage * swing + abs(delta) / patients
    if labels.folds is None:
        return Difference(delta, error, reach, patients)

    # Each patient trains the models that test the others, so two patients' errors covary. That adds at most the part
    # of the variance that is linear in the fit, and so at most doubles it. docs/reference/verdicts.md derives it.
    inflation = 1 + min(1.0, 3 * _disagreement(ours, theirs, labels.folds)) if metric.step else 2.0
    variance = inflation * error**2
    if metric.name == "auroc":  # DeLong's variance holds this part twice and doubling four times, where once is right
        curves = 1 if labels.task.exclusive and joined.shape[1] == 2 else joined.shape[1]
        variance = max(variance - 3 * _pair_variance(ours, theirs, labels.folds) / curves, error**2)
    elif metric.sign < 0:  # where the arms differ in few parameters, `error` is itself noise: allow for one more
        variance += ((theirs.value if labels.task.scaled else 1) / patients) ** 2
    return Difference(delta, math.sqrt(variance), reach / inflation, patients)


def _disagreement(ours: Measured, theirs: Measured, folds: np.ndarray) -> float:
    """The share of a fold's samples that the arms call differently. Folds count as they add to Δ's variance."""
    differing = np.bincount(folds, ours.leverage * (ours.marks != theirs.marks))
    shares = differing / np.maximum(np.bincount(folds, ours.leverage), 1e-12)
    return float(np.average(shares, weights=differing)) if differing.any() else 0.0


def _pair_variance(ours: Measured, theirs: Measured, folds: np.ndarray) -> float:
    """The variance of a Δ in AUROC that comes from single pairs of samples. Placements give a low estimate of it."""
    return float(np.sum(ours.leverage**2 * np.abs(ours.marks - theirs.marks) / np.bincount(folds)[folds]))


def mean_difference(sites: Sequence[Difference], *, independent: bool = True) -> Difference:
    """The mean of the sites' Δs. Sites that share test samples are taken to err together, which is the worst case."""
    delta, count = fmean(site.delta for site in sites), len(sites)
    errors, reaches, patients = zip(*((s.standard_error, s.reach, s.patients) for s in sites), strict=True)
    if independent:
        return Difference(delta, math.hypot(*errors) / count, math.hypot(*reaches) / count, sum(patients))
    return Difference(delta, fmean(errors), fmean(reaches), max(patients))


def is_negligible(metric: Metric, interval: Interval | None, alone: float | None) -> bool:
    """Whether every Δ in the interval is too small to matter. For a loss that is relative to the score `alone`."""
    smallest = SMALLEST_THAT_MATTERS * ((alone or 0) if metric.sign < 0 else 1)
    return interval is not None and max(map(abs, interval)) <= smallest


def is_close(interval: Interval | None) -> bool:
    """Whether an end is so near zero that the verdict could as well have gone the other way."""
    return interval is not None and min(map(abs, interval)) < _CLOSE * (interval[1] - interval[0])


def verdict(metric: Metric, interval: Interval | None, alone: float | None = None) -> Verdict:
    """The one meaning of "helped" and "harmed": the whole interval lies on that side of zero, and is not negligible."""
    if interval is None or is_negligible(metric, interval, alone):
        return UNCLEAR
    gains = [metric.sign * end for end in interval]
    return HELPED if min(gains) > 0 else HARMED if max(gains) < 0 else UNCLEAR


class Judgement(TypedDict):
    verdict: Verdict
    negligible: bool


def judgement(metric: Metric, interval: Interval | None, alone: float | None) -> Judgement:
    """As it is stored."""
    return {"verdict": verdict(metric, interval, alone), "negligible": is_negligible(metric, interval, alone)}
