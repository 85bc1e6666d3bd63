"""Values in a numeric column that are no measurement, or are in another unit than the rest."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedekd_app.data.questions import Question
from fedekd_app.data.text import words
from fedekd_app.data.validation.analytes import Conversion, Quantity, measured_in, nearest_factor

#: What registries and statistics packages write for "not known", "not asked" and "refused".
CODES = np.array(
    [-1, -2, -3, -4, -5, -6, -7, -8, -9, 99.9, 999.9, 9999.9, 99.99, 999.99, -99.9, -999.9, -1000]
    + [
        sign * code
        for digits in range(2, 10)
        for code in (10**digits - 1, 10**digits - 2, 10**digits - 3, *(int(digit * digits) for digit in "678"))
        for sign in (1, -1)
    ]
)
#: In such a column a few small negative numbers are real.
_A_CHANGE = re.compile(r"\b(loss|gain|change|diff|difference|delta|excess|balance)\b")
_FEWEST_TO_JUDGE = 4
_MANY_VALUES = 10
_FEWEST_IN_A_CLUSTER = 3
_FEWEST_IN_A_SPIKE = 5
_FAR = 10  # widths of the other values' range
_NEAR = 1.5  # the ratio of two medians that may still be one population's


@dataclass(frozen=True)
class Distribution:
    """A column's distinct values in order, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Distribution":
        ordered = np.sort(numbers)
        ordered = ordered[: np.searchsorted(ordered, np.nan)]
        starts = np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))
        return cls(ordered[starts], np.diff(starts, append=len(ordered)))

    @classmethod
    def pooled(cls, parts: Sequence["Distribution"]) -> "Distribution":
        return cls.of(np.concatenate([np.repeat(own.values, own.counts) for own in parts])) if parts[1:] else parts[0]

    def __getitem__(self, kept: np.ndarray | slice) -> "Distribution":
        return Distribution(self.values[kept], self.counts[kept])

    @cached_property
    def _ranks(self) -> np.ndarray:
        return self.counts.cumsum()

    def __len__(self) -> int:
        return int(self._ranks[-1]) if len(self.values) else 0

    def quantile(self, share: float) -> float:
        return float(self.values[np.searchsorted(self._ranks, share * len(self))])

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    @property
    def width(self) -> float:
        return float(self.values[-1] - self.values[0])

    @property
    def log_spread(self) -> float:
        return float(np.log(self.quantile(0.75) / self.quantile(0.25)))

    @property
    def texts(self) -> list[str]:
        return [f"{value:.15g}" for value in self.values]

    def __str__(self) -> str:
        return f"{self.values[0]:.6g}" + f" to {self.values[-1]:.6g}" * (len(self.values) > 1)


def odd_values(name: str, column: Distribution) -> Iterator[Question]:
    coded = missing_codes(column)
    if _A_CHANGE.search(words(name)):
        coded &= (column.values >= 0) | (column.values <= -99)
    if 0 in column.values and _impossible_zero(name, column[~coded]):
        coded |= column.values == 0
    for text, count in zip(column[coded].texts, column.counts[coded], strict=True):
        seen = f"Column {name!r} has {text} in {count} of {len(column)} rows, and otherwise {column[~coded]}."
        yield Question(f"{name}: {text}", f"{seen} Is {text} a code for no value?", {"missing": {name: [text]}})
    rest = column[~coded] if coded.any() else column
    if len(rest.values) >= _MANY_VALUES and (question := _second_cluster(name, rest)):
        yield question


def missing_codes(column: Distribution) -> np.ndarray:
    """Which values are usual codes that lie well apart from the others, or are far commoner than their neighbours."""
    values, counts = column.values, column.counts
    usual = np.zeros(len(values), bool)
    places = np.searchsorted(values, CODES).clip(max=len(values) - 1)
    usual[places[values[places] == CODES] if len(values) else []] = True
    if len(values) > 1 and values[-1] == 9 and values[-2] <= 5 and counts[-1] >= max(3, len(column) / 50):
        usual[-1] = (values == values.round()).all()
    found = np.zeros(len(values), bool)
    if not usual.any() or len(others := column[~usual]) < _FEWEST_TO_JUDGE:
        return found
    low, high, reach = others.values[0], others.values[-1], max(others.width, 10)
    for place in np.flatnonzero(usual):
        code, at = values[place], np.searchsorted(others.values, values[place])
        near = others[max(at - 5, 0) : at + 5]
        times = counts[place] / near.counts.max() * (counts[place] >= _FEWEST_IN_A_SPIKE)
        detached = code > high + 3 * near.width / max(len(near.values) - 1, 1)
        scale = code < 0 <= low and (high >= 10 or -1 not in values) and (values < 0).sum() <= _FEWEST_TO_JUDGE
        found[place] = (
            code == 9
            or code > high + reach
            or code < min(low - reach, 0)
            or scale
            or (times >= 2 and detached and set(f"{code:g}") <= set("9."))
            or (times >= 5 and abs(code) >= 999 and len(others.values) >= _MANY_VALUES)
            or (times >= 4 and code == 99 and high > 110 and counts[place] >= 2 * _FEWEST_IN_A_SPIKE)
        )
    return found


def _impossible_zero(name: str, column: Distribution) -> bool:
    """As for a blood pressure, where some files write 0 for a blank."""
    if len(column.values) <= _MANY_VALUES or column.values[0] != 0:
        return False
    others = column[1:]
    if known := measured_in(name, others.median):
        return known[0].plausible[0] > 0
    gap = others.quantile(0.01) > 1.5 * (others.quantile(0.75) - others.quantile(0.25))
    return len(others) >= 2 * _MANY_VALUES and gap and others.values[0] > 3 * np.median(np.diff(others.values))


def _second_cluster(name: str, column: Distribution) -> Question | None:
    known = measured_in(name, column.median)
    if not (cut := (known and _beyond_limits(column, *known)) or _gulf(column)):
        return None
    lower, upper = column[:cut], column[cut:]
    odd, most = (lower, upper) if lower.values[-1] < column.median else (upper, lower)
    seen = f"Column {name!r} is mostly {most}, but {len(odd)} of {len(column)} rows have {odd}."
    if found := _other_unit(name, odd, most, known):
        between = _round_between(lower.values[-1], upper.values[0])
        setting = found[0].setting(**{"below" if odd is lower else "above": between})
        return Question(f"{name}: outliers", f"{seen} Are those in {found[1]}?", {"units": {name: setting}})
    return Question(f"{name}: outliers", f"{seen} Are those no measurements?", {"missing": {name: odd.texts}})


def _beyond_limits(column: Distribution, quantity: Quantity, unit: str) -> int:
    """Where to cut off what no patient can have: at the widest gap between it and the median."""
    (low, high), values = quantity.limits(unit), column.values
    first, middle = np.searchsorted(values, [low, column.median])
    last = np.searchsorted(values, high, "right")
    if first and values[first - 1] <= 0:
        return int(first)
    start, end = (middle, last) if last < len(values) else (first - 1, middle) if first else (0, 0)
    return int(start + 1 + np.diff(np.log(values[start : end + 1])).argmax()) if start < end else 0


def _gulf(column: Distribution) -> int:
    """Where the values fall in two parts, further apart than skew explains; or 0."""
    values = column.values
    if (zeros := int(values[0] == 0)) or values[0] > 0:
        ratios = np.diff(np.log(values[zeros:]))
        inner = ratios[_FEWEST_IN_A_CLUSTER - 1 : 1 - _FEWEST_IN_A_CLUSTER]
        cut = zeros + _FEWEST_IN_A_CLUSTER + int(inner.argmax())
        spread = max(column[zeros:cut].log_spread, column[cut:].log_spread)
        stepped = values[cut] - values[cut - 1] < 6 * np.diff(values).min()  # as a score's rare low values are
        if not stepped and inner.max() > max(
            2 * spread, np.log(_NEAR), 3 * np.median(ratios[max(cut - zeros - 6, 0) : cut + 4])
        ):
            return cut
    cut = 1 + int((gaps := np.diff(values)).argmax())
    odd, most = sorted((column[:cut], column[cut:]), key=lambda part: len(part.values))
    tight = len(odd) >= _FEWEST_IN_A_CLUSTER and odd.width < gaps.max() / 20
    skewed = most.values[-1] - most.median > 4 * (most.median - most.values[0])
    return cut if gaps.max() > (_FAR**2 if skewed else 2 if tight else _FAR) * most.width else 0


def _other_unit(
    name: str, odd: Distribution, most: Distribution, known: tuple[Quantity, str] | None
) -> tuple[Conversion, str] | None:
    """What would bring the odd values among the others."""
    if odd.values[-1] <= 0 or min(odd.median, most.median) <= 0:
        return None
    if known:
        quantity, unit = known
        options = [(quantity.conversion(own, unit), f"{own}, not {unit}") for own in quantity.units if own != unit]
    elif len(odd.values) >= _FEWEST_IN_A_CLUSTER:
        options = [(Conversion(nearest_factor(name, most.median / odd.median)[0]), "another unit")]
    else:
        return None
    low, high = min(most.quantile(0.25), most.median / _NEAR), max(most.quantile(0.75), most.median * _NEAR)
    return next((option for option in options if low <= option[0](odd.median) <= high), None)


def _round_between(low: float, high: float) -> float:
    middle = (low * high) ** 0.5
    return next(rounded for digits in range(1, 18) if low < (rounded := float(f"{middle:.{digits}g}")) < high)
