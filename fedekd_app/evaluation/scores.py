"""Every score of one model on one split, as a site keeps them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fedekd_app.evaluation.metrics import METRICS, Labels, UndefinedError
from fedekd_app.evaluation.operating_point import as_scored

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task


def all_scores(
    task: Task, labels: Labels, outputs: np.ndarray, calls: np.ndarray | None = None, adjusted: np.ndarray | None = None
) -> dict[str, Any]:
    """An undefined score is None, and `undefined` beside it gives the reason. Only `per_class` follows `calls`."""
    scores: dict[str, Any] = {"undefined": {}}
    forms = {"own": outputs} | ({} if adjusted is None else {"own adjusted": adjusted})
    for metric in map(METRICS.__getitem__, task.metrics):
        try:
            scores[metric.key] = metric.measure(labels, as_scored(task, metric, forms, "own")).value
        except UndefinedError as reason:
            scores[metric.key], scores["undefined"][metric.key] = None, str(reason)
    return scores | task.scores(labels, outputs, task.calls(outputs) if calls is None else calls)
