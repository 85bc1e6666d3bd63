"""Every score of one model on one split, as a site keeps them."""

from typing import Any

import numpy as np

from fedekd_app.config.catalogue import TASK_METRICS
from fedekd_app.config.sections import Task
from fedekd_app.evaluation.metrics import METRICS, Labels, UndefinedError, binary_auroc, probabilities


def all_scores(task: Task, labels: Labels, outputs: np.ndarray) -> dict[str, Any]:
    """An undefined score is None, and `undefined` beside it gives the reason."""
    scores: dict[str, Any] = {"undefined": {}}
    for metric in map(METRICS.__getitem__, TASK_METRICS[task.kind]):
        try:
            scores[metric.key] = metric.measure(labels, outputs).value
        except UndefinedError as reason:
            scores[metric.key], scores["undefined"][metric.key] = None, str(reason)
    if task.regression:
        return scores
    names = task.classes or tuple(map(str, range(outputs.shape[1])))
    if task.multi_label:
        entries = [
            _one_class(own.classes == 1, logits[:, 1] > 0, logits[:, 1], own.shares)
            for _, own, logits in labels.by_label(outputs)
        ]
    else:
        chances, called = probabilities(outputs), outputs.argmax(1)
        entries = [
            _one_class(labels.classes == index, called == index, chances[:, index], labels.shares)
            for index in range(len(names))
        ]
    per_class = dict(zip(names, entries, strict=True))
    averaged = [
        name for name, entry in per_class.items() if entry["support"] and not (task.multi_label and entry["undefined"])
    ]
    return scores | {"classes_averaged": averaged, "per_class": per_class}


def named(task: Task, targets: np.ndarray) -> list[Any]:
    """Targets as a person reads them. Multi-label ones are joined by `|`, with `?` after one that is masked."""
    if task.multi_label:
        return [
            "|".join(name + "?" * (not mark > 0) for name, mark in zip(task.classes, row, strict=True) if mark != 0)
            for row in targets.tolist()
        ]
    return list(targets.tolist()) if task.regression else [task.classes[index] for index in targets]


def calls(task: Task, outputs: np.ndarray) -> list[Any]:
    return named(task, outputs > 0 if task.multi_label else outputs[:, 0] if task.regression else outputs.argmax(1))


def _one_class(actual: np.ndarray, called: np.ndarray, chance: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    entry: dict[str, Any] = {"support": int(actual.sum()), "sensitivity": None, "specificity": None, "auroc": None}
    undefined = {}
    if actual.any():
        entry["sensitivity"] = float(np.average(called[actual], weights=shares[actual]))
    else:
        undefined = dict.fromkeys(("sensitivity", "auroc"), "the test split has no sample of this class")
    if not actual.all():
        entry["specificity"] = float(np.average(~called[~actual], weights=shares[~actual]))
    else:
        undefined = dict.fromkeys(("specificity", "auroc"), "the test split has no sample of another class")
    if not undefined:
        entry["auroc"] = binary_auroc(actual, chance, shares).value
    return entry | {"undefined": undefined}
