"""A loss in which rare classes count as much as common ones, and probabilities still mean what they say."""

import torch
from torch import Tensor
from torch.nn import functional


def balanced_loss(multi_label: bool, prior: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    """Weights alone would teach the odds of a balanced world, so the loss sees the outputs less the `prior`."""
    shifted = outputs.float() - prior
    if not multi_label:
        weights = 1 / (len(prior) * prior.exp())
        targets = targets.float() if targets.shape == outputs.shape else targets.flatten().long()
        return functional.cross_entropy(shifted, targets, weights, reduction="none").mean()
    targets = targets.reshape(outputs.shape)
    known = targets >= 0
    targets = targets.float().where(known, 0)
    weights = known * 0.5 / torch.where(targets > 0, prior, -prior).sigmoid()
    return functional.binary_cross_entropy_with_logits(shifted, targets, weights, reduction="sum") / len(targets)
