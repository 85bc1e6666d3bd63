"""What may leave a site of its findings: no count from 1 to 9, and no figures from which one could be worked out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from fedekd_app.evaluation.intervals import HARMED
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.storage.records import Diagnostics, GroupRecord, ModelRecord, PublicGroup, Scores, figure

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

FEWEST_SHOWN = 10
#: Each is a fraction over the classes' sizes, or the count of events, which its digits give away.
TELL_CLASS_SIZES = ("balanced-accuracy", "auroc", "kappa", "harrell-c", "uno-c", "brier")
#: These rest on no count of right and wrong calls.
UNCOUNTED = ("auroc", "log_loss", "rmse", "mae", "harrell_c", "uno_c", "brier")
_SMALL = range(1, FEWEST_SHOWN)
_FEWEST_LEFT_OPEN = 3  # values that a small count could still have, given every figure that is shown
_DIGITS, _ROUNDING = 2, 0.005 + 1e-9
_WITHHELD = f"it is withheld, since a count behind it is under {FEWEST_SHOWN}"


def is_small(count: int) -> bool:
    return 0 < count < FEWEST_SHOWN


def has_small_class(labels: Labels, classes: int) -> bool:
    if not labels.task.has_classes:
        return any(map(is_small, labels.task.counts(labels.targets)))
    marks = (labels.of_class(index)[1] for index in range(classes))
    return any(is_small(int(side.sum())) for present in marks for side in (present, ~present))


def blurred(metrics: Mapping[str, float]) -> dict[str, float]:
    """For a metric whose digits would tell a small class's size. Δ keeps two digits of its own, however small it is."""
    coarse = {key: round(value, _DIGITS) for key, value in metrics.items() if key.endswith("score")}
    coarse |= {key: float(f"{value:.2g}") for key, value in metrics.items() if key.startswith("delta-")}
    if {"score", "local-score"} <= metrics.keys():
        coarse["score"] = coarse["local-score"] + float(f"{metrics['score'] - metrics['local-score']:.2g}")
    return {**metrics, **coarse}


def withheld(counts: Mapping[str, int]) -> set[str]:
    """The small cells, and enough others that the total leaves each of them open.

    The others go by name, since "the next smallest" would itself be a bound.
    """
    hidden = {name for name, count in counts.items() if is_small(count)}
    for name in sorted(name for name, count in counts.items() if count >= FEWEST_SHOWN):
        if sum(counts[own] for own in hidden) >= FEWEST_SHOWN * len(hidden):
            break
        hidden.add(name)
    return hidden


@dataclass(frozen=True)
class _Row:
    """The samples with a class, or those without it, and how many of them were called wrongly."""

    size: int
    wrong: int

    @classmethod
    def both(cls, labels: Labels, calls: np.ndarray, index: int) -> tuple[Self, Self]:
        present = labels.of_class(index)[1]
        wrong = labels.called(calls, index) != present
        return cls(int(present.sum()), int(wrong[present].sum())), cls(
            int((~present).sum()), int(wrong[~present].sum())
        )

    @property
    def hidden(self) -> bool:
        return is_small(self.wrong) or is_small(self.size - self.wrong)

    @property
    def candidates(self) -> list[int]:
        """What a reader can take `wrong` to be. In a short row, to say which cell is small would tell its count."""
        if not self.hidden:
            return [self.wrong]
        if self.size < 2 * FEWEST_SHOWN - 1:
            return list(range(1, self.size))
        return [count if is_small(self.wrong) else self.size - count for count in _SMALL]

    @property
    def in_words(self) -> str:
        side = "wrong" if is_small(self.wrong) else "right"
        return f"1 to {_SMALL[-1]} of {self.size} {side}" if self.size >= 2 * FEWEST_SHOWN - 1 else ""


def public_scores(
    task: Task, scores: Scores, labels: Labels, outputs: np.ndarray, calls: np.ndarray, point: OperatingPoint
) -> Scores:
    """One predictor's, from those that `all_scores` gave for these samples."""
    values = {metric.key: figure(scores, metric.key) for metric in METRICS.values() if metric.key in scores}
    if is_small(len(outputs)):
        return _without(values, scores, values)
    if not task.has_classes:
        return _without(values, scores, values if has_small_class(labels, task.outputs) else ())
    rows = {name: _Row.both(labels, calls, index) for index, name in enumerate(task.classes)}
    rare = {name for name, both in rows.items() if any(is_small(row.size) for row in both)}
    rare |= set() if not task.exclusive else withheld({name: both[0].size for name, both in rows.items()})
    # Accuracy and its like are those of the likeliest class, whatever the threshold.
    if exact := not any(_has_small_cell(task, labels, own) for own in (calls, task.calls(outputs))):
        public, hidden = values, []
    else:
        public = {key: value and round(value, _DIGITS) for key, value in values.items()}
        hidden = [key for key in values if key not in UNCOUNTED] + ["auroc"] * bool(rare)
    # With more classes, one's false alarms are the others' misses, so a sum over the classes would give a cell away.
    linked = task.exclusive and task.outputs > 2
    whole = not (linked and _has_small_cell(task, labels, calls))
    classes, probabilities = {}, labels.class_task.chances(outputs)
    for index, (name, both) in enumerate(rows.items()):
        entry = scores["per_class"][name] | _calibration(labels, probabilities[:, index], index)
        shown = [] if name in rare else _shown(*both, whole=whole)
        if name not in rare and not linked and not _leaves_open(entry["auroc"], *both):
            shown, hidden = [key for key in shown if key != "auroc"], [*hidden, "auroc"]
        classes[name] = _public_class(entry, shown, both if whole else both[:1], exact=exact)
    if _bounds_mistakes(task, public["log_loss"], list(rows.values()), point):
        hidden.append("log_loss")
    return _without(public, scores, hidden) | {"per_class": classes}


def _without(values: Mapping[str, float | None], scores: Scores, keys: Iterable[str]) -> Scores:
    hidden = [key for key in keys if values.get(key) is not None]
    undefined = scores["undefined"] | dict.fromkeys(hidden, _WITHHELD)
    return cast(Scores, {**values, **dict.fromkeys(hidden), "undefined": undefined})


def _has_small_cell(task: Task, labels: Labels, calls: np.ndarray) -> bool:
    if not task.exclusive:
        return any(
            row.hidden or is_small(row.size) for at in range(task.outputs) for row in _Row.both(labels, calls, at)
        )
    return any(map(is_small, np.bincount(labels.classes * task.outputs + calls)))


def _calibration(labels: Labels, probabilities: np.ndarray, index: int) -> Diagnostics:
    """Calibration in the large."""
    known, present = labels.of_class(index)
    given, found = (
        float(f"{np.average(own, weights=labels.shares[known]):.2g}") if known.any() else None
        for own in (probabilities[known], present)
    )
    return {"mean_probability": given, "prevalence": found}


def _shown(present: _Row, absent: _Row, *, whole: bool) -> list[str]:
    shown = ["support", "auroc", "mean_probability", "prevalence", *["sensitivity"] * (not present.hidden)]
    if whole and not absent.hidden:
        shown += ["specificity", *["ppv", "npv"] * (not present.hidden)]
    return shown


def _public_class(entry: Diagnostics, shown: list[str], rows: Iterable[_Row], *, exact: bool) -> Diagnostics:
    keys = ("support", "auroc", "mean_probability", "prevalence", "sensitivity", "specificity", "ppv", "npv")
    public = cast(Diagnostics, {key: entry.get(key) if key in shown else None for key in keys})
    intervals = {key: ends for key, ends in entry["intervals"].items() if key in shown}
    if not exact and public["auroc"] is not None:
        public["auroc"] = round(public["auroc"], _DIGITS)
        intervals |= {key: [round(end, _DIGITS) for end in intervals[key]] for key in intervals.keys() & {"auroc"}}
    rates = zip(("sensitivity", "specificity"), rows, strict=False)
    return public | {
        "intervals": intervals,
        "roughly": {key: row.in_words for key, row in rates if shown and row.hidden and row.in_words},
        "undefined": {key: why for key, why in entry["undefined"].items() if key in shown}
        | {key: _WITHHELD for key in keys if key not in shown},
    }


def _leaves_open(auroc: float | None, present: _Row, absent: _Row) -> bool:
    """The ROC curve passes through the model's calls, so its area rules some counts out."""
    if auroc is None or not (present.hidden or absent.hidden):
        return True
    area, fits = round(auroc, _DIGITS), []
    for missed, alarms in product(present.candidates, absent.candidates):
        miss, alarm = missed / present.size, alarms / absent.size
        if (1 - miss) * (1 - alarm) - _ROUNDING <= area <= 1 - miss * alarm + _ROUNDING:
            fits.append((missed, alarms))
    left = ({fit[place] for fit in fits} for place, row in enumerate((present, absent)) if row.hidden)
    return all(len(counts) >= _FEWEST_LEFT_OPEN for counts in left)


def _bounds_mistakes(task: Task, loss: float | None, rows: list[tuple[_Row, _Row]], point: OperatingPoint) -> bool:
    """A mistake costs at least the loss at the threshold, so a very low loss would say that there were very few."""
    costs = []
    for index, (present, absent) in enumerate(rows):
        odds = point.cuts(task).get(index, 0.0)
        if not task.exclusive:
            costs.append((absent, np.logaddexp(0, odds)))
        elif task.outputs == 2:
            odds -= point.cuts(task).get(1 - index, 0.0)
        costs.append((present, np.logaddexp(0, -odds)))
    least = sum(cost * min(row.candidates, default=0) for row, cost in costs)
    open_to = (len(_SMALL) - 1) * max((cost for row, cost in costs if row.hidden), default=0)
    return loss is not None and bool(open_to and loss * sum(row.size for row, _ in costs) < least + open_to)


def made_public(model: ModelRecord) -> ModelRecord:
    """The scores and groups of a model.json before version 3, less all that could give a small count away."""
    return {
        "scores": {
            arm: cast(Scores, {key: (x := figure(own, key)) and float(f"{x:.2g}") for key in UNCOUNTED if key in own})
            for arm, own in model["scores"].items()
        },
        "groups": {},
    }


def public_groups(
    groups: Mapping[str, GroupRecord], samples: int, metric: str, scores: Scores
) -> dict[str, PublicGroup]:
    """A small group's very name may point to a patient, so it is left out whole. `scores` are the site's public ones.

    A group's share of right calls is never shown, since the other groups' and the site's would give small counts away.
    """
    rest = samples - sum(group["samples"] for group in groups.values())
    hidden = withheld({value: group["patients"] for value, group in groups.items()} | {"\0the rarest values": rest})

    def sought(group: GroupRecord) -> Diagnostics:
        return group.get("sought", {}).get("final", {})

    def shown(key: str, value: float | None, group: GroupRecord) -> float | None:
        counts = sought(group).get("counts")
        common = counts and not any(is_small(counts[rate]) for rate in ("sensitivity", "specificity"))
        if value is None or key not in UNCOUNTED or scores.get(key) is None or (key == "auroc" and not common):
            return None
        return round(value, _DIGITS) if key in ("auroc", "log_loss") else value

    return {
        value: {
            "samples": group["samples"],
            "score": shown(METRICS[metric].key, group["score"], group),
            "auroc": shown("auroc", sought(group).get("auroc"), group),
            "harmed": group.get("verdict") == HARMED,
        }
        for value, group in groups.items()
        if value not in hidden
    }
