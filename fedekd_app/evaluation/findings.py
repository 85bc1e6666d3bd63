"""All that a site's report says of the test samples: scores, mistakes, curves and groups, for each predictor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.intervals import compare, judgement
from fedekd_app.evaluation.metrics import METRICS, Labels, Metric, UndefinedError
from fedekd_app.evaluation.operating_point import VALIDATION, OperatingPoint, adjusted, as_scored
from fedekd_app.evaluation.scored import SHOWN, Scored
from fedekd_app.evaluation.scores import all_scores

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

_MOST_GROUPS = 50
_MOST_NUMBERS_UNBANDED = 12

Calls = dict[str, np.ndarray]


def calls_on(test: Scored, validation: Scored | None, task: Task, point: OperatingPoint) -> Calls:
    """`point` is the exported model's. Any other predictor, and each fold, meets that goal on its own validation."""

    def of(name: str, fold: int) -> np.ndarray:
        own, rows = point, test.folds == fold
        exported = name == "final" and not (point.chosen_on == VALIDATION and test.folds.any())
        if point.goal and validation and not exported:
            own = validation.operating_point(point.goal, task, name, fold)
        if own.thresholds:
            return task.calls(test.outputs[name][rows], own)
        return task.calls(adjusted(test.outputs, name)[rows])

    shown = (name for name in test.outputs if name in SHOWN)
    return {name: np.concatenate([of(name, fold) for fold in np.unique(test.folds)]) for name in shown}


def findings(task: Task, test: Scored, calls: Calls, point: OperatingPoint) -> dict[str, Any]:
    labels, outputs = test.labels, test.outputs
    sought = task.sought(point.goal)
    found: dict[str, Any] = {
        "kind": task.kind,
        "operating_point": point.stored(task),
        "sought": [task.classes[index] for index in sought],
        "scores": {
            SHOWN[name]: all_scores(task, labels, outputs[name], calls[name], adjusted(outputs, name)) for name in calls
        },
        "groups": {name: _by_group(task, test, calls, values, sought) for name, values in test.groups.items()},
    }
    if "previous" in outputs:
        metric = METRICS[task.metric]
        both = (as_scored(task, metric, outputs, name) for name in ("new", "previous"))
        found["since_previous"] = _difference(metric, labels, *both)
    return found | task.findings(test, calls, sought)


def _difference(metric: Metric, labels: Labels, ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    try:
        difference = compare(metric, labels, ours, theirs)
    except UndefinedError:
        return {"delta": None, "delta_interval": None, "verdict": None}
    interval = difference.interval
    return {
        "delta": difference.delta,
        "delta_interval": interval,
        **judgement(metric, interval, metric.of(labels, theirs)),
    }


def _by_group(task: Task, test: Scored, calls: Calls, values: Sequence[str], sought: list[int]) -> dict[str, Any]:
    """Among the test samples of each of a column's commonest values."""
    groups, column, metric = {}, _banded(values), METRICS[task.metric]
    arms = [name for name in ("final", "alone") if name in calls]
    for value, count in sorted(Counter(column).most_common(_MOST_GROUPS), key=lambda pair: _order(pair[0])):
        rows = column == value
        labels, outputs = test.labels[rows], {name: test.outputs[name][rows] for name in arms}
        scored = {name: as_scored(task, metric, test.outputs, name)[rows] for name in arms}
        scores: Mapping[str, float | None] = {name: metric.of(labels, own) for name, own in scored.items()}
        group: dict[str, Any] = {"samples": count, "score": scores["final"], "local_score": scores.get("alone")}
        if "alone" in outputs:
            group |= _difference(metric, labels, scored["final"], scored["alone"])
        groups[value] = group
        if len(sought) == 1:
            group["sought"] = {
                SHOWN[name]: diagnostics(labels, outputs[name], calls[name][rows], sought[0]) for name in arms
            }
    return groups


def _order(value: str) -> tuple[bool, str]:
    return not value.startswith("under "), value


def _banded(values: Sequence[str]) -> np.ndarray:
    """A column of many numbers, such as age, goes into thirds."""
    column = np.array(values, object)
    with suppress(ValueError):
        numbers = np.array([float(value.replace(",", ".")) for value in values if value])
        if len(set(numbers)) > _MOST_NUMBERS_UNBANDED and np.isfinite(numbers).all():
            low, high = (float(f"{cut:.3g}") for cut in np.quantile(numbers, [1 / 3, 2 / 3], method="lower"))
            names = np.array([f"under {low:g}", f"{low:g} to under {high:g}", f"{high:g} and over"], object)
            column[column != ""] = names[np.searchsorted([low, high], numbers, "right")]
    return column
