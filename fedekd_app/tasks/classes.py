"""What the kinds share whose outputs are classes' logits: distillation, thresholds and a diagnostic test's report."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fedekd_app.config.sections import suggest
from fedekd_app.evaluation.clinical import class_findings, diagnostics
from fedekd_app.storage.records import Findings, Scores
from fedekd_app.tasks.task import EPSILON, Task

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.config.goal import Goal
    from fedekd_app.evaluation.metrics import Labels
    from fedekd_app.evaluation.operating_point import OperatingPoint
    from fedekd_app.evaluation.scored import Scored


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q), summed over classes."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


class ClassTask(Task):
    """A sample answers one question or several, each with one of its classes."""

    has_classes = True

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def measures(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def log_chances(self, outputs: Tensor) -> Tensor:
        """Samples × questions × classes."""

    @abstractmethod
    def balanced_loss(self, prior: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """A batch's mean loss, in which rare classes count as much as common ones.

        Weights alone would teach the odds of a balanced world, so the loss sees the outputs less the `prior`.
        """

    @abstractmethod
    def adjustment(self, targets: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """What takes this mix of classes out of the logits, 0 for a class never seen; and each one's size ÷ even."""

    @abstractmethod
    def log_odds(self, outputs: np.ndarray) -> np.ndarray:
        """Of each class against the rest. Unlike chances, they stay apart where a model is very sure."""

    @abstractmethod
    def chances(self, outputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def presence(self, targets: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The samples where it is known whether this class is present, and among those whether it is."""

    @abstractmethod
    def questions(self, labels: Labels, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, Labels, np.ndarray]]:
        """Each as a task of its own: the samples where its answer is known, their labels and their logits."""

    @abstractmethod
    def forecasts(self, labels: Labels, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For calibration: what happened, the log odds that it was given, and its weight."""

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """T² · KL(teacher ‖ student) at temperature T."""
        log_teacher, log_student = (self.log_chances(x.float() / temperature) for x in (teacher.detach(), student))
        return temperature**2 * kl(log_teacher, log_student).sum(-1)

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """½ [KL(p‖q) + KL(q‖p)] / (H(p) + H(q) + ε), for the joint distribution of independent questions."""
        log_p, log_q = self.log_chances(private), self.log_chances(proxy)
        divergence, spread = kl(log_p, log_q) + kl(log_q, log_p), entropy(log_p) + entropy(log_q)
        return 0.5 * divergence.sum(-1) / (spread.sum(-1) + EPSILON)

    @property
    def in_words(self) -> str:
        return f"{'one' if self.exclusive else 'any'} of {', '.join(map(repr, self.classes))}"

    def counts(self, targets: np.ndarray) -> list[int]:
        return [int(self.presence(targets, index)[1].sum()) for index in range(self.outputs)]

    def sought(self, goal: Goal | None) -> list[int]:
        if not goal or goal.positive is None:
            return []
        names = [name.strip().casefold() for name in self.classes]
        if goal.positive.strip().casefold() not in names:
            raise ValueError(f"goal.positive: {goal.positive!r} is not a class; {suggest(goal.positive, self.classes)}")
        return [names.index(goal.positive.strip().casefold())]

    def output_columns(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> dict[str, list[Any]]:
        chances = zip(self.classes, self.chances(outputs).T.tolist(), strict=True)
        return super().output_columns(outputs, point) | {f"p_{name}": own for name, own in chances}

    def scores(self, labels: Labels, outputs: np.ndarray, calls: np.ndarray) -> Scores:
        classes = {name: diagnostics(labels, outputs, calls, index) for index, name in enumerate(self.classes)}
        averaged = [
            name for name, own in classes.items() if own["support"] and (self.exclusive or own["auroc"] is not None)
        ]
        return {"classes_averaged": averaged, "per_class": classes}

    def findings(self, test: Scored, calls: dict[str, np.ndarray], sought: list[int]) -> Findings:
        return class_findings(self.classes, test, list(calls), sought)
