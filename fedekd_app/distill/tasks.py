"""What differs between classification and regression. Every loss is per sample, in float32."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

EPSILON = 1e-8


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q), summed over classes."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


class Objective(ABC):
    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss against the labels."""

    @abstractmethod
    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """The distillation loss. No gradient reaches the teacher."""

    @abstractmethod
    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """How strongly the two models disagree."""

    @abstractmethod
    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """The output of a model that knows these labels and nothing of the inputs."""


class Classification(Objective):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), targets.flatten().long(), reduction="none")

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


class Regression(Objective):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Flat targets against a column of outputs would otherwise broadcast to a square.
        rows = len(outputs)
        outputs = outputs.float().reshape(rows, -1)
        return (outputs - targets.float().reshape(outputs.shape)).square().mean(-1)

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        return self.loss(student, teacher.detach())

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        return self.loss(private, proxy)

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        return targets.float().reshape(-1, outputs).mean(0)


CLASSIFICATION = Classification()
REGRESSION = Regression()
OBJECTIVES: dict[str, Objective] = {"classification": CLASSIFICATION, "regression": REGRESSION}
