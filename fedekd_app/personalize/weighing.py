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
_HALF_THE_PRIOR = 4.0


def blend_weights(judge: Judge, roles: Sequence[str], outputs: Tensor, targets: Tensor) -> list[float]:
    """Weights for samples × members × outputs. The prior gives half to the proxy, or else to the first member."""
    steps = [point for point in itertools.product(range(_GRID + 1), repeat=len(roles)) if sum(point) == _GRID]
    grid = torch.tensor(steps) / _GRID
    concentration = torch.full([len(roles)], _HALF_THE_PRIOR / (len(roles) - 1))
    concentration[roles.index("proxy") if "proxy" in roles else 0] = _HALF_THE_PRIOR
    log_prior = ((concentration - 1) * (grid + 0.5 / _GRID).log()).sum(1)
    evidence = torch.stack([judge.marginal(torch.einsum("smo,m->so", outputs, weights), targets) for weights in grid])
    return ((log_prior + evidence).softmax(0) @ grid).tolist()


def calibrate(judge: Judge, outputs: Tensor, targets: Tensor) -> Calibration:
    options = calibrations(judge.task, judge.metric)
    posterior = judge.by_calibration(options, outputs, targets).softmax(0)
    temperatures, tilts = torch.tensor(options).T
    return Calibration(float((posterior @ temperatures.log()).exp()), float(posterior @ tilts))
