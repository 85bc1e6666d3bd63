"""From a column's texts to measurements: decimal marks, limits such as <0.01, marks for no value, and units."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pandas as pd

from fedekd_app.config.site import Conversion
from fedekd_app.data.text import folded, readings

_LIMIT = r"(?:[<>] ?=?|=[<>]|[≤≥⩽⩾]|&[lg]t;=?|(?:less|greater|more) than|under|over|below|above) ?"
_QUANTITY = re.compile(
    rf"(?P<limit>{_LIMIT})?(?P<number>[+-]?[.,]?\d(?:[\d.,'’]| (?=\d{{3}}))*(?:e[+-]?\d+)?)"
    r"(?P<open>(?<=\d\d)\+| or (?:more|less|older|younger|above|below|over|under))?"  # 90+ is an age, and 2+ a grade
    r" ?(?P<unit>(?:[%°]|/?[^\W\d_]).*)?"
)
LIMIT = re.compile(_LIMIT)


@dataclass(frozen=True)
class Quantity:
    #: The number under each decimal mark that can explain it.
    readings: dict[str, Decimal]
    #: Whether the true value lies beyond the number.
    limit: bool = False
    unit: str = ""

    @property
    def unclear(self) -> bool:
        return len(set(self.readings.values())) > 1

    def under(self, mark: str | None) -> float:
        return float(self.readings.get(mark or ".", next(iter(self.readings.values()))))


@lru_cache(maxsize=2**14)
def measurement(text: str) -> Quantity | None:
    """A number, which may be a limit and may have a unit after it."""
    if plain := readings(text):
        return Quantity(plain)
    if (match := _QUANTITY.fullmatch(folded(text))) and (number := readings(match["number"])):
        return Quantity(number, bool(match["limit"] or match["open"]), match["unit"] or "")
    return None


def quantity(text: str) -> Quantity | None:
    """A number or a limit, with nothing after it."""
    return found if (found := measurement(text)) and not found.unit else None


def without_a_mark(text: str) -> str:
    """A number from the settings, written so that it says nothing of the file's decimal mark."""
    if not (number := quantity(text)):
        return text
    sign, digits, exponent = next(iter(number.readings.values())).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def marks_of(cells: Iterable[Quantity | None]) -> set[str]:
    """The decimal marks of the cells that leave no doubt."""
    return {mark for cell in cells if cell and len(cell.readings) == 1 for mark in cell.readings}


def agreed_mark(seen: set[str], cells: Iterable[Quantity | None], delimiter: str) -> str | None:
    """The one mark that was seen. Failing any, a point where commas separate."""
    if seen:
        return next(iter(seen)) if len(seen) == 1 else None
    has_commas = any(cell and cell.unclear and abs(cell.under(".")) > abs(cell.under(",")) for cell in cells)
    return "." if delimiter == "," and not has_commas else None


def _finite(text: str) -> float:
    try:
        return number if math.isfinite(number := float(text)) and "_" not in text else math.nan
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class Parsed:
    """A column's distinct texts. Only those that are no plain number are taken apart, which is slow."""

    #: Each row's index into `texts`.
    codes: np.ndarray
    texts: np.ndarray
    plain: np.ndarray
    others: dict[int, Quantity | None]

    @classmethod
    def of(cls, cells: pd.Categorical, mark: str | None) -> "Parsed":
        codes, used = pd.factorize(cells.codes)
        texts, plain = cells.categories.to_numpy()[used], np.full(len(used), np.nan)
        if mark:
            swapped = (
                texts.tolist() if mark == "." else [text.replace(".", "x").replace(",", ".") for text in texts.tolist()]
            )
            plain = np.array(list(map(_finite, swapped)), float)
        return cls(codes, texts, plain, {at: measurement(texts[at]) for at in np.flatnonzero(np.isnan(plain)).tolist()})

    def numbers(self, mark: str | None) -> np.ndarray:
        numbers = self.plain.copy()
        for at, cell in self.others.items():
            numbers[at] = cell.under(mark) if cell else np.nan
        return np.asarray(numbers[self.codes])

    def row(self, at: int) -> int:
        return int(np.argmax(self.codes == at))


def converted(numbers: np.ndarray, conversions: Sequence[Conversion], units: Sequence[np.ndarray | None]) -> np.ndarray:
    """Each number by the first conversion that fits it. `units` has, for each one, the rows that are in its unit."""
    result, left = numbers.copy(), np.ones(len(numbers), bool)
    for conversion, in_unit in zip(conversions, units, strict=True):
        rows = left.copy() if in_unit is None else left & in_unit
        if conversion.above is not None:
            rows &= numbers > conversion.above
        if conversion.below is not None:
            rows &= numbers < conversion.below
        result[rows] = (numbers[rows] - conversion.subtract) * conversion.multiply / conversion.divide + conversion.add
        left &= ~rows
    return result
