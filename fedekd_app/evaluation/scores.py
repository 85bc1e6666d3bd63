"""Every score of one model on one split, as a site keeps them."""

from typing import Any

import numpy as np

from fedekd_app.config.catalogue import TASK_METRICS
from fedekd_app.config.sections import Task
from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.metrics import METRICS, Labels, UndefinedError
from fedekd_app.evaluation.operating_point import OperatingPoint, as_scored


def all_scores(
    task: Task, labels: Labels, outputs: np.ndarray, calls: np.ndarray | None = None, adjusted: np.ndarray | None = None
) -> dict[str, Any]:
    """An undefined score is None, and `undefined` beside it gives the reason. Only `per_class` follows `calls`."""
    scores: dict[str, Any] = {"undefined": {}}
    forms = {"own": outputs} | ({} if adjusted is None else {"own adjusted": adjusted})
    for metric in map(METRICS.__getitem__, TASK_METRICS[task.kind]):
        try:
            scores[metric.key] = metric.measure(labels, as_scored(task, metric, forms, "own")).value
        except UndefinedError as reason:
            scores[metric.key], scores["undefined"][metric.key] = None, str(reason)
    if task.regression:
        return scores
    calls = OperatingPoint().calls(task.kind, outputs) if calls is None else calls
    per_class = {name: diagnostics(labels, outputs, calls, index) for index, name in enumerate(task.classes)}
    averaged = [
        name
        for name, entry in per_class.items()
        if entry["support"] and not (task.multi_label and entry["auroc"] is None)
    ]
    return scores | {"classes_averaged": averaged, "per_class": per_class}


def named(task: Task, targets: np.ndarray) -> list[Any]:
    """Targets as a person reads them. Multi-label ones are joined by `|`, with `?` after one that is masked."""
    if task.multi_label:
        return [
            "|".join(name + "?" * (not mark > 0) for name, mark in zip(task.classes, row, strict=True) if mark != 0)
            for row in targets.reshape(-1, task.outputs).tolist()
        ]
    if task.regression:
        return list(targets.reshape(len(targets), -1)[:, 0].tolist()) if len(targets) else []
    return [task.classes[int(index)] for index in targets.ravel()]
