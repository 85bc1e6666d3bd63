"""Any number of labels for each sample. Each output is one label's log odds, and each label a two-class task.

Targets are 1 or 0. NaN or a negative target is masked: it teaches nothing, though the proxy still does.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.distill.objective import EPSILON, Objective, entropy, kl


def two_classes(log_odds: Tensor) -> Tensor:
    """Samples × labels × 2: the log chances of absent and of present."""
    return functional.logsigmoid(torch.stack([-log_odds, log_odds], -1).float())


class MultiLabel(Objective):
    kind = "multi-label"
    curvature = 0.25

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Binary cross-entropy, summed over the known labels."""
        targets = targets.float().reshape(outputs.shape)
        known = targets >= 0
        losses = functional.binary_cross_entropy_with_logits(outputs.float(), targets.where(known, 0), reduction="none")
        return (losses * known).sum(-1)

    def slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.reshape(len(targets), -1).T
        return (outputs.sigmoid() - targets.float()).where(targets >= 0, 0)

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """T² · Σ KL(teacher ‖ student) over the labels, at temperature T."""
        log_teacher, log_student = (two_classes(x.float() / temperature) for x in (teacher.detach(), student))
        return temperature**2 * kl(log_teacher, log_student).sum(-1)

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """Classification's, for the joint distribution of independent labels."""
        log_p, log_q = two_classes(private), two_classes(proxy)
        divergence, spread = kl(log_p, log_q) + kl(log_q, log_p), entropy(log_p) + entropy(log_q)
        return 0.5 * divergence.sum(-1) / (spread.sum(-1) + EPSILON)

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """Each label's log odds, with one sample added to each side."""
        targets = targets.float().reshape(-1, outputs)
        known = targets >= 0
        return ((targets.where(known, 0).sum(0) + 1) / ((1 - targets).where(known, 0).sum(0) + 1)).log()
