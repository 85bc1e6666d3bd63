"""A sheet's columns as numbers, with a record of each cell that was not simply one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from fedekd_app.data.questions import ask
from fedekd_app.data.tables.cells import UnclearError
from fedekd_app.data.tables.quantities import LIMIT, Parsed, agreed_mark, converted, marks_of, measurement
from fedekd_app.data.text import SIGNS, UNKNOWN, Vocabulary, folded, readings
from fedekd_app.errors import DataError

if TYPE_CHECKING:
    from fedekd_app.data.tables.sheets import Sheet

LARGEST = float(np.finfo(np.float32).max)
_SHOWN = 3

log = logging.getLogger("fedekd.site")


@dataclass
class Measured:
    #: NaN where a cell has no number.
    numbers: np.ndarray
    #: Each maps a text to its rows: limits; dashes and None; numbers with a unit that the site has not declared;
    #: and whatever else is no number.
    limits: dict[str, np.ndarray] = field(default_factory=dict)
    signs: dict[str, np.ndarray] = field(default_factory=dict)
    with_units: dict[str, np.ndarray] = field(default_factory=dict)
    words: dict[str, np.ndarray] = field(default_factory=dict)
    #: Codes that the file labels as unknown, but does not declare to be no value.
    unknown: dict[str, np.ndarray] = field(default_factory=dict)

    def on_unknown(self, sheet: "Sheet", column: int) -> str:
        label = sheet.value_labels(column)[next(iter(self.unknown))]
        return f"{sheet.name(column)} has {listed(self.unknown)}, which the file labels {label!r}, so no measurement"

    @property
    def on_limits(self) -> str:
        return f"{listed(self.limits)} are limits, and each is read as the limit itself"

    @property
    def on_signs(self) -> str:
        return f"{listed(self.signs)} are read as no value"

    @property
    def signs_could_be_zero(self) -> bool:
        """Counts that start just above 0, as of pregnancies or cigarettes, leave a dash or None to say 0."""
        known = self.numbers[~np.isnan(self.numbers)]
        if not (self.signs and len(known) and (known == known.round()).all()):
            return False
        return bool(0 < known.min() <= np.clip(np.median(known) / 2, 1, 10))


def listed(rows: dict[str, np.ndarray]) -> str:
    texts = ", ".join(repr(text[:40]) for text in islice(rows, _SHOWN))
    return f"{sum(map(len, rows.values()))} cell(s) {'such as' if len(rows) > _SHOWN else 'with'} {texts}"


def first_mark(sheet: "Sheet", columns: Sequence[int]) -> set[str]:
    """The site's decimal mark, or else that of the first cell that leaves no doubt, if there is one."""
    if sheet.site.decimal:
        return {sheet.site.decimal}
    sampled = (measurement(text) for column in columns for text in dict.fromkeys(sheet.first_cells(column)))
    return marks_of(islice((cell for cell in sampled if cell and len(cell.readings) == 1), 1))


def measure(sheet: "Sheet", columns: Sequence[int]) -> dict[int, Measured]:
    """One file's columns are read together, so that one's 1,5 settles another's 1,234."""
    found: dict[int, Measured] = {}
    for joined in (False, True):
        if own := [column for column in columns if sheet.joined(column) == joined]:
            found |= _measure(sheet, own)
    return found


def _measure(sheet: "Sheet", columns: Sequence[int]) -> dict[int, Measured]:
    def parse(columns: Sequence[int], mark: str | None) -> dict[int, Parsed]:
        sheet.preload(columns)
        return {column: Parsed.of(sheet.number_texts(column), mark) for column in columns}

    sheet.preload((), columns)
    evidence, source = first_mark(sheet, columns), sheet.source(columns[0])
    plain = {column: sheet.plain(column, keep=False) for column in columns}
    parsed = parse([column for column in columns if plain[column] is None], next(iter(evidence), None))
    cells = [cell for own in parsed.values() for cell in own.others.values()]
    if parsed and not (evidence and marks_of(cells) <= evidence):
        parsed = parse(columns, None)  # the mark is in doubt after all, and with it what pandas read
        cells = [cell for own in parsed.values() for cell in own.others.values()]
    seen = marks_of(cells) | evidence
    mark = (source.typed and sheet.site.decimal) or agreed_mark(seen, cells, source.delimiter)
    found = {}
    for column in columns:
        if column in parsed:
            _refuse_unclear(sheet, column, parsed[column], mark, seen)
            found[column] = _from_texts(sheet, column, parsed[column], mark)
        else:
            found[column] = Measured(_in_units(sheet, column, np.asarray(plain.pop(column), float), {}))
    return found


def _refuse_unclear(sheet: "Sheet", column: int, parsed: Parsed, mark: str | None, seen: set[str]) -> None:
    missing = set(map(folded, sheet.missing(column).names))
    for at, cell in parsed.others.items() if mark is None else ():
        if cell and cell.unclear and folded(parsed.texts[at]) not in missing:
            remedy = (
                f'decimal is "{sheet.site.decimal}", but other cells use the other mark'
                if sheet.site.decimal
                else 'use one decimal mark throughout, and set the site\'s decimal to "." or ","'
            )
            error = sheet.error(
                column, parsed.row(at), f"could be {cell.under('.'):g} or {cell.under(','):g}: {remedy}"
            )
            likelier = "," if sheet.source(column).delimiter == ";" else "."
            raise error if seen else UnclearError(str(error), {"decimal": likelier})


def _from_texts(sheet: "Sheet", column: int, parsed: Parsed, mark: str | None) -> Measured:
    measured, suffixes = Measured(parsed.numbers(mark)), dict[str, list[np.ndarray]]()
    missing, declared = set(map(folded, sheet.missing(column).names)), Vocabulary(sheet.declared_missing(column))
    known = {folded(own.unit) for own in sheet.conversions(column) if own.unit and not own.unit_column}
    order = np.argsort(parsed.codes, kind="stable")
    starts = np.searchsorted(parsed.codes[order], np.arange(len(parsed.texts) + 1))
    for at, cell in parsed.others.items():
        text, rows = parsed.texts[at].strip(), order[starts[at] : starts[at + 1]]
        if (key := folded(text)) in missing:
            measured.numbers[rows] = np.nan
            if key in SIGNS and not declared.matches(text):
                measured.signs[text] = rows
        elif cell is None:
            measured.words[text] = rows
        else:
            if cell.limit:
                measured.limits[text] = rows
            if cell.unit in known:
                suffixes.setdefault(cell.unit, []).append(rows)
            elif cell.unit:
                measured.with_units[text] = rows
    for code, label in sheet.value_labels(column).items():
        if UNKNOWN.fullmatch(folded(label)) and len(rows := np.flatnonzero((parsed.texts == code)[parsed.codes])):
            measured.unknown[code] = rows
    measured.numbers = _in_units(sheet, column, measured.numbers, suffixes)
    return measured


def _in_units(sheet: "Sheet", column: int, numbers: np.ndarray, suffixes: dict[str, list[np.ndarray]]) -> np.ndarray:
    """A code for no value is in the site's units, so it goes first."""
    codes = [float(next(iter(code.values()))) for code in map(readings, sheet.declared_missing(column)) if code]
    numbers = np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers
    if not (conversions := sheet.conversions(column)):
        return numbers
    units: list[np.ndarray | None] = []
    unlisted: dict[int, np.ndarray] = {}
    for own in conversions:
        if own.unit is None:
            units.append(None)
        elif own.unit_column:
            other = sheet.require(own.unit_column, "correct unit-column in the site's units")
            units.append(rows := sheet.convert(other, folded, object) == folded(own.unit))
            unlisted[other] = unlisted.get(other, ~np.isnan(numbers)) & ~rows
        else:
            units.append(rows := np.zeros(len(numbers), bool))
            for some in suffixes.get(folded(own.unit), ()):
                rows[some] = True
    for other, rows in unlisted.items():
        if rows.any():
            problem = (
                f"is a unit of {sheet.header[column]!r} that the site's units do not list: add it, even with no factor"
            )
            raise sheet.error(other, int(rows.argmax()), problem)
    return converted(numbers, conversions, units)


def numbers_of(sheet: "Sheet", columns: Sequence[int]) -> np.ndarray:
    """Rows × columns, with NaN for missing. A cell that is no number is refused, and other oddities are told."""
    values, found = np.empty((len(sheet), len(columns)), order="F"), measure(sheet, list(dict.fromkeys(columns)))
    for place, column in enumerate(columns):
        _vouch_for(sheet, column, found[column])
        values[:, place] = found[column].numbers
    return values


def _vouch_for(sheet: "Sheet", column: int, measured: Measured) -> None:
    name = sheet.name(column)
    for text, rows in measured.words.items():
        raise _no_number(sheet, column, text, int(rows[0]))
    for text, rows in measured.with_units.items():
        unit = cell.unit if (cell := measurement(text)) else ""
        remedy = f'if {unit!r} is its unit, set the site\'s units."{name}" = {{ unit = "{unit}", multiply = 1 }}'
        raise sheet.error(column, int(rows[0]), f"is not a number: {remedy}, with the factor to the task's unit")
    if (huge := np.abs(measured.numbers) > LARGEST).any():
        problem = "is not a number that a model can take; if it means no value, add it to the site's missing"
        raise sheet.error(column, int(huge.argmax()), problem)
    if codes := list(measured.unknown):
        ask(f"{name}: {codes[0]}", measured.on_unknown(sheet, column), {"missing": {name: codes}})
    for text, rows in islice(measured.limits.items(), 1):
        log.warning(
            '%s: %s. The site\'s values."%s" = { "%s" = NUMBER } gives another reading',
            *(sheet.cell(column, int(rows[0])), measured.on_limits, name, text),
        )
    for text, rows in islice(measured.signs.items(), 1):
        told = (
            f"{sheet.cell(column, int(rows[0]))}: {measured.on_signs}. If that is right, add them to the site's "
            f'missing, and if they mean zero, set its values."{name}" = {{ "{text}" = 0 }}'
        )
        if measured.signs_could_be_zero:
            ask(f"{name}: {text}", told)
        else:
            log.warning("%s", told)


def _no_number(sheet: "Sheet", column: int, text: str, row: int) -> DataError:
    entry = f'values."{sheet.name(column)}" = {{ "{text[:60]}" = NUMBER }}'
    if LIMIT.match(folded(text)):
        return sheet.error(column, row, f"is a limit with no number: give it one, with the site's {entry}")
    remedy = f"if it means no value, add it to the site's missing, and otherwise set its {entry}"
    return sheet.error(column, row, f"is not a number; {remedy}")
