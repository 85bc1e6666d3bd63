"""One class for each sample. Outputs are a softmax's logits.

A target is a class's number, or a soft label: a row of the classes' shares.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fedekd_app.config.catalogue import kind_named
from fedekd_app.errors import ModelError, SettingsError
from fedekd_app.evaluation.metrics import Labels, class_log_odds, probabilities
from fedekd_app.storage.records import Findings
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.tasks.outcome_models import Logistic, OutcomeModel

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.config.goal import Goal
    from fedekd_app.evaluation.operating_point import OperatingPoint
    from fedekd_app.evaluation.scored import Scored
    from fedekd_app.tasks.task import Examples, OutcomeCells, Task

_SUM_TOLERANCE = 0.01


def _soft(targets: Tensor, classes: int) -> bool:
    return targets.shape[1:] == (classes,) != (1,)


def _shares(targets: Tensor, classes: int) -> Tensor:
    """Classes × samples."""
    from torch.nn import functional

    return (targets if _soft(targets, classes) else functional.one_hot(targets.flatten().long(), classes)).float().T


def _cross_entropy(outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    from torch.nn import functional

    targets = targets.float() if _soft(targets, outputs.shape[-1]) else targets.flatten().long()
    return functional.cross_entropy(outputs.float(), targets, weights, reduction="none")


class Classification(ClassTask):
    kind: str = "classification"

    metrics = ("accuracy", "balanced-accuracy", "auroc", "log-loss", "kappa")
    curvature = 0.5
    target_type = np.int64
    exclusive = True

    def check_complete(self) -> None:
        super().check_complete()
        if len(self.classes) < 2:
            raise ValueError('task.classes: list at least two, or set kind = "regression"')

    def targets(self, cells: OutcomeCells) -> np.ndarray:
        return cells.one_class()

    def mistaken(self, targets: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.asarray((targets + rng.integers(1, self.outputs, len(targets))) % self.outputs)

    def for_outputs(self, outputs: int) -> Task:
        """One output for two classes is the log odds of the second, and so a multi-label task with one label."""
        if outputs > 1:
            return super().for_outputs(outputs)
        if self.outputs not in (0, 2):
            raise ModelError(f"the models have 1 output(s), and task.classes lists {self.outputs}")
        if self.metric == "kappa":
            raise SettingsError("task.metric: kappa needs an output for each of the two classes")
        one_label = {"kind": "multi-label", "classes": self.classes[1:]}
        return kind_named("multi-label").model_validate(self.model_dump() | one_label)

    def target_widths(self, outputs: int) -> tuple[int, ...]:
        return 1, outputs

    def target_fault(self, targets: Tensor, outputs: int) -> str | None:
        if targets[0].numel() > 1:
            shares = (targets >= 0).all() and ((targets.sum(1) - 1).abs() < _SUM_TOLERANCE).all()
            return None if shares else 'a sample has several labels, or none: pass the strategy task="multi-label"'
        last = max(outputs - 1, 1)
        if ((targets >= 0) & (targets <= last)).all() and not (outputs > 1 and targets.frac().any()):
            return None
        return f'with {outputs} output(s), a target is a class from 0 to {last}; or pass task="regression"'

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(outputs, targets)

    def summed_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A softmax along a short last axis is many times slower than along another."""
        if type(self) is not Classification:  # it may have a loss of its own
            return super().summed_losses(outputs, targets)
        return -(outputs.mT.float().log_softmax(-2) * _shares(targets, outputs.shape[-1])).sum(-2).double().sum(-1)

    def balanced_loss(self, prior: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(outputs.float() - prior, targets, 1 / (len(prior) * prior.exp())).mean()

    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        return (outputs.softmax(-2) - _shares(targets, outputs.shape[-2])) * used

    def weight(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        chances = outputs.softmax(-2)
        return chances * (1 - chances) * used

    def examples(self, targets: np.ndarray, teacher: Tensor, weights: np.ndarray) -> Examples:
        """Each row once for each class."""
        shares = np.eye(self.outputs)[targets] + weights[:, None] * teacher.softmax(1).numpy()
        rows, labels = np.indices(shares.shape).reshape(2, -1)
        return rows, labels, shares.ravel()

    def log_chances(self, outputs: Tensor) -> Tensor:
        return outputs.float().log_softmax(-1).unsqueeze(-2)

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """Log class shares, with one sample added to each class."""
        soft = _soft(targets, outputs)
        counts = (targets.float().sum(0) if soft else targets.flatten().long().bincount(minlength=outputs)) + 1.0
        return (counts / counts.sum()).log()

    def adjustment(self, targets: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        prior = self.prior(targets, outputs).cpu()
        seen = prior.exp() * (len(targets) + outputs) > 1.5  # the prior adds one sample to each class
        return (prior.max() - prior).where(seen, 0), outputs * prior.exp()

    @property
    def outcome_models(self) -> tuple[OutcomeModel, ...]:
        """Each class against the first, which together estimate the multinomial model (Begg and Gray, 1984)."""
        first, *others = self.classes
        formula = (
            f"The chance of {others[0]} is 1 / (1 + exp(−LP))."
            if len(others) == 1
            else f"A class's chance is its exp(LP), over the sum of all the classes' exp(LP). For {first}, LP is 0."
        )
        return tuple(Logistic(self, f"{name} against {first}", formula, event=at) for at, name in enumerate(others, 1))

    def log_odds(self, outputs: np.ndarray) -> np.ndarray:
        return class_log_odds(outputs)

    def chances(self, outputs: np.ndarray) -> np.ndarray:
        return probabilities(outputs)

    def presence(self, targets: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(len(targets), bool), targets.ravel().astype(np.int64) == index

    def questions(self, labels: Labels, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, Labels, np.ndarray]]:
        yield np.ones(len(outputs), bool), labels, outputs

    def forecasts(self, labels: Labels, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the second of two classes, or of the likeliest among more."""
        forecast = np.ones(len(outputs), np.int64) if outputs.shape[1] == 2 else outputs.argmax(1)
        return labels.classes == forecast, class_log_odds(outputs)[np.arange(len(outputs)), forecast], labels.shares

    def sought(self, goal: Goal | None) -> list[int]:
        """The goal's positive class, or the second of two."""
        if not (named := super().sought(goal)) and goal and self.outputs > 2:
            raise ValueError(f"goal.positive: say which of the {self.outputs} classes is to be found")
        return named or [1] * (self.outputs == 2)

    def calls(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> np.ndarray:
        decided = (point.adjusted(outputs) if point else outputs).astype(np.float64)
        for index, threshold in point.thresholds.items() if point else ():
            decided[:, index] = np.where(class_log_odds(outputs)[:, index] > threshold, np.inf, -np.inf)
        return np.asarray(decided.argmax(1))

    def named(self, targets: np.ndarray) -> list[Any]:
        return [self.classes[int(index)] for index in targets.ravel()]

    def findings(self, test: Scored, calls: dict[str, np.ndarray], sought: list[int]) -> Findings:
        def confusion(called: np.ndarray) -> list[list[int]]:
            cells = np.bincount(test.labels.classes * self.outputs + called, minlength=self.outputs**2)
            return list(cells.reshape(self.outputs, -1).tolist())

        found = super().findings(test, calls, sought)
        found["confusion"] = confusion(calls["final"])
        if "alone" in calls:
            found["local_confusion"] = confusion(calls["alone"])
        return found
