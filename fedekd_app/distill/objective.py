"""What a kind of task must define. Every loss is per sample, in float32."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

EPSILON = 1e-8


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q), summed over classes."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


class Objective(ABC):
    #: Its name as `task.kind`.
    kind: ClassVar[str]
    #: A bound on the loss's second derivative in the outputs.
    curvature: ClassVar[float]

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss against the labels."""

    @abstractmethod
    def slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss's derivative in outputs of shape … × outputs × samples, for many models at once."""

    @abstractmethod
    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """The distillation loss. No gradient reaches the teacher."""

    @abstractmethod
    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """How strongly the two models disagree."""

    @abstractmethod
    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """The output of a model that knows these labels and nothing of the inputs."""
