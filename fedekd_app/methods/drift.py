"""FedDyn's correction (Acar et al., 2021), which is ADMM for networks.

A site's drift d adds up how far its training has led from each broadcast θ. Pulled towards θ − d, it comes to rest at
the least of all the sites' losses, and not of its own.
"""

import torch
from torch import Tensor, nn

from fedekd_app.storage.tensorfile import Tensors


def laid_out_like(model: nn.Module, weights: Tensors) -> Tensors:
    """On the parameters' device and in their memory order, so that a step spends nothing on converting."""
    return {name: torch.empty_like(w).copy_(weights[name]) for name, w in model.named_parameters()}


def anchor(model: nn.Module, broadcast: Tensors, drift: Tensors) -> Tensors:
    """α⟨d, w⟩ + (α/2) ‖w − θ‖² has the gradient of (α/2) ‖w − (θ − d)‖²."""
    return laid_out_like(model, {key: broadcast[key] - drift.get(key, 0) for key, _ in model.named_parameters()})


def drifted(model: nn.Module, broadcast: Tensors, drift: Tensors) -> Tensors:
    """d + (θ_k − θ), once the model is trained."""
    return {key: drift.get(key, 0) + (value.detach().cpu() - broadcast[key]) for key, value in model.named_parameters()}


class Correction:
    """One round of it, in a form that needs no α, and no more of the server than a mean."""

    def __init__(self, model: nn.Module, broadcast: Tensors, drift: Tensors, steps: int) -> None:
        self.model, self.broadcast, self.drift, self.steps = model, broadcast, drift, steps
        self.weights: list[Tensor] = [weight.detach() for weight in model.parameters()]
        self.anchor = list(anchor(model, broadcast, drift).values())

    def pull(self, rate: float) -> None:
        """Beside the optimiser and not through the loss, so that it is as strong at any learning rate or site size."""
        torch._foreach_lerp_(self.weights, self.anchor, rate / self.steps)

    def finish(self, memory: float, *, last: bool) -> Tensors:
        """Returns the new drift, and adds it to the weights, as FedDyn's server adds the mean drift to their mean.

        So there is no total to keep in step when a site misses a round. A `memory` under 1 lets the rounds settle.
        """
        drift = {key: memory * value for key, value in drifted(self.model, self.broadcast, self.drift).items()}
        if not last:
            torch._foreach_add_(self.weights, list(laid_out_like(self.model, drift).values()))
        return drift
