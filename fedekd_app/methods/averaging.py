"""The server's arithmetic on floating-point weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedekd_app.storage.tensorfile import Tensors


@dataclass(frozen=True)
class Payloads:
    """What the server has at the end of a round."""

    #: The weights that it broadcast.
    sent: Tensors
    #: The accepted replies, in the order of the sites' names, and their training-sample counts.
    updates: list[Tensors]
    sizes: list[int]
    #: All the sites there are, whether or not they replied.
    sites: int
    last: bool

    @property
    def parameters(self) -> list[str]:
        return _parameters(self.sent)


def _parameters(weights: Tensors) -> list[str]:
    """BatchNorm's statistics are averaged and no more: extrapolating a variance can make it negative."""
    return [key for key in weights if not key.endswith(("running_mean", "running_var"))]


def average(payloads: Payloads, rule: str = "mean", trim: float = 0.2) -> Tensors:
    """By "mean" weighted by samples, "uniform" mean, "median", or "trimmed-mean", which drops `trim` at each end."""
    count = len(payloads.updates)

    def combined(values: list[Tensor]) -> Tensor:
        if rule in ("mean", "uniform"):
            weights = payloads.sizes if rule == "mean" else [1] * count
            total = torch.zeros_like(values[0], dtype=torch.float64)
            for value, weight in zip(values, weights, strict=True):
                total.add_(value, alpha=weight)
            return total / sum(weights)
        dropped = (count - 1) // 2 if rule == "median" else int(trim * count)
        return torch.stack(values).sort(0).values[dropped : count - dropped].mean(0)

    return {
        key: combined([update[key] for update in payloads.updates]).to(first.dtype)
        for key, first in payloads.updates[0].items()
    }


def limit_updates(payloads: Payloads, multiple: float) -> Payloads:
    """Shrink any update that is longer than `multiple` times the median length."""
    limit = multiple * torch.stack([_length(payloads.sent, update) for update in payloads.updates]).median()
    return replace(payloads, updates=[_limited(payloads.sent, update, limit) for update in payloads.updates])


def limit_own_update(sent: Tensors, update: Tensors, earlier: Tensor | None, multiple: float) -> tuple[Tensors, Tensor]:
    """At a site, where the server sees only a sum: to `multiple` times its longest so far. Returns the lengths too."""
    floats = {key: value for key, value in sent.items() if value.is_floating_point()}
    update = {key: value.cpu() for key, value in update.items()}
    if earlier is not None:
        update |= _limited(floats, update, multiple * earlier.max())
    return update, torch.cat([*([] if earlier is None else [earlier]), _length(floats, update)[None]])


def _length(sent: Tensors, update: Tensors) -> Tensor:
    length: Tensor = torch.stack([(update[key] - sent[key]).double().norm() for key in _parameters(sent)]).norm()
    return length


def _limited(sent: Tensors, update: Tensors, limit: Tensor) -> Tensors:
    length = _length(sent, update)
    return update if length <= limit else {key: sent[key].lerp(update[key], float(limit / length)) for key in sent}


def momentum_step(velocity: Tensors, payloads: Payloads, mean: Tensors, momentum: float) -> tuple[Tensors, Tensors]:
    """v ← momentum · v + (mean − θ), and θ ← θ + v. Returns both."""
    sent = payloads.sent
    velocity = {key: momentum * velocity.get(key, 0) + (mean[key] - sent[key]) for key in payloads.parameters}
    return velocity, mean | {key: sent[key] + step for key, step in velocity.items()}
