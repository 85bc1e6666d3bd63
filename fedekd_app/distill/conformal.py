"""FedType's prediction sets (RAPS) and the agreement between two of them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.tasks.task import EPSILON


def fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """The temperature with the least cross-entropy, on a grid from 0.1 to 10."""
    grid = torch.logspace(-1, 1, 41).tolist()
    return float(min(grid, key=lambda temperature: float(functional.cross_entropy(logits / temperature, targets))))


def raps_scores(probabilities: Tensor, u: Tensor, kappa: int, penalty: float) -> Tensor:
    """s(c) = mass ranked above c + u · π(c) + λ · max(rank(c) − κ, 0)."""
    ordered, order = probabilities.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(1, ordered.shape[-1] + 1, device=ordered.device)
    scores = ordered.cumsum(-1) - (1 - u[:, None]) * ordered + penalty * (ranks - kappa).clamp(min=0)
    return torch.empty_like(scores).scatter(-1, order, scores)


def conformal_quantile(scores: Tensor, epsilon: float) -> float | None:
    """The ⌈(m + 1)(1 − ε)⌉-th smallest of m scores, or None where there are too few."""
    rank = math.ceil((len(scores) + 1) * (1 - epsilon) - 1e-9)
    return float(scores.kthvalue(rank).values) if rank <= len(scores) else None


def prediction_sets(scores: Tensor, threshold: float) -> Tensor:
    """A mask of the classes within the threshold, always with the likeliest."""
    return (scores <= threshold).scatter(-1, scores.argmin(-1, keepdim=True), True)


def consensus(both: Tensor, proxy_size: Tensor, private_size: Tensor) -> Tensor:
    """η, from the sizes of S ∩ L, of the proxy's S and of the private model's L."""
    union = proxy_size + private_size - both
    return both / torch.where(proxy_size >= private_size, union, proxy_size).clamp(min=EPSILON)


def set_loss(logits: Tensor, proxy_set: Tensor, private_set: Tensor) -> Tensor:
    """η · Σ_{c∈S} −log p_c."""
    eta = consensus(*(members.sum(-1).float() for members in (proxy_set & private_set, proxy_set, private_set)))
    return -eta * (logits.log_softmax(-1) * proxy_set).sum(-1)


def interval_loss(private: Tensor, proxy: Tensor, private_radius: float, proxy_radius: float) -> Tensor:
    """Our adaptation to regression: η from two conformal intervals, times the squared difference."""
    f, g = private.detach(), proxy.detach()
    overlap = torch.minimum(f + private_radius, g + proxy_radius) - torch.maximum(f - private_radius, g - proxy_radius)
    eta = consensus(overlap.clamp(min=0), torch.full_like(g, 2 * proxy_radius), torch.full_like(f, 2 * private_radius))
    return (eta * (private - g).square()).mean(-1)
