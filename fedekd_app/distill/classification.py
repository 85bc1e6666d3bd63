"""One class for each sample. Outputs are a softmax's logits."""

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.distill.objective import EPSILON, Objective, entropy, kl


class Classification(Objective):
    kind = "classification"
    curvature = 0.5

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), targets.flatten().long(), reduction="none")

    def slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(-2) - functional.one_hot(targets, outputs.shape[-2]).T.float()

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
        counts = torch.bincount(targets.flatten().long(), minlength=outputs) + 1.0
        return (counts / counts.sum()).log()
