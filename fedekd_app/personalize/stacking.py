"""A blend's weights and its calibration.

Each is a posterior mean over a grid, not the best point. A few validation samples then move it a little,
and many move it a lot.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fedekd_app.personalize.evidence import TEMPERATURES, Scorer

_GRID = 10
_LONG_ODDS = 9
_TILTS = torch.arange(6) / 4


def blend_weights(scorer: Scorer, roles: Sequence[str], outputs: Tensor, targets: Tensor) -> list[float]:
    """Weights for samples × members × outputs."""
    steps = [point for point in itertools.product(range(_GRID + 1), repeat=len(roles)) if sum(point) == _GRID]
    grid = torch.tensor(steps) / _GRID
    evidence = torch.stack([scorer.marginal(torch.einsum("smo,m->so", outputs, weights), targets) for weights in grid])
    return ((_prior(roles, grid).log() + evidence).softmax(0) @ grid).tolist()


def _prior(roles: Sequence[str], grid: Tensor) -> Tensor:
    """A few dozen samples could never rid a blend of a harmful member, were it not given odds of being of no use."""
    teams = {tuple(role in team for role in roles): odds for team, odds in _teams(roles)}
    # Within a team, a Dirichlet density that gives the proxy twice the weight of another member.
    densities = (grid + 0.5 / _GRID) ** torch.tensor([3 if role == "proxy" else 1 for role in roles])
    prior = torch.zeros(len(grid))
    for members, odds in teams.items():
        if (team := torch.tensor(members)).any():
            density = densities[:, team].prod(1) * (grid[:, ~team].sum(1) == 0)
            prior += odds * density / density.sum()
    return prior


def _teams(roles: Sequence[str]) -> list[tuple[Sequence[str], float]]:
    """Which members may turn out to be the ones of use, and the odds."""
    if "linear" not in roles:
        return [(roles, 1), (["private", "twin"], 1), (["twin"], 1)]
    if set(roles) == {"proxy", "linear"}:  # a consensus proxy has seen this site's rows, and all the others
        return [(roles, 1), (["proxy"], _LONG_ODDS), (["linear"], 1)]
    # Only the linear model is then fitted again on all rows, so the networks must earn their place.
    return [(roles, 1), (["linear"], _LONG_ODDS)]


def fit_temperature(scorer: Scorer, outputs: Tensor, targets: Tensor) -> float:
    posterior = torch.stack([scorer.evidence(outputs / one, targets) for one in TEMPERATURES]).softmax(0)
    return float((posterior @ torch.tensor(TEMPERATURES).log()).exp())


def fit_tilt(scorer: Scorer, outputs: Tensor, targets: Tensor) -> float:
    """With no rare sample to judge by, the whole adjustment is right for calibrated probabilities."""
    if len(targets.nan_to_num().unique()) < 2:
        return 1.0
    adjustment = scorer.adjustment(outputs.shape[1])
    evidence = torch.stack([scorer.by_metric(outputs + tilt * adjustment, targets) for tilt in _TILTS])
    return float(evidence.softmax(0).float() @ _TILTS)
