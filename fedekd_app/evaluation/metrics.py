"""The metrics. Outputs are logits, or regression predictions in the target's units.

Each also says how much every sample moves it, which a Δ's interval needs and libraries do not give.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fedekd_app.evaluation import concordance, hazards

if TYPE_CHECKING:
    from fedekd_app.tasks.classes import ClassTask
    from fedekd_app.tasks.survival import Survival
    from fedekd_app.tasks.task import Task

_MOST_GRADES = 20
_TINY = 1e-12
_NO_MIXED_FOLD = "no fold has test samples of two classes"


class UndefinedError(Exception):
    """These labels cannot give this metric. The text says why."""


@dataclass(frozen=True)
class Labels:
    """A split's labels, with each sample's weight, patient and fold where it has them."""

    task: Task
    targets: np.ndarray
    weights: np.ndarray | None = None
    patients: np.ndarray | None = None
    #: Under cross-validation, which fold's model scored each sample, from 0. None where one model scored them all.
    folds: np.ndarray | None = None

    @property
    def horizons(self) -> tuple[float, ...]:
        return cast("Survival", self.task).horizons

    @property
    def shares(self) -> np.ndarray:
        weights = np.ones(len(self.targets)) if self.weights is None else self.weights
        return np.asarray(weights / weights.sum())

    @property
    def classes(self) -> np.ndarray:
        return self.targets.ravel().astype(np.int64)

    @property
    def units(self) -> np.ndarray:
        """Each sample's patient, numbered from 0. A sample with none is its own."""
        return (
            np.arange(len(self.targets)) if self.patients is None else np.unique(self.patients, return_inverse=True)[1]
        )

    def __getitem__(self, rows: np.ndarray) -> Labels:
        columns = (None if column is None else column[rows] for column in (self.weights, self.patients, self.folds))
        return Labels(self.task, self.targets[rows], *columns)

    @property
    def class_task(self) -> ClassTask:
        return cast("ClassTask", self.task)

    def of_class(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.class_task.presence(self.targets, index)

    def called(self, calls: np.ndarray, index: int) -> np.ndarray:
        """Whether this class was called, among the samples where it is known."""
        return np.compress(self.of_class(index)[0], self.class_task.presence(calls, index)[1])


class Measured(NamedTuple):
    value: float
    #: How far each sample pulls the value from where the others put it. These sum to zero.
    influence: np.ndarray
    #: Each sample's own mark, such as its loss, and the value's change for a unit change in that mark.
    marks: np.ndarray
    leverage: np.ndarray


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def probabilities(logits: np.ndarray) -> np.ndarray:
    scaled = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    return np.asarray(scaled / scaled.sum(1, keepdims=True))


def label_probabilities(log_odds: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds.astype(np.float64))))


def class_log_odds(logits: np.ndarray) -> np.ndarray:
    """Of each class against the rest. Unlike probabilities, they stay apart where a model is very sure."""
    padded = np.pad(logits.astype(np.float64), ((0, 0), (1, 1)), constant_values=-np.inf)
    before, after = (np.logaddexp.accumulate(side, 1)[:, :-2] for side in (padded, padded[:, ::-1]))
    return np.asarray(logits - np.logaddexp(before, after[:, ::-1]))


Measure = Callable[[Labels, np.ndarray], Measured]


def _averaged_over_labels(measure: Measure) -> Measure:
    """Under multi-label, the mean of a metric for two classes over the labels that can give it."""

    @wraps(measure)
    def averaged(labels: Labels, outputs: np.ndarray) -> Measured:
        if labels.task.exclusive:
            return measure(labels, outputs)
        values, (influence, marks, leverage) = [], np.zeros((3, len(outputs)))
        for known, own, logits in labels.class_task.questions(labels, outputs):
            with suppress(UndefinedError):
                if known.any():
                    part = measure(own, logits)
                    values.append(part.value)
                    influence[known] += part.influence
                    marks[known] += part.marks * part.leverage
                    leverage[known] += part.leverage
        if not values:
            raise UndefinedError("no label is known to be present in some test samples and absent in others")
        marks /= np.maximum(leverage, _TINY)
        return Measured(float(np.mean(values)), influence / len(values), marks, leverage / len(values))

    return averaged


def _mean(labels: Labels, marks: np.ndarray) -> Measured:
    value = float(np.average(marks, weights=labels.weights))
    return Measured(value, labels.shares * (marks - value), marks, labels.shares)


def _hits(labels: Labels, outputs: np.ndarray) -> np.ndarray:
    return np.asarray(outputs.argmax(1) == labels.classes, dtype=np.float64)


def _errors(labels: Labels, outputs: np.ndarray) -> np.ndarray:
    return np.asarray(outputs.astype(np.float64) - labels.targets.reshape(outputs.shape))


@_averaged_over_labels
def accuracy(labels: Labels, outputs: np.ndarray) -> Measured:
    return _mean(labels, _hits(labels, outputs))


@_averaged_over_labels
def balanced_accuracy(labels: Labels, outputs: np.ndarray) -> Measured:
    """The mean sensitivity over the classes that are present."""
    group, hits = np.unique(labels.classes, return_inverse=True)[1], _hits(labels, outputs)
    sizes = np.bincount(group, labels.shares)
    sensitivity = np.bincount(group, labels.shares * hits) / sizes
    leverage = labels.shares / sizes[group] / len(sizes)
    return Measured(float(sensitivity.mean()), leverage * (hits - sensitivity[group]), hits, leverage)


@_averaged_over_labels
def log_loss(labels: Labels, outputs: np.ndarray) -> Measured:
    return _mean(labels, -log_probabilities(outputs)[np.arange(len(outputs)), labels.classes])


def binary_auroc(positive: np.ndarray, scores: np.ndarray, labels: Labels) -> Measured:
    """By DeLong's placements: a sample's mark is the share of the other class that it is rightly ranked against.

    Two folds' models score on different scales, so samples are ranked within their fold, and the area is the mean over
    the folds that hold both classes (Forman and Scholz, 2010). Influence is measured from that mean, since a fold's
    only positive sample would show none against its own fold's.
    """
    fold, shares = np.zeros(len(scores), np.int64) if labels.folds is None else labels.folds, labels.shares
    cell = 2 * fold + positive
    totals = np.bincount(cell, shares, 2 * fold.max() + 2)
    mixed = (totals[::2] > 0) & (totals[1::2] > 0)
    if not mixed.any():
        raise UndefinedError(_NO_MIXED_FOLD)
    weights = mixed[fold] * shares / np.maximum(totals[cell], _TINY)
    level = np.unique(fold * len(scores) + np.unique(scores, return_inverse=True)[1], return_inverse=True)[1]
    positives, negatives = np.bincount(level, weights * positive), np.bincount(level, weights * ~positive)
    earlier = (mixed.cumsum() - mixed)[fold]  # each class weighs 1 in each fold
    below, above = negatives.cumsum() - negatives / 2, 1 - positives.cumsum() + positives / 2
    marks, leverage = np.where(positive, below[level] - earlier, above[level] + earlier), weights / mixed.sum()
    value = round(float(leverage @ (marks * positive)), 14)
    return Measured(value, leverage * (marks - value), marks, leverage)


@_averaged_over_labels
def auroc(labels: Labels, outputs: np.ndarray) -> Measured:
    """The mean over the classes that are present, each against the rest."""
    present, odds, parts = np.unique(labels.classes), class_log_odds(outputs), []
    if len(present) < 2:
        raise UndefinedError("the test split holds a single class")
    for index in present[1:] if outputs.shape[1] == 2 else present:  # two classes have one area
        with suppress(UndefinedError):
            parts.append(binary_auroc(labels.classes == index, odds[:, index], labels))
    if not parts:
        raise UndefinedError(_NO_MIXED_FOLD)
    value, influence, marks, leverage = (np.array(column) for column in zip(*parts, strict=True))
    marks = (marks * leverage).sum(0) / np.maximum(leverage.sum(0), _TINY)
    return Measured(float(value.mean()), influence.mean(0), marks, leverage.mean(0))


def kappa(labels: Labels, outputs: np.ndarray) -> Measured:
    """Cohen's κ: plain for classes, and quadratic for a regression on grades, whose predictions are rounded."""
    truth = np.rint(labels.targets.ravel())
    if not np.ptp(truth):
        raise UndefinedError("the test split holds a single class or grade")
    if regression := not labels.task.has_classes:
        if np.ptp(truth) >= _MOST_GRADES or not np.allclose(truth, labels.targets.ravel(), atol=1e-3):
            raise UndefinedError(f"the target is not one of at most {_MOST_GRADES} whole-numbered grades")
        called = np.rint(outputs.ravel()).clip(truth.min(), truth.max())
    else:
        called = outputs.argmax(1)
    levels, codes = np.unique(np.stack([truth, called]), return_inverse=True)
    rows, columns, shares = *codes.reshape(2, -1), labels.shares
    cost = (levels[:, None] - levels) ** 2 if regression else 1 - np.eye(len(levels))
    by_row = (cost @ np.bincount(columns, shares, len(levels)))[rows]
    by_column = (np.bincount(rows, shares, len(levels)) @ cost)[columns]
    marks = cost[rows, columns]
    observed, by_chance = shares @ marks, shares @ by_row
    pull = (marks - observed) - observed / by_chance * (by_row + by_column - 2 * by_chance)
    return Measured(round(float(1 - observed / by_chance), 14), -shares * pull / by_chance, marks, shares / by_chance)


def rmse(labels: Labels, outputs: np.ndarray) -> Measured:
    squared = _mean(labels, np.square(_errors(labels, outputs)).mean(1))
    slope = 0.5 / max(value := float(np.sqrt(squared.value)), _TINY)
    return Measured(value, slope * squared.influence, squared.marks, slope * squared.leverage)


def mae(labels: Labels, outputs: np.ndarray) -> Measured:
    return _mean(labels, np.abs(_errors(labels, outputs)).mean(1))


def harrell_c(labels: Labels, risk: np.ndarray) -> Measured:
    return _concordance(labels, risk, np.ones(len(risk)))


def uno_c(labels: Labels, risk: np.ndarray) -> Measured:
    """Of the events up to the last horizon, weighted so that censoring does not bear on it (Uno et al., 2011)."""
    happened, weights = hazards.known_by(labels.targets, labels.horizons[-1])
    return _concordance(labels, risk, happened * weights**2)


def _concordance(labels: Labels, risk: np.ndarray, weights: np.ndarray) -> Measured:
    """Two folds' models score on different scales, so a pair lies within a fold."""
    folds = np.zeros(len(risk)) if labels.folds is None else labels.folds
    found, shares = np.zeros((2, len(risk))), labels.shares
    for rows in (folds == fold for fold in np.unique(folds)):
        found[:, rows] = concordance.pairs(labels.targets[rows], risk[rows, 0], (shares * weights)[rows], shares[rows])
    right, judged = found
    if not judged.any():
        raise UndefinedError("no test patient is known to have had the event before another")
    value, leverage = round(float(right.sum() / judged.sum()), 12), 2 * judged / judged.sum()
    marks = right / np.where(judged > 0, judged, 1)
    return Measured(value, leverage * (marks - value), marks, leverage)


def brier(labels: Labels, log_hazards: np.ndarray) -> Measured:
    """Of log cumulative hazards, as a mean over the horizons that can give it."""
    columns = list(zip(log_hazards.T, labels.horizons, strict=True))
    errors = [
        hazards.squared_errors(labels.targets, *one) for one in columns if not hazards.unknown(labels.targets, *one)
    ]
    if not errors:
        raise UndefinedError(hazards.unknown(labels.targets, *columns[0]))
    return _mean(labels, np.mean(errors, 0))


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    measure: Measure
    #: 1 where higher is better, and -1 where lower is.
    sign: int = 1
    #: Whether it is shown in percent, and its Δ in points.
    percent: bool = False
    #: The least by which a sample's mark can change, where marks are counts of mistakes.
    step: float = 0.0
    #: The power at which sites' scores average to the score over all their samples, where one does.
    pooling_power: int | None = None
    #: Whether it measures the outputs with the site's baseline added.
    with_baseline: bool = False

    @property
    def key(self) -> str:
        """Its name in a stored file."""
        return self.name.replace("-", "_")

    def of(self, labels: Labels, outputs: np.ndarray) -> float | None:
        try:
            return self.measure(labels, outputs).value
        except UndefinedError:
            return None


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", accuracy, percent=True, step=1, pooling_power=1),
        Metric("balanced-accuracy", "balanced accuracy", balanced_accuracy, percent=True, step=1),
        Metric("auroc", "AUROC", auroc),
        Metric("log-loss", "log loss", log_loss, sign=-1, pooling_power=1),
        Metric("kappa", "κ", kappa, step=1),
        Metric("rmse", "RMSE", rmse, sign=-1, pooling_power=2),
        Metric("mae", "MAE", mae, sign=-1, pooling_power=1),
        Metric("harrell-c", "Harrell's C", harrell_c),
        Metric("uno-c", "Uno's C", uno_c),
        Metric("brier", "Brier score", brier, sign=-1, pooling_power=1, with_baseline=True),
    )
}
