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
    chances, called = probabilities(outputs), outputs.argmax(1)
    names = task.classes or tuple(map(str, range(outputs.shape[1])))
    per_class = {
        name: _one_class(labels.classes == index, called == index, chances[:, index], labels.shares)
        for index, name in enumerate(names)
    }
    return scores | {"classes_averaged": [name for name in names if per_class[name]["support"]], "per_class": per_class}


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
