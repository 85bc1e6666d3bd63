"""Holding a site's numbers to the task's units and ranges, or to the other sites' numbers."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedekd_app.data.questions import Question
from fedekd_app.data.validation.analytes import CALENDAR_YEARS, Conversion, measured_in, nearest_factor, quantity_named
from fedekd_app.data.validation.outliers import Distribution
from fedekd_app.tasks.task import Task

_FEWEST_TO_JUDGE = 8
_LONGEST_SCALE = 12
_FAR = 10  # scales from the centre
_TENTH = 1.28  # deviations from a normal mean


class Usual(NamedTuple):
    """Where the middle four fifths of a column's values lie."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, column: Distribution) -> "Usual":
        return cls(*map(column.quantile, (0.1, 0.5, 0.9)))

    @classmethod
    def in_task(cls, task: Task, name: str) -> "Usual | None":
        if name not in task.scale:
            return None
        centre, scale = task.scale[name]
        if name in task.range and task.range[name][0] >= 0 < centre < 2 * scale:  # skewed, as a log-normal is
            variance = math.log1p((scale / centre) ** 2)
            return cls(*(centre * math.exp(z * variance**0.5 - variance / 2) for z in (-_TENTH, 0, _TENTH)))
        return cls(centre - _TENTH * scale, centre, centre + _TENTH * scale)

    def __str__(self) -> str:
        low, high = (f"{own:.0f}" if 100 <= abs(own) < 1e9 else f"{own:.3g}" for own in (self.low, self.high))
        return low + f" to {high}" * (self.low < self.high)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


def conversion_between(name: str, own: Usual, other: Usual, unit: str = "") -> tuple[Conversion, str] | None:
    """What would turn `own` into `other`, and in words, if they are too unlike for one unit. `unit` is the other's."""
    if min(own.median, other.median) <= 0:
        return None
    ratio, ours, theirs = other.median / own.median, measured_in(name, own.median), measured_in(name, other.median)
    apart = own.low > other.high or own.high < other.low
    if ours and (wanted := unit if unit in ours[0].units else theirs and theirs[1]) and wanted != ours[1]:
        conversion = ours[0].conversion(ours[1], wanted)
        left = other.median / conversion(own.median)
        if max(left, 1 / left) < max(ratio, 1 / ratio):
            return conversion, f"{ours[1]}, not {wanted}"
    times = max(ratio, 1 / ratio)
    if own.holds(other.median) or other.holds(own.median) or times < 1.4:
        return None
    steady = min(own.low, other.low) > 0 and max(own.high / own.low, other.high / other.low) < 1.15
    if quantity := quantity_named(name) or (quantity_named("temperature") if steady else None):
        for first, second in itertools.permutations(quantity.units, 2):
            conversion = quantity.conversion(first, second)
            plausible = quantity.usual[0] <= quantity.conversion(second)(other.median) <= quantity.usual[1]
            if plausible and abs(conversion(own.median) / other.median - 1) < 0.2:
                return conversion, f"{first}, not {second}"
    if not apart and times < 6:
        return None
    factor, miss = nearest_factor(name, ratio, own)
    fits = miss < 1.3 or (miss < 2 and times > 6 and other.holds(own.median * factor))
    return Conversion(factor if fits else 1), "another unit"


def _unit_question(name: str, own: Usual, where: str, found: tuple[Conversion, str] | None) -> Question:
    key, seen = f"{name}: units", f"Column {name!r} is mostly {own} here, and {where}."
    if CALENDAR_YEARS[0] < own.low and own.high < CALENDAR_YEARS[1]:
        return Question(key, f"{seen} Are these calendar years, as of birth, which no factor converts?", drop=name)
    if not found or found[0].times == 1:
        doubt = "No usual factor fits, though the site's units can give any. Is it another thing here?"
        return Question(key, f"{seen} {doubt}", drop=name)
    return Question(key, f"{seen} Is it in {found[1]}?", {"units": {name: found[0].setting()}})


def outside_the_task(task: Task, name: str, column: Distribution) -> Iterator[Question]:
    if not len(column):
        return
    own, usual, unit = Usual.of(column), Usual.in_task(task, name), task.units.get(name, "")
    if name not in task.range:
        if usual and abs(own.median - usual.median) > _FAR * task.scale[name][1]:
            where = f"the task's scale has it near {usual.median:g}"
            yield _unit_question(name, own, where, conversion_between(name, own, usual))
        return
    low, high = task.range[name]
    expected = f"the task has it from {low:g} to {high:g} {unit}".strip()
    outside = column[(column.values < low) | (column.values > high)]
    found = None
    if usual and len(column) >= _FEWEST_TO_JUDGE:
        found, expected = conversion_between(name, own, usual, unit), f"{expected}, near {usual.median:g}"
    elif (known := measured_in(name, own.median)) and unit in known[0].units and unit != known[1]:
        found = known[0].conversion(known[1], unit), f"{known[1]}, not {unit}"
    if found or (len(outside) > len(column) / 2 and len(outside.values) > 1):
        yield _unit_question(name, own, expected, found)
    elif len(outside):
        seen = f"Column {name!r} has {outside} in {len(outside)} of {len(column)} rows, and {expected}."
        yield Question(f"{name}: range", f"{seen} Are those no measurements?", {"missing": {name: outside.texts}})


def _shifted_scales(name: str, columns: Mapping[str, Distribution]) -> Iterator[tuple[str, Question]]:
    """A score that some sites count from 0 and others from 1. Chance would not keep each from the other's end."""
    scales = {
        site: own
        for site, own in columns.items()
        if 2 < len(own.values) <= _LONGEST_SCALE and own.values[0] in (0, 1) and (np.diff(own.values) == 1).all()
    }
    starts = [[site for site, own in scales.items() if own.values[0] == start] for start in (0, 1)]
    if not all(starts) or len({len(own.values) for own in scales.values()}) > 1:
        return
    low, high = (Distribution.pooled([scales[site] for site in own]) for own in starts)
    if min(low.counts[0] / len(low) * len(high), high.counts[-1] / len(high) * len(low)) < _FEWEST_TO_JUDGE:
        return
    odd = len(starts[1]) <= len(starts[0])
    usual = starts[not odd][0]
    for site in starts[odd]:
        seen = f"Column {name!r} runs from {scales[site]} here, and from {scales[usual]} at {usual}."
        guess = {"units": {name: {"subtract" if odd else "add": 1}}}
        yield site, Question(f"{name}: units", f"{seen} Is it the same scale, counted from {odd:d}?", guess)


def between_sites(name: str, columns: Mapping[str, Distribution]) -> Iterator[tuple[str, Question]]:
    """Each site that is unlike the one with which most sites agree."""
    if shifted := list(_shifted_scales(name, columns)):
        yield from shifted
        return
    usual = {site: Usual.of(column) for site, column in columns.items() if len(column) >= _FEWEST_TO_JUDGE}
    tried = sorted(usual, key=lambda site: usual[site].median)[:: len(usual) // 20 + 1]
    unlike = {
        other: {site: found for site, own in usual.items() if (found := conversion_between(name, own, usual[other]))}
        for other in usual
        if other in tried and usual[other].median
    }
    if not unlike:
        return
    reference = min(unlike, key=lambda site: len(unlike[site]))
    for site, own in usual.items():
        if site in unlike[reference]:
            yield site, _unit_question(name, own, f"{usual[reference]} at {reference}", unlike[reference][site])
        elif not columns[site].values.any() and usual[reference].low > 0:
            seen = f"Column {name!r} is always 0 here, and mostly {usual[reference]} at {reference}."
            yield site, Question(f"{name}: 0", f"{seen} Is 0 a code for no value?", {"missing": {name: ["0"]}})
