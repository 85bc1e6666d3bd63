"""FedProx (Li et al., 2020): FedAvg with the penalty (μ/2) ‖w − θ‖²."""

from functools import cached_property

import torch
from torch import Tensor, nn

from fedekd_app.methods.fedavg import FedAvg
from fedekd_app.tensorfile import Tensors


def squared_distance(model: nn.Module, anchor: Tensors) -> Tensor:
    parts = [nn.functional.mse_loss(w, anchor[name], reduction="sum") for name, w in model.named_parameters()]
    return torch.stack(parts).sum()


def laid_out_like(model: nn.Module, weights: Tensors) -> Tensors:
    """On the parameters' device and in their memory order, so that a step spends nothing on converting."""
    return {name: torch.empty_like(w).copy_(weights[name]) for name, w in model.named_parameters()}


class FedProx(FedAvg):
    @cached_property
    def anchor(self) -> Tensors:
        return laid_out_like(self.turn.private.model, self.turn.received)

    def penalty(self) -> Tensor:
        return self.plan.baseline.mu / 2 * squared_distance(self.turn.private.model, self.anchor)
