"""From outputs to calls: the likeliest class, or thresholds that were chosen to meet a goal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from fedekd_app.config.goal import Goal
from fedekd_app.evaluation.metrics import Labels, Metric, label_probabilities
from fedekd_app.storage.records import Cut, PointRecord

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

VALIDATION = "validation data"
#: The metrics that ask for calls which favour the rarer classes.
ADJUSTED_METRICS = ("balanced-accuracy", "kappa")

#: By predictor. One that adjusts its calls has a second entry, with the logits that those are made from.
Outputs = dict[str, np.ndarray]


def with_adjusted(outputs: Outputs, adjustments: Mapping[str, Sequence[float]]) -> Outputs:
    """Every predictor gets the entry, so that all folds have the same ones."""
    return outputs | {f"{name} adjusted": outputs[name] + np.array(own or 0.0) for name, own in adjustments.items()}


def adjusted(outputs: Outputs, name: str) -> np.ndarray:
    return outputs.get(f"{name} adjusted", outputs[name])


def as_scored(task: Task, metric: Metric, outputs: Outputs, name: str) -> np.ndarray:
    """What this metric measures of that predictor. One that counts mistakes counts those that the task asked for."""
    adjusts = metric.with_baseline or (metric.step and task.metric in ADJUSTED_METRICS)
    return adjusted(outputs, name) if adjusts else outputs[name]


@dataclass(frozen=True)
class OperatingPoint:
    goal: Goal | None = None
    #: By output: the log odds above which that class is called.
    thresholds: Mapping[int, float] = field(default_factory=dict)
    #: What it was chosen on, in words.
    chosen_on: str = VALIDATION
    #: Where those samples were too few for the goal.
    cautions: tuple[str, ...] = ()
    #: Without thresholds, this is added to the logits before the likeliest class is called. Or it is a baseline.
    adjustment: tuple[float, ...] = ()

    @classmethod
    def meeting(cls, goal: Goal, task: Task, labels: Labels, outputs: np.ndarray) -> Self:
        thresholds, cautions = {}, []
        for index in task.sought(goal):
            known, present = labels.of_class(index)
            scores, name = labels.class_task.log_odds(outputs)[known, index], task.classes[index]
            if present.all() or not present.any():
                lacking = "without" if present.any() else "with"
                cautions.append(f"no sample {lacking} {name!r} was there to choose by, so it has no threshold")
                continue
            if goal.balance:
                thresholds[index] = _balanced(scores, present)
                continue
            rate, sign, kept = (goal.sensitivity, 1, present) if goal.sensitivity else (goal.specificity, -1, ~present)
            assert rate
            # A new sample is as likely to fall in any of the n + 1 gaps, so giving up this many keeps the rate.
            gaps = math.floor((1 - rate) * (kept.sum() + 1) + 1e-9)
            if not gaps:
                needed, which = math.ceil(rate / (1 - rate) - 1e-9), "with" if goal.sensitivity else "without"
                cautions.append(f"{goal} takes {needed} samples {which} {name!r} to choose by, and there were fewer")
            thresholds[index] = sign * _just_below(np.sort(sign * scores[kept])[max(gaps, 1) - 1], sign * scores)
        return cls(goal, thresholds, cautions=tuple(cautions))

    def adjusted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs + np.array(self.adjustment) if self.adjustment and not self.thresholds else outputs

    def stored(self, task: Task) -> PointRecord | None:
        if not (task.has_classes and (self.goal or any(self.adjustment))):
            return None
        thresholds = {
            task.classes[index]: Cut(log_odds=odds, probability=float(label_probabilities(np.array(odds))))
            for index, odds in (self.thresholds if self.goal else self.cuts(task)).items()
        }
        goal = self.goal.model_dump(mode="json", exclude_defaults=True) if self.goal else None
        return {"goal": goal, "thresholds": thresholds, "chosen_on": self.chosen_on, "cautions": list(self.cautions)}

    def cuts(self, task: Task) -> Mapping[int, float]:
        """Its thresholds. An adjustment of two classes, or of labels, comes to some too."""
        if self.thresholds or not any(self.adjustment):
            return self.thresholds
        if not task.exclusive:
            return {index: -value for index, value in enumerate(self.adjustment) if value}
        return {1: self.adjustment[0] - self.adjustment[1]} if task.outputs == 2 else {}

    @classmethod
    def restore(
        cls, stored: PointRecord | None, classes: tuple[str, ...], adjustment: Sequence[float | None] = ()
    ) -> Self:
        added = tuple(math.nan if value is None else value for value in adjustment)
        if not (stored and stored["goal"]):
            return cls(adjustment=added)
        thresholds = {classes.index(name): entry["log_odds"] for name, entry in stored["thresholds"].items()}
        cautions = tuple(stored["cautions"])
        return cls(Goal(**stored["goal"]), thresholds, stored["chosen_on"], cautions, added)


def _just_below(score: float, scores: np.ndarray) -> float:
    """Halfway to the next score down, so that rounding decides no call."""
    lower = scores[scores < score]
    return float((score + (lower.max() if len(lower) else score - 1)) / 2)


def _balanced(scores: np.ndarray, present: np.ndarray) -> float:
    """The highest sum of sensitivity and specificity: Youden's index."""
    from sklearn.metrics import roc_curve

    false, true, cuts = (column[1:] for column in roc_curve(present, scores, drop_intermediate=False))
    best = cuts[np.isclose(true - false, (true - false).max())]
    return _just_below(best[len(best) // 2], scores)
