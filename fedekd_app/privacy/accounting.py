"""The budget, kept as μ² of Gaussian differential privacy (Dong, Roth and Su, 2022).

Gaussian noise of deviation σ, on a sum that one patient moves by at most 1, costs μ² = 1/σ². Such costs add exactly.
"""

from functools import cache

_LARGEST_MU = 25.0  # an ε of over 400


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """The μ² that comes to this ε at this δ."""
    from opacus.accountants.analysis.gdp import delta_eps_mu
    from scipy.optimize import brentq

    return float(brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-9, _LARGEST_MU, xtol=1e-15)) ** 2


def epsilon_of(cost: float, delta: float) -> float:
    from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu

    if not cost or delta_eps_mu(eps=0, mu=cost**0.5) <= delta:
        return 0.0
    return round(eps_from_mu(mu=cost**0.5, delta=delta), 9) if cost < _LARGEST_MU**2 else float("inf")
