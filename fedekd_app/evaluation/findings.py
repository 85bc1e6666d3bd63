"""All that a site's report says of the test samples: scores, mistakes, curves and groups, for each predictor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedekd_app.config.sections import Task
from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.intervals import compare, judgement
from fedekd_app.evaluation.metrics import METRICS, Labels, Metric, UndefinedError, label_probabilities
from fedekd_app.evaluation.operating_point import VALIDATION, OperatingPoint, adjusted, as_scored, log_odds
from fedekd_app.evaluation.reliability import calibration
from fedekd_app.evaluation.scored import Scored
from fedekd_app.evaluation.scores import all_scores

#: Each predictor that a report shows, and its stored name.
_SHOWN = {"final": "final", "alone": "local", "previous": "previous", "new": "new"}
_MOST_POINTS = 1000
_MOST_GROUPS = 50
_MOST_CURVES = 4
_MOST_NUMBERS_UNBANDED = 12
_BINS, _FEWEST_IN_A_BIN = 10, 15

Calls = dict[str, np.ndarray]


def calls_on(test: Scored, validation: Scored | None, task: Task, point: OperatingPoint) -> Calls:
    """`point` is the exported model's. Any other predictor, and each fold, meets that goal on its own validation."""

    def of(name: str, fold: int) -> np.ndarray:
        own, rows = point, test.folds == fold
        exported = name == "final" and not (point.chosen_on == VALIDATION and test.folds.any())
        if point.goal and validation and not exported:
            own = validation.operating_point(point.goal, task, name, fold)
        if own.thresholds:
            return own.calls(task.kind, test.outputs[name][rows])
        return OperatingPoint().calls(task.kind, adjusted(test.outputs, name)[rows])

    shown = (name for name in test.outputs if name in _SHOWN)
    return {name: np.concatenate([of(name, fold) for fold in np.unique(test.folds)]) for name in shown}


def findings(task: Task, test: Scored, calls: Calls, point: OperatingPoint) -> dict[str, Any]:
    labels, outputs = test.labels, test.outputs
    sought = point.goal.sought(task.kind, task.classes) if point.goal else [1] if _two_classes(task) else []
    found: dict[str, Any] = {
        "operating_point": point.stored(task),
        "sought": [task.classes[index] for index in sought],
        "scores": {
            _SHOWN[name]: all_scores(task, labels, outputs[name], calls[name], adjusted(outputs, name))
            for name in calls
        },
        "groups": {name: _by_group(task, test, calls, values, sought) for name, values in test.groups.items()},
    }
    if "previous" in outputs:
        metric = METRICS[task.metric]
        both = (as_scored(task, metric, outputs, name) for name in ("new", "previous"))
        found["since_previous"] = _difference(metric, labels, *both)
    if task.regression:
        truth = labels.targets.reshape(len(test), -1)[:, 0]
        residuals = np.stack([truth, calls["final"] - truth], 1)
        return found | {"residuals": residuals[:: len(test) // _MOST_POINTS + 1].tolist()}
    found["calibration"] = {_SHOWN[name]: calibration(labels, outputs[name]) for name in calls}
    commonest = sorted(sought or range(task.outputs), key=lambda index: -labels.of_class(index)[1].sum())
    found["curves"] = {
        task.classes[index]: curves for index in commonest[:_MOST_CURVES] if (curves := _curves(test, index))
    }
    if not task.multi_label:
        from sklearn.metrics import confusion_matrix

        for name, key in (("final", "confusion"), ("alone", "local_confusion")):
            if name in calls:
                found[key] = confusion_matrix(labels.classes, calls[name], labels=range(task.outputs)).tolist()
    return found


def _two_classes(task: Task) -> bool:
    return task.kind == "classification" and task.outputs == 2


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


def _curves(test: Scored, index: int) -> dict[str, Any]:
    from sklearn.calibration import calibration_curve

    known, present = test.labels.of_class(index)
    if not set(test.folds[known][present]) & set(test.folds[known][~present]):
        return {}
    curves, bins = {}, int(np.clip(known.sum() // _FEWEST_IN_A_BIN, 2, _BINS))
    for name in [name for name in ("alone", "final") if name in test.outputs]:
        scores = log_odds(test.labels.kind, test.outputs[name], index)[known]
        roc = _mean_roc(present, scores, test.labels.shares[known], test.folds[known])
        kept = np.unique(np.linspace(0, roc.shape[1] - 1, _MOST_POINTS).astype(int))
        binned = calibration_curve(present, label_probabilities(scores), n_bins=bins, strategy="quantile")
        curves[_SHOWN[name]] = {"roc": roc[:, kept].round(4).tolist(), "calibration": np.round(binned, 4).tolist()}
    return curves


def _mean_roc(present: np.ndarray, scores: np.ndarray, shares: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The folds' mean sensitivity at each specificity, so that the area under the curve is the AUROC."""
    from sklearn.metrics import roc_curve

    mixed = (folds == fold for fold in np.intersect1d(folds[present], folds[~present]))
    curves = [roc_curve(present[rows], scores[rows], sample_weight=shares[rows])[:2] for rows in mixed]
    if len(curves) == 1:
        return np.stack(curves[0])
    corners = np.unique(np.concatenate([false for false, _ in curves]))
    grid = (corners[:, None] + [-1e-9, 1e-9]).ravel()  # either side of each step
    return np.stack([grid.clip(0, 1), np.mean([np.interp(grid, *curve) for curve in curves], 0)])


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
                _SHOWN[name]: diagnostics(labels, outputs[name], calls[name][rows], sought[0]) for name in arms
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
