"""The energy gate and the backward loss (Nguyen, Wang and Ku, 2026)."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.task import EPSILON, Task

CLASSIFICATION = Classification()


def gate_weights(energy: Tensor, beta: float = 1.0) -> Tensor:
    """w = sigmoid(−β · (E − mean E) / (std E + ε)) over the batch, detached from the graph."""
    energy = energy.detach().float()
    # Equal energies must centre to exactly zero, which subtracting their rounded mean does not promise.
    energy = energy - energy.min()
    return torch.sigmoid(-beta * (energy - energy.mean()) / (energy.std(correction=0) + EPSILON))


def gated_loss(
    private: Tensor,
    proxy: Tensor,
    targets: Tensor,
    *,
    task: Task = CLASSIFICATION,
    beta: float = 1.0,
    lambda_kd: float = 1.0,
    temperature: float = 1.0,
    weights: Tensor | None = None,
    label_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """mean ℓ(private, targets) + λ_kd · mean w · d(proxy, private), from the two models' outputs.

    `weights` takes the place of the gate on the task's energy, and `label_loss` that of the task's ℓ.
    """
    if weights is None:
        weights = gate_weights(task.energy(private.detach(), proxy.detach()), beta)
    supervised = (label_loss or task.loss)(private, targets).mean()
    return supervised + lambda_kd * gated_distance(private, proxy, weights, task, temperature)


def gated_distance(private: Tensor, proxy: Tensor, weights: Tensor, task: Task, temperature: float) -> Tensor:
    """mean w · d(proxy, private)."""
    return (weights * task.distance(proxy, private, temperature)).mean()
