"""A random-effects summary of one figure over the sites."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from fedekd_app.methods.statistics.regressions.forest import Estimate

Function = Callable[[np.ndarray], np.ndarray]
#: To each scale, back from it, and its derivative.
_SCALES: dict[str, tuple[Function, Function, Function]] = {
    "linear": (np.positive, np.positive, np.ones_like),
    "log": (np.log, np.exp, np.reciprocal),
    "logit": (special.logit, special.expit, lambda x: 1 / (x * (1 - x))),
    "Fisher's z": (np.arctanh, np.tanh, lambda x: 1 / (1 - x**2)),
}
_ENDS = np.array([0, -1, 1])


class Pooled(NamedTuple):
    sites: int
    mean: Estimate
    #: Where 95% of other such sites are expected to lie. It needs three sites.
    prediction: Estimate
    #: The variance between sites, on the pooling scale, and the share of all variation that it stands for.
    tau_squared: float
    i_squared: float


def _on(scale: str, values: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A value at the end of its scale, or with no error, gets an error of NaN."""
    forward, _, derivative = _SCALES[scale]
    with np.errstate(all="ignore"):
        values, errors = forward(values), errors * derivative(values)
    return values, np.where(np.isfinite(values + errors) & (errors > 0), errors, np.nan)


def intervals(scale: str, values: np.ndarray, errors: np.ndarray) -> list[Estimate]:
    centres, errors = _on(scale, values, errors)
    ends = _SCALES[scale][1](centres + special.ndtri(0.975) * errors * _ENDS[1:, None])
    return [Estimate(*map(float, own)) for own in zip(values, *ends, strict=True)]


def pooled(scale: str, values: np.ndarray, errors: np.ndarray) -> Pooled:
    """Paule and Mandel's variance, Hartung and Knapp's interval, never narrowed, and Higgins's prediction interval."""
    values, errors = _on(scale, values, errors)
    values, variances = values[errors > 0], errors[errors > 0] ** 2
    if (sites := len(values)) < 2:
        unknown = Estimate(np.nan, np.nan, np.nan)
        return Pooled(sites, unknown, unknown, np.nan, np.nan)

    def cochran(between: float) -> float:
        weights = 1 / (variances + between)
        return float(weights @ (values - np.average(values, weights=weights)) ** 2)

    between, most = 0.0, 2 * values.var(ddof=1)
    if excess := max(cochran(0) - (sites - 1), 0):
        between = optimize.brentq(lambda tried: cochran(tried) - (sites - 1), 0, most, xtol=1e-12 * most)
    weights = 1 / (variances + between)
    mean, variance = np.average(values, weights=weights), 1 / weights.sum()

    def around(variance: float, freedom: int) -> Estimate:
        reach = special.stdtrit(freedom, 0.975) * variance**0.5
        return Estimate(*map(float, _SCALES[scale][1](mean + reach * _ENDS)))

    share = excess / (excess + sites - 1)
    return Pooled(sites, around(variance, sites - 1), around(variance + between, sites - 2), between, share)
