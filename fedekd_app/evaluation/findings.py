"""All that a site's report says of the test samples: scores, mistakes, curves and groups, for each predictor."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.intervals import compare, judgement
from fedekd_app.evaluation.metrics import METRICS, Labels, Metric, UndefinedError
from fedekd_app.evaluation.operating_point import VALIDATION, OperatingPoint, adjusted, as_scored
from fedekd_app.evaluation.scored import SHOWN, Scored
from fedekd_app.evaluation.subgroups import Subgroups
from fedekd_app.storage.records import Change, Findings, GroupRecord, Scores

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

_OF_A_COMPARISON = {"delta", "delta_interval", "verdict", "negligible"}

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


def all_scores(
    task: Task, labels: Labels, outputs: np.ndarray, calls: np.ndarray | None = None, adjusted: np.ndarray | None = None
) -> Scores:
    """An undefined score is None, and `undefined` beside it gives the reason. Only `per_class` follows `calls`."""
    values, undefined = dict[str, float | None](), dict[str, str]()
    forms = {"own": outputs} | ({} if adjusted is None else {"own adjusted": adjusted})
    for metric in map(METRICS.__getitem__, task.metrics):
        try:
            values[metric.key] = metric.measure(labels, as_scored(task, metric, forms, "own")).value
        except UndefinedError as reason:
            values[metric.key], undefined[metric.key] = None, str(reason)
    own = task.scores(labels, outputs, task.calls(outputs) if calls is None else calls)
    return cast(Scores, {"undefined": undefined, **values, **own})


def findings(task: Task, test: Scored, calls: Calls, point: OperatingPoint) -> Findings:
    labels, outputs = test.labels, test.outputs
    sought = task.sought(point.goal)
    found: Findings = {
        "kind": task.kind,
        "operating_point": point.stored(task),
        "sought": [task.classes[index] for index in sought],
        "scores": {
            SHOWN[name]: all_scores(task, labels, outputs[name], calls[name], adjusted(outputs, name)) for name in calls
        },
        "groups": _by_group(task, test, calls, sought),
    }
    if "previous" in outputs:
        metric = METRICS[task.metric]
        both = (as_scored(task, metric, outputs, name) for name in ("new", "previous"))
        found["since_previous"] = _difference(metric, labels, *both)
    return found | task.findings(test, calls, sought)


def _difference(metric: Metric, labels: Labels, ours: np.ndarray, theirs: np.ndarray) -> Change:
    try:
        difference = compare(metric, labels, ours, theirs)
    except UndefinedError:
        return {"delta": None, "delta_interval": None, "verdict": None}
    interval = difference.interval
    said = judgement(metric, interval, metric.of(labels, theirs))
    return Change(delta=difference.delta, delta_interval=interval, **said)


def _by_group(task: Task, test: Scored, calls: Calls, sought: list[int]) -> dict[str, dict[str, GroupRecord]]:
    subgroups, found = Subgroups.of(task, test), {name: dict[str, GroupRecord]() for name in test.groups}
    for result in subgroups.results():
        rows = subgroups.columns[result.column] == result.level
        unused = {"column", "level", "sites"} | (set() if "alone" in calls else _OF_A_COMPARISON)
        group = found[result.column][result.level] = cast(GroupRecord, result.model_dump(exclude=unused))
        group["samples"] = int(rows.sum())
        if len(sought) == 1:
            group["sought"] = {
                SHOWN[name]: diagnostics(test.labels[rows], test.outputs[name][rows], calls[name][rows], sought[0])
                for name in subgroups.arms
            }
    return found
