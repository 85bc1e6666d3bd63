"""The budget, kept as μ² of Gaussian differential privacy (Dong, Roth and Su, 2022).

Gaussian noise of deviation σ, on a sum that one patient moves by at most 1, costs μ² = 1/σ². Such costs add exactly.
"""

import math
from collections.abc import Callable
from functools import cache

_LARGEST_MU, _LARGEST_EPSILON = 25.0, 500.0  # that μ is an ε of over 400


def delta_of(epsilon: float, mu: float) -> float:
    """Their Corollary 2.13: δ = Φ(μ/2 − ε/μ) − e^ε · Φ(−μ/2 − ε/μ)."""
    return _phi(mu / 2 - epsilon / mu) - math.exp(epsilon) * _phi(-mu / 2 - epsilon / mu)


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The μ² that comes to this ε at this δ."""
    return _boundary(lambda mu: delta_of(epsilon, mu) > delta, _LARGEST_MU) ** 2


def epsilon_of(cost: float, delta: float) -> float:
    mu = math.sqrt(cost)
    if mu >= _LARGEST_MU:
        return math.inf
    return round(_boundary(lambda epsilon: delta_of(epsilon, mu) < delta, _LARGEST_EPSILON), 9) if mu else 0.0


def _phi(x: float) -> float:
    """By erfc, which keeps its digits far into the tail."""
    return math.erfc(-x / math.sqrt(2)) / 2


def _boundary(beyond: Callable[[float], bool], high: float) -> float:
    """By bisection, the last number from 0 to `high` that is not beyond."""
    low = 0.0
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (low, middle) if beyond(middle) else (middle, high)
    return low
