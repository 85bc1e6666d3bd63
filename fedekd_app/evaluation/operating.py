"""From outputs to calls: the likeliest class, or thresholds that were chosen to meet a goal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedekd_app.config.goal import Goal
from fedekd_app.config.sections import Task
from fedekd_app.evaluation.metrics import Labels, label_probabilities

VALIDATION = "validation data"


def log_odds(kind: str, outputs: np.ndarray, index: int) -> np.ndarray:
    """Of one class against the rest. Unlike probabilities, they stay apart where a model is very sure."""
    outputs = outputs.astype(np.float64)
    rest = 0 if kind == "multi-label" else np.logaddexp.reduce(np.delete(outputs, index, 1), 1)
    return np.asarray(outputs[:, index] - rest)


@dataclass(frozen=True)
class OperatingPoint:
    goal: Goal | None = None
    #: By output: the log odds above which that class is called.
    thresholds: Mapping[int, float] = field(default_factory=dict)
    #: What it was chosen on, in words.
    chosen_on: str = VALIDATION
    #: Where those samples were too few for the goal.
    cautions: tuple[str, ...] = ()

    @classmethod
    def meeting(cls, goal: Goal, task: Task, labels: Labels, outputs: np.ndarray) -> Self:
        thresholds, cautions = {}, []
        for index in goal.sought(task.kind, task.classes):
            known, present = labels.of_class(index)
            scores, name = log_odds(task.kind, outputs, index)[known], task.classes[index]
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

    def calls(self, kind: str, outputs: np.ndarray) -> np.ndarray:
        """In the form of the targets."""
        if kind == "regression":
            return outputs[:, 0]
        if kind == "multi-label":
            return np.asarray(outputs > [self.thresholds.get(index, 0.0) for index in range(outputs.shape[1])])
        decided = outputs.astype(np.float64)
        for index, threshold in self.thresholds.items():
            decided[:, index] = np.where(log_odds(kind, outputs, index) > threshold, np.inf, -np.inf)
        return np.asarray(decided.argmax(1))

    def stored(self, task: Task) -> dict[str, Any] | None:
        if not self.goal:
            return None
        thresholds = {
            task.classes[index]: {"log_odds": odds, "probability": float(label_probabilities(np.array(odds)))}
            for index, odds in self.thresholds.items()
        }
        goal = self.goal.model_dump(mode="json", exclude_defaults=True)
        return {"goal": goal, "thresholds": thresholds, "chosen_on": self.chosen_on, "cautions": list(self.cautions)}

    @classmethod
    def restore(cls, stored: Mapping[str, Any] | None, classes: tuple[str, ...]) -> Self:
        if not stored:
            return cls()
        thresholds = {classes.index(name): entry["log_odds"] for name, entry in stored["thresholds"].items()}
        return cls(Goal(**stored["goal"]), thresholds, stored["chosen_on"], tuple(stored["cautions"]))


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
