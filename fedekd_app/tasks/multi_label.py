"""Any number of labels for each sample. Each output is one label's log odds, and each label a two-class task.

Targets are 1 or 0. NaN or a negative target is masked: it teaches nothing, though the proxy still does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedekd_app.evaluation.metrics import Labels, label_probabilities
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.outcome_models import Logistic, OutcomeModel

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.config.goal import Goal
    from fedekd_app.evaluation.operating_point import OperatingPoint
    from fedekd_app.tasks.task import OutcomeCells


def _cross_entropies(outputs: Tensor, targets: Tensor) -> Tensor:
    from torch.nn import functional

    targets = targets.float().reshape(outputs.shape)
    known = targets >= 0
    losses = functional.binary_cross_entropy_with_logits(outputs.float(), targets.where(known, 0), reduction="none")
    return losses * known


class MultiLabel(ClassTask):
    kind: str = "multi-label"

    metrics = ("auroc", "log-loss", "balanced-accuracy", "accuracy")
    curvature = 0.25

    def check_complete(self) -> None:
        if not self.classes:
            raise ValueError("task.classes: list the labels")

    @property
    def target_shape(self) -> tuple[int, ...]:
        return (self.outputs,)

    @property
    def outcomes(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(self.classes, ("no", "yes"))

    def targets(self, cells: OutcomeCells) -> np.ndarray:
        return cells.any_classes()

    def target_fault(self, targets: Tensor, outputs: int) -> str | None:
        return "multi-label targets are 1 or 0, or NaN or -1 to mask one" if (targets > 1).any() else None

    def as_read(self, targets: np.ndarray) -> np.ndarray:
        return targets.reshape(len(targets), -1).astype(float).round()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Binary cross-entropy, summed over the known labels."""
        return _cross_entropies(outputs, targets).sum(-1)

    def balanced_loss(self, prior: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        shares = prior.where(targets.reshape(outputs.shape) > 0, -prior).sigmoid()
        return (_cross_entropies(outputs.float() - prior, targets) * 0.5 / shares).sum(-1).mean()

    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        targets = targets.reshape(len(targets), -1).T
        return (outputs.sigmoid() - targets.float()).where(targets >= 0, 0) * used

    def weight(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid() * (targets.reshape(len(targets), -1).T >= 0) * used

    def log_chances(self, outputs: Tensor) -> Tensor:
        """Of absent and of present."""
        import torch

        return torch.nn.functional.logsigmoid(torch.stack([-outputs, outputs], -1).float())

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """Each label's log odds, with one sample added to each side."""
        targets = targets.float().reshape(-1, outputs)
        known = targets >= 0
        return ((targets.where(known, 0).sum(0) + 1) / ((1 - targets).where(known, 0).sum(0) + 1)).log()

    def adjustment(self, targets: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        prior, marks = self.prior(targets, outputs).cpu(), targets.cpu().reshape(-1, outputs)
        return -prior.where((marks > 0).any(0) & (marks == 0).any(0), 0), 2 * (-prior.abs()).sigmoid()

    @property
    def outcome_models(self) -> tuple[OutcomeModel, ...]:
        formula = "A label's chance is 1 / (1 + exp(−LP))."
        return tuple(Logistic(self, name, formula, column=at) for at, name in enumerate(self.classes))

    def log_odds(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64)

    def chances(self, outputs: np.ndarray) -> np.ndarray:
        return label_probabilities(outputs)

    def presence(self, targets: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        marks = (targets if targets.ndim == 2 else targets[:, None])[:, index]
        return marks >= 0, np.rint(marks[marks >= 0]) == 1

    def questions(self, labels: Labels, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, Labels, np.ndarray]]:
        for targets, odds in zip(labels.targets.reshape(outputs.shape).T, outputs.T, strict=True):
            known = targets >= 0
            own = replace(labels[known], task=Classification(), targets=np.rint(targets[known]))
            yield known, own, np.stack([np.zeros(known.sum()), odds[known]], 1)

    def forecasts(self, labels: Labels, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        marks = labels.targets.reshape(outputs.shape)
        known = marks >= 0
        return np.rint(marks[known]) == 1, outputs[known].astype(np.float64), labels.shares[known.nonzero()[0]]

    def sought(self, goal: Goal | None) -> list[int]:
        """The goal's positive label, or else every one."""
        return (super().sought(goal) or list(range(self.outputs))) if goal else []

    def calls(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> np.ndarray:
        if not point:
            return outputs > 0
        return point.adjusted(outputs) > [point.thresholds.get(index, 0.0) for index in range(outputs.shape[1])]

    def named(self, targets: np.ndarray) -> list[Any]:
        """Joined by `|`, with `?` after one that is masked."""
        return [
            "|".join(name + "?" * (not mark > 0) for name, mark in zip(self.classes, row, strict=True) if mark != 0)
            for row in targets.reshape(-1, self.outputs).tolist()
        ]
