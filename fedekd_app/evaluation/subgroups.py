"""Who gains: Δ in each group of a site's test patients, and the sums from which the sites' groups are combined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedekd_app.config.groups import levels_of
from fedekd_app.evaluation.intervals import Difference, compare
from fedekd_app.evaluation.metrics import METRICS, Labels, Metric
from fedekd_app.evaluation.operating_point import as_scored
from fedekd_app.evaluation.results import GroupResult, Measurement
from fedekd_app.evaluation.scored import Scored
from fedekd_app.evaluation.suppression import FEWEST_SHOWN, TELL_CLASS_SIZES, has_small_class, withheld

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

#: The key of the sums among the tensors of a closing reply.
BY_GROUP = "by-group"
_ARMS: Sequence[str] = ("final", "alone")
_MOST_GROUPS = 50
_MOST_NUMBERS_UNBANDED = 12

#: A group's column, and its level there, which is "" for no value.
Group = tuple[str, str]


class _Sums(NamedTuple):
    """A metric such as AUROC is no mean over patients, so each site measures its own, and weighs in by its patients."""

    sites: float = 0
    patients: float = 0
    alone: float = 0
    delta: float = 0
    error: float = 0
    reach: float = 0


@dataclass(frozen=True)
class Subgroups:
    """One site's."""

    task: Task
    labels: Labels
    #: The "final" and any "alone" outputs, as the task's metric takes them.
    arms: Mapping[str, np.ndarray]
    #: By column, each sample's level.
    columns: Mapping[str, np.ndarray]
    _measured: dict[bytes, Measurement] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, task: Task, test: Scored) -> Subgroups:
        metric = METRICS[task.metric]
        arms = {arm: as_scored(task, metric, test.outputs, arm) for arm in _ARMS if arm in test.outputs}
        columns = {
            name: np.array(values, object) if name in task.groups else _in_thirds(values)
            for name, values in test.groups.items()
        }
        return cls(task, test.labels, arms, columns)

    def results(self) -> list[GroupResult]:
        """For the site itself, so none is withheld."""
        measured = {(name, level): self.measure(self.columns[name] == level) for name, level in self._commonest()}
        return _judged(METRICS[self.task.metric], measured)

    def _commonest(self) -> Iterator[Group]:
        for name, column in self.columns.items():
            found = [level for level, _ in Counter(column).most_common(_MOST_GROUPS)]
            order = levels_of(given) if (given := self.task.groups.get(name)) else sorted({*found} - {""}, key=_order)
            yield from ((name, level) for level in (*order, "") if level in found)

    def _patients(self, rows: np.ndarray) -> int:
        return int(self.labels[rows].units.max(initial=-1)) + 1

    def measure(self, rows: np.ndarray) -> Measurement:
        if (key := rows.tobytes()) not in self._measured:
            self._measured[key] = self._measure(rows)
        return self._measured[key]

    def _measure(self, rows: np.ndarray) -> Measurement:
        metric, labels, arms = METRICS[self.task.metric], self.labels[rows], [own[rows] for own in self.arms.values()]
        score, alone, *_ = *(metric.of(labels, own) for own in arms), None
        difference = None if score is None or alone is None else compare(metric, labels, *arms)
        return Measurement(int(labels.units.max()) + 1, score, alone, difference)

    def sums(self, *, exposed: bool, smallest: int = FEWEST_SHOWN, independent: bool = True) -> np.ndarray:
        """The site's part, a row for each of `declared`. An `exposed` one has zeros for what would give a few away."""
        parts, shown, power = dict[Group, _Sums](), list[np.ndarray](), 2 if independent else 1
        for name in sorted(self.task.groups.keys() & self.columns.keys()):
            column = self.columns[name].copy()
            # Left out, these few would be the difference between the site and its groups.
            if self._patients(blank := column == "") < smallest and not blank.all():
                column[blank] = Counter(column[~blank]).most_common(1)[0][0]
            found = {level: self.measure(column == level) for level in sorted(set(column))}
            if exposed:
                hidden = self._hidden(column, found, smallest)
                codes = np.unique(np.where(np.isin(column, [*hidden]), "\n", column), return_inverse=True)[1]
                if any(self._differ_by_few(codes, other, smallest) for other in shown):
                    continue
                shown.append(codes)
                found = {level: own for level, own in found.items() if level not in hidden}
            for level, (count, _, alone, own, _) in found.items():
                if own and alone is not None:
                    spread = (count * own.standard_error) ** power, (count * own.reach) ** power
                    parts[name, level] = _Sums(1, count, count * alone, count * own.delta, *spread)
        return np.array([parts.get(group, _Sums()) for group in declared(self.task)], float)

    def _hidden(self, column: np.ndarray, found: Mapping[str, Measurement], smallest: int) -> set[str]:
        """A group whose figures would tell the size of a small class in it counts as small itself."""

        def tells(level: str) -> bool:
            telling = self.task.metric in (*TELL_CLASS_SIZES, "accuracy")
            return telling and has_small_class(self.labels[column == level], self.task.outputs)

        small = {level for level, own in found.items() if own.patients < smallest or not own.difference or tells(level)}
        return withheld({level: 1 if level in small else own.patients for level, own in found.items()})

    def _differ_by_few(self, first: np.ndarray, second: np.ndarray, smallest: int) -> bool:
        """Whether some levels of one column hold the same patients as some of another's, but for a few."""
        shared = np.zeros((first.max() + 1, second.max() + 1))
        np.add.at(shared, tuple(np.unique([first, second, self.labels.units], axis=1)[:2]), 1)
        inside = np.array(list(product((0, 1), repeat=len(shared)))) @ shared
        apart = np.minimum(inside, shared.sum(0) - inside).sum(1)
        return bool(((apart > 0) & (apart < smallest)).any())


def declared(task: Task) -> list[Group]:
    """They follow from the plan alone, so no site's spelling of a level ever travels."""
    return [(name, level) for name in sorted(task.groups) for level in (*levels_of(task.groups[name]), "")]


def count_of_sums(task: Task) -> int:
    return len(declared(task)) * len(_Sums._fields)


def combined(task: Task, totals: np.ndarray, *, independent: bool = True) -> list[GroupResult]:
    """From the total of the sites' `sums`. Sites that share test samples are taken to err together."""
    measured, root = dict[Group, Measurement](), 0.5 if independent else 1
    for group, row in zip(declared(task), totals.reshape(-1, len(_Sums._fields)).tolist(), strict=True):
        sums = _Sums(*row)
        if sums.patients >= 1 and sums.sites >= 1:
            count = round(sums.patients / (1 if independent else sums.sites))
            alone, delta = sums.alone / sums.patients, sums.delta / sums.patients
            error, reach = (abs(total) ** root / sums.patients for total in (sums.error, sums.reach))
            difference = Difference(delta, error, reach, count)
            measured[group] = Measurement(count, alone + delta, alone, difference, round(sums.sites))
        elif group[1]:
            measured[group] = Measurement(0)
    for name in task.groups:
        counts = {level: own.patients for (column, level), own in measured.items() if column == name}
        measured |= {(name, level): Measurement(0) for level in withheld(counts)}
    return _judged(METRICS[task.metric], measured)


def _judged(metric: Metric, measured: Mapping[Group, Measurement]) -> list[GroupResult]:
    """The intervals hold together 95 times in 100, however many groups there are."""
    comparisons = sum(bool(own.difference and own.difference.interval) for own in measured.values())
    return [GroupResult.of(metric, *group, own, comparisons) for group, own in measured.items()]


def bands(numbers: np.ndarray, cuts: Sequence[str | float]) -> np.ndarray:
    """Each number's band, or "" for NaN."""
    places = np.searchsorted(np.array(cuts, numbers.dtype), numbers, "right")
    return np.where(np.isnan(numbers), "", np.array(levels_of(cuts), object)[places])


def _order(level: str) -> tuple[bool, str]:
    return not level.startswith("under "), level


def _in_thirds(values: Sequence[str]) -> np.ndarray:
    """A column of many numbers, such as age. Any other stays as it is."""
    with suppress(ValueError):
        numbers = np.array([float(value.replace(",", ".") or "nan") for value in values])
        if len(set(known := numbers[np.isfinite(numbers)])) > _MOST_NUMBERS_UNBANDED:
            cuts = sorted({float(f"{cut:.3g}") for cut in np.quantile(known, [1 / 3, 2 / 3], method="lower")})
            return bands(numbers, cuts)
    return np.array(values, object)
