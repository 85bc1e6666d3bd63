"""A blend's weights and its calibration.

Each is a posterior mean over a grid, not the best point. A few validation samples then move it a little,
and many move it a lot.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fedekd_app.personalize.evidence import Calibration, Judge, calibrations

_GRID = 10


def blend_weights(judge: Judge, roles: Sequence[str], outputs: Tensor, targets: Tensor) -> list[float]:
    """Weights for samples × members × outputs."""
    steps = [point for point in itertools.product(range(_GRID + 1), repeat=len(roles)) if sum(point) == _GRID]
    grid = torch.tensor(steps) / _GRID
    evidence = torch.stack([judge.marginal(torch.einsum("smo,m->so", outputs, weights), targets) for weights in grid])
    return ((_prior(roles, grid).log() + evidence).softmax(0) @ grid).tolist()


def _prior(roles: Sequence[str], grid: Tensor) -> Tensor:
    """Equal odds that every member is of use, that the proxy is of none, and that only the twin is.

    Without the last two, a few dozen samples could not rid a blend of a proxy that only does harm.
    """
    teams = dict.fromkeys(tuple(role not in idle for role in roles) for idle in ((), ("proxy",), ("proxy", "private")))
    # Among the members of use, a Dirichlet density that gives the proxy twice the weight of another.
    densities = (grid + 0.5 / _GRID) ** torch.tensor([3 if role == "proxy" else 1 for role in roles])
    priors = [
        densities[:, team].prod(1) * (grid[:, ~team].sum(1) == 0) for team in map(torch.tensor, teams) if team.any()
    ]
    return torch.stack([prior / prior.sum() for prior in priors]).mean(0)


def calibrate(judge: Judge, outputs: Tensor, targets: Tensor) -> Calibration:
    options = calibrations(judge.task, judge.metric)
    posterior = judge.by_calibration(options, outputs, targets).softmax(0)
    temperatures, tilts = torch.tensor(options).T
    return Calibration(float((posterior @ temperatures.log()).exp()), float(posterior @ tilts))
