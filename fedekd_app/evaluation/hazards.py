"""The estimators of survival analysis. Targets are rows of a time and an event: 1, or 0 where the row is censored.

An event at the same time as a censoring comes first, and so a row that is censored at a horizon has survived it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Likelihood(NamedTuple):
    value: float
    gradient: np.ndarray
    hessian: np.ndarray


def _from_here_on(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum(0)[::-1]


def _step(times: np.ndarray, values: np.ndarray, first: float, at: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.append(first, values)[np.searchsorted(times, at, "right")]


class _RiskSets:
    """One stratum's rows in the order of time, and one term for each event, by Efron's rule for ties."""

    def __init__(self, design: np.ndarray, targets: np.ndarray, coefficients: np.ndarray) -> None:
        self.order = order = np.argsort(targets[:, 0], kind="stable")
        # Neither shift changes the result, and both keep its digits.
        self.design, self.happened = (design - design.mean(0, np.float64))[order], targets[order, 1] > 0
        self.risk = (risk := self.design @ coefficients) - risk.max()
        _, starts, self._level = np.unique(targets[order, 0], return_index=True, return_inverse=True)
        hazards = np.exp(self.risk)[:, None] * np.column_stack([np.ones(len(design)), self.design])

        # The k-th of d tied events finds k/d of them already gone.
        self.when = when = self._level[self.happened]
        self._gone = (np.arange(len(when)) - np.searchsorted(when, when)) / np.bincount(when)[when]
        sums, shared = _from_here_on(hazards)[starts[when]], np.bincount(when)[when] > 1
        _, firsts, tie = np.unique(when[shared], return_index=True, return_inverse=True)
        sums[shared] -= (
            self._gone[shared, None] * np.add.reduceat(hazards[self.happened.nonzero()[0][shared]], firsts)[tie]
        )
        self.totals = np.maximum(sums[:, 0], np.finfo(float).tiny * len(design))
        self.means = sums[:, 1:] / self.totals[:, None]

    def by_time(self, terms: np.ndarray) -> np.ndarray:
        sums = np.zeros((self._level[-1] + 1, terms.shape[1]))
        np.add.at(sums, self.when, terms)
        return sums

    def exposure(self, terms: np.ndarray) -> np.ndarray:
        """For each row, the sum of the events' terms, each times the row's share of that event's risk set."""
        passed, spared = (self.by_time(terms * (part / self.totals)[:, None]) for part in (1, self._gone))
        shares = passed.cumsum(0)[self._level] - self.happened[:, None] * spared[self._level]
        return np.asarray(np.exp(self.risk)[:, None] * shares)


def partial_likelihood(design: np.ndarray, targets: np.ndarray, coefficients: np.ndarray) -> Likelihood:
    """Cox's log partial likelihood of one stratum, with Efron's rule for ties."""
    if not targets[:, 1].any():
        return Likelihood(0.0, np.zeros(len(coefficients)), np.zeros((len(coefficients),) * 2))
    sets = _RiskSets(design, targets, coefficients)
    design, means, expected = sets.design, sets.means, sets.exposure(np.ones((len(sets.when), 1)))[:, 0]
    value = float(sets.risk[sets.happened].sum() - np.log(sets.totals).sum())
    return Likelihood(value, (sets.happened - expected) @ design, means.T @ means - design.T * expected @ design)


def score_residuals(design: np.ndarray, targets: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Each row's part of that likelihood's gradient, in a stratum that has an event."""
    sets = _RiskSets(design, targets, coefficients)
    exposure = sets.exposure(np.column_stack([np.ones(len(sets.when)), sets.means]))
    scores = (sets.happened[:, None] - exposure[:, :1]) * sets.design + exposure[:, 1:]
    scores[sets.happened] -= sets.by_time(sets.means)[sets.when] / np.bincount(sets.when)[sets.when, None]
    return np.asarray(scores[sets.order.argsort()])


def log_baseline(targets: np.ndarray, risk: np.ndarray, horizons: Sequence[float]) -> np.ndarray:
    """Breslow's log cumulative hazard at a risk of 0. It is NaN at a horizon that no row was followed to.

    Where no event has come yet it counts half of one, since no number of patients shows that a risk is nil.
    """
    (times, level), top = np.unique(targets[:, 0], return_inverse=True), risk.max()
    at_risk = _from_here_on(np.bincount(level, np.exp(risk - top, dtype=np.float64)))
    cumulative = _step(times, (np.bincount(level, targets[:, 1]) / at_risk).cumsum(), 0, horizons)
    return np.where(np.less_equal(horizons, times[-1]), np.log(np.maximum(cumulative, 0.5 / at_risk[0])) - top, np.nan)


def kaplan_meier(targets: np.ndarray, at: Sequence[float] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share that is free of the event at each time, and Greenwood's variance of it."""
    times, level = np.unique(targets[:, 0], return_inverse=True)
    events, at_risk = np.bincount(level, targets[:, 1]), _from_here_on(np.bincount(level))
    free = _step(times, (1 - events / at_risk).cumprod(), 1, at)
    return free, free**2 * _step(times, (events / at_risk / np.maximum(at_risk - events, 1)).cumsum(), 0, at)


def followed_until(targets: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The chance of not being censored before each time, by the reverse Kaplan–Meier estimate."""
    times, level = np.unique(targets[:, 0], return_inverse=True)
    events, leaving = np.bincount(level, targets[:, 1]), np.bincount(level)
    staying = 1 - (leaving - events) / np.maximum(_from_here_on(leaving) - events, 1)
    return np.append(1, staying.cumprod())[np.searchsorted(times, at)]


def known_by(targets: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Whether the event came by then, and weights by which the rows where that is known stand in for the others."""
    times, happened = targets[:, 0], (targets[:, 1] > 0) & (targets[:, 0] <= horizon)
    return happened, (happened | (times >= horizon)) / followed_until(targets, np.minimum(times, horizon))


def chances(log_hazards: np.ndarray) -> np.ndarray:
    """Of the event, from log cumulative hazards."""
    return np.asarray(-np.expm1(-np.exp(log_hazards.astype(np.float64).clip(max=10))))


def squared_errors(targets: np.ndarray, log_hazards: np.ndarray, horizon: float) -> np.ndarray:
    """Their mean is the Brier score at that horizon (Graf et al., 1999)."""
    happened, weights = known_by(targets, horizon)
    return np.asarray(weights * (happened - chances(log_hazards)) ** 2)


def unknown(targets: np.ndarray, log_hazards: np.ndarray, horizon: float) -> str:
    """Why these forecasts for this horizon cannot be judged, if that is so."""
    if np.isnan(log_hazards).any():
        return (
            f"the horizon {horizon:g} is past all follow-up, or nearly all, of the patients that the model learned from"
        )
    return f"the horizon {horizon:g} is past all follow-up of the test patients" * bool(targets[:, 0].max() < horizon)
