"""Weighing a site's models against one another on its validation data."""

import itertools

import torch
from torch import Tensor

from fedekd_app.distill.tasks import EPSILON, Objective, Regression

_GRID = 10
_TEMPERATURES = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8)


def blend_weights(task: Objective, outputs: Tensor, targets: Tensor) -> list[float]:
    """Weights for samples × members × outputs, where the second member is the proxy.

    This is the posterior mean over a grid of blends, not the best one. A few validation samples then
    move the weights a little, and many move them a lot. The prior gives the proxy half.
    """
    members = outputs.shape[1]
    steps = [point for point in itertools.product(range(_GRID + 1), repeat=members) if sum(point) == _GRID]
    grid = torch.tensor(steps) / _GRID
    concentration = torch.tensor([2.0, 4.0, 2.0] if members == 3 else [4.0, 4.0])
    log_prior = ((concentration - 1) * (grid + 0.5 / _GRID).log()).sum(1)

    def log_likelihood(weights: Tensor) -> Tensor:
        blended = torch.einsum("smo,m->so", outputs, weights)
        if isinstance(task, Regression):
            return -0.5 * len(targets) * (task.loss(blended, targets).mean() + EPSILON).log()
        return torch.stack([-task.loss(blended / t, targets).sum() for t in _TEMPERATURES]).logsumexp(0)

    posterior = (log_prior + torch.stack([log_likelihood(weights) for weights in grid])).softmax(0)
    return (posterior @ grid).tolist()
