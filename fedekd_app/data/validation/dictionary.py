"""Holding a site's numbers to the task's units and ranges, or to the other sites' numbers."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fedekd_app.config.sections import Task
from fedekd_app.data.questions import Question
from fedekd_app.data.validation.analytes import Conversion, measured_in, nearest_factor, quantity_named
from fedekd_app.data.validation.outliers import Distribution

_FEWEST_TO_JUDGE = 8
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
        return f"{self.low:.3g}" + f" to {self.high:.3g}" * (self.low < self.high)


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
    if own.low <= other.median <= own.high or other.low <= own.median <= other.high or times < 1.4:
        return None
    steady = min(own.low, other.low) > 0 and max(own.high / own.low, other.high / other.low) < 1.15
    if quantity := quantity_named(name) or (quantity_named("temperature") if steady else None):
        for first, second in itertools.permutations(quantity.units, 2):
            conversion = quantity.conversion(first, second)
            plausible = quantity.usual[0] <= quantity.conversion(second)(other.median) <= quantity.usual[1]
            if plausible and abs(conversion(own.median) / other.median - 1) < 0.2:
                return conversion, f"{first}, not {second}"
    factor, miss = nearest_factor(ratio, own)
    if apart or (times > 6 and miss < 1.3):
        return Conversion(factor if miss < 1.3 else 1), "another unit"
    return None


def _unit_question(name: str, own: Usual, where: str, found: tuple[Conversion, str] | None) -> Question:
    found = found or (Conversion(1), "another unit")
    seen = f"Column {name!r} is mostly {own} here, and {where}. Is it in {found[1]}?"
    if found[0].times == 1:
        return Question(f"{name}: units", f"{seen} No usual factor fits: if so, give one in the site's units.")
    return Question(f"{name}: units", seen, {"units": {name: found[0].setting()}})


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


def between_sites(name: str, columns: Mapping[str, Distribution]) -> Iterator[tuple[str, Question]]:
    """Each site that is unlike the one with which most sites agree."""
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
