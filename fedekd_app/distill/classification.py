"""One class for each sample. Outputs are a softmax's logits.

A target is a class's number, or a soft label: a row of the classes' shares.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.distill.objective import EPSILON, Objective, entropy, kl


def _soft(targets: Tensor, classes: int) -> bool:
    return targets.shape[1:] == (classes,) != (1,)


def _shares(targets: Tensor, classes: int) -> Tensor:
    return (targets if _soft(targets, classes) else functional.one_hot(targets.flatten().long(), classes)).float()


class Classification(Objective):
    kind = "classification"
    curvature = 0.5

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.float() if _soft(targets, outputs.shape[-1]) else targets.flatten().long()
        return functional.cross_entropy(outputs.float(), targets, reduction="none")

    def slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(-2) - _shares(targets, outputs.shape[-2]).T

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """T² · KL(teacher ‖ student) at temperature T."""
        log_teacher, log_student = ((x.float() / temperature).log_softmax(-1) for x in (teacher.detach(), student))
        return temperature**2 * kl(log_teacher, log_student)

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """½ [KL(p‖q) + KL(q‖p)] / (H(p) + H(q) + ε)."""
        log_p, log_q = private.float().log_softmax(-1), proxy.float().log_softmax(-1)
        return 0.5 * (kl(log_p, log_q) + kl(log_q, log_p)) / (entropy(log_p) + entropy(log_q) + EPSILON)

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """Log class shares, with one sample added to each class."""
        soft = _soft(targets, outputs)
        counts = (targets.float().sum(0) if soft else torch.bincount(targets.flatten().long(), minlength=outputs)) + 1.0
        return (counts / counts.sum()).log()
