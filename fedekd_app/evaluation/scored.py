"""Several predictors' outputs on the same samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedekd_app.config.goal import Goal
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.operating_point import OperatingPoint

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

#: Each predictor that a report shows, and its stored name.
SHOWN = {"final": "final", "alone": "local", "previous": "previous", "new": "new"}


@dataclass(frozen=True)
class Scored:
    labels: Labels
    #: Of the "final" predictor and, where there is one, of "alone", "twin", "private", "proxy", "previous" and "new".
    outputs: dict[str, np.ndarray]
    #: Each sample's fold. Under cross-validation the outputs are that fold's, and not the exported model's.
    folds: np.ndarray
    ids: Sequence[str] = ()
    #: Each sample's value in each of the site's `groups` columns.
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Each sample's patient as the site's files write it, where they name any.
    patient_ids: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.folds.any():  # metrics and intervals see only the labels
            object.__setattr__(self, "labels", replace(self.labels, folds=self.folds))

    @classmethod
    def of(cls, folds: Sequence[tuple[dict[str, np.ndarray], Labels]]) -> Self | None:
        if not folds:
            return None
        outputs, parts = zip(*folds, strict=True)
        fold = np.repeat(np.arange(len(parts)), [len(part.targets) for part in parts])
        labels = replace(parts[0], targets=np.concatenate([part.targets for part in parts]))
        if labels.patients is not None:  # each fold numbers its own from 0
            labels = replace(labels, patients=np.concatenate([part.patients for part in parts]) * len(parts) + fold)
        return cls(labels, {name: np.concatenate([own[name] for own in outputs]) for name in outputs[0]}, fold)

    def __len__(self) -> int:
        return len(self.folds)

    def operating_point(
        self, goal: Goal, task: Task, predictor: str = "final", fold: int | None = None
    ) -> OperatingPoint:
        rows = np.ones(len(self), bool) if fold is None else self.folds == fold
        return OperatingPoint.meeting(goal, task, self.labels[rows], self.outputs[predictor][rows])
