"""The server's arithmetic on floating-point weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedekd_app.tensorfile import Tensors


@dataclass(frozen=True)
class Round:
    """What the server has at the end of a round."""

    sent: Tensors
    #: The accepted replies, in the order of the sites' names, and their training-sample counts.
    updates: list[Tensors]
    sizes: list[int]
    #: All the sites there are, whether or not they replied.
    sites: int
    last: bool
    #: Whatever the method puts here is stored in the server's checkpoint.
    memory: Tensors

    @property
    def parameters(self) -> list[str]:
        """BatchNorm's statistics are averaged and no more: extrapolating a variance can make it negative."""
        return [key for key in self.sent if not key.endswith(("running_mean", "running_var"))]


def average(round: Round, rule: str = "mean", trim: float = 0.2) -> Tensors:
    """By "mean" weighted by samples, "uniform" mean, "median", or "trimmed-mean", which drops `trim` at each end."""
    count = len(round.updates)

    def combined(values: list[Tensor]) -> Tensor:
        if rule in ("mean", "uniform"):
            weights = round.sizes if rule == "mean" else [1] * count
            total = torch.zeros_like(values[0], dtype=torch.float64)
            for value, weight in zip(values, weights, strict=True):
                total.add_(value, alpha=weight)
            return total / sum(weights)
        dropped = (count - 1) // 2 if rule == "median" else int(trim * count)
        return torch.stack(values).sort(0).values[dropped : count - dropped].mean(0)

    return {key: combined([update[key] for update in round.updates]).to(sent.dtype) for key, sent in round.sent.items()}


def limit_updates(round: Round, multiple: float) -> Round:
    """Shrink any update that is longer than `multiple` times the median length."""
    lengths = [
        torch.stack([(update[key] - round.sent[key]).double().norm() for key in round.parameters]).norm()
        for update in round.updates
    ]
    limit = multiple * torch.stack(lengths).median()

    def limited(update: Tensors, length: Tensor) -> Tensors:
        return (
            update
            if length <= limit
            else {key: sent.lerp(update[key], float(limit / length)) for key, sent in round.sent.items()}
        )

    return replace(round, updates=list(map(limited, round.updates, lengths)))


def with_momentum(round: Round, mean: Tensors, momentum: float) -> Tensors:
    """v ← momentum · v + (mean − θ), and θ ← θ + v."""
    for key in round.parameters:
        round.memory[key] = momentum * round.memory.get(key, 0) + (mean[key] - round.sent[key])
    return mean | {key: round.sent[key] + round.memory[key] for key in round.parameters}
