"""Delimited text files, found by their header wherever it starts and whatever separates it."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from fedekd_app.config.site import Site
from fedekd_app.data.cells import MISSING, column_key, decimal_mark, folded, readings, value_key
from fedekd_app.errors import DataError

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_COLUMNS = 10_000
MAX_LINE = 1_000_000
_HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t|"

#: For each thing that is wanted, the names that its column may have.
Wanted = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    columns: dict[str, list[str]]
    lines: list[int]

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, column: str, text: str, problem: str) -> DataError:
        line = self.lines[self.columns[column].index(text)]
        return DataError(f"{self.path}, line {line}, column {column!r}: {text[:60]!r} {problem}")

    def _spread(self, column: str, values: Mapping[str, float], required: bool) -> np.ndarray:
        for text, value in values.items():
            if required and np.isnan(value):
                raise self.error(column, text, "is a missing value, and every row needs one here")
        return np.fromiter(map(values.__getitem__, self.columns[column]), np.float64, len(self))

    def codes(self, column: str, names: Mapping[str, int], *, required: bool = False) -> np.ndarray:
        """Each cell's number in `names`, or NaN where it is missing."""
        known = {value_key(name): code for name, code in names.items()}
        values: dict[str, float] = {}
        for text in dict.fromkeys(self.columns[column]):
            if value_key(text) not in known and folded(text) not in MISSING:
                raise self.error(column, text, f"is not one of {', '.join(itertools.islice(names, 30))}")
            values[text] = known.get(value_key(text), np.nan)
        return self._spread(column, values, required)

    def numbers(
        self, columns: Sequence[str], decimal: str | None, *, required: str | None = None
    ) -> dict[str, np.ndarray]:
        """Columns are read together, so that one cell's 1,5 settles another's 1,234."""
        parsed = {column: {text: readings(text) for text in dict.fromkeys(self.columns[column])} for column in columns}
        mark = decimal_mark((cell for cells in parsed.values() for cell in cells.values()), self.delimiter, decimal)
        remedy = (
            f'decimal is "{decimal}", but other cells use the other mark'
            if decimal
            else 'use one decimal mark throughout, and set the site\'s decimal to "." or ","'
        )

        def value(column: str, text: str, cell: dict[str, float]) -> float:
            if not cell and folded(text) not in MISSING:
                raise self.error(column, text, "is not a number")
            if len(set(cell.values())) < 2:
                return next(iter(cell.values()), np.nan)
            if mark is None:
                raise self.error(column, text, f"could be {cell['.']:g} or {cell[',']:g}: {remedy}")
            return cell[mark]

        return {
            column: self._spread(
                column, {text: value(column, text, cell) for text, cell in cells.items()}, column == required
            )
            for column, cells in parsed.items()
        }


def read_sheet(path: Path, site: Site, needed: Wanted, optional: Wanted | None = None) -> Sheet:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook: save the sheet as CSV")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a table")
        with path.open(encoding=site.encoding, newline="") as file:
            lines = _lines(path, file)
            top = list(itertools.islice(lines, _HEADER_WITHIN))
            start, delimiter, header = _find_header(path, top, needed)
            places = _places(path, header, {**needed, **(optional or {})})
            if lacking := [" or ".join(map(repr, names)) for key, names in needed.items() if key not in places]:
                shown = ", ".join(filter(None, header))[:200]
                raise DataError(f"{path} has no column {', '.join(lacking)}; line {start + 1} has: {shown}")
            return _read_rows(path, itertools.chain(top[start:], lines), start, delimiter, places)
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not {site.encoding} text ({error}): save it as UTF-8, "
            'or set the site\'s encoding, such as "cp1252" or "utf-16"'
        ) from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise DataError(f"{path} has a line over the limit of {MAX_LINE:,} characters")
        yield line


def _find_header(path: Path, top: list[str], needed: Wanted) -> tuple[int, str, list[str]]:
    """The first line, and the separator, that name the most of the needed columns."""
    if not any(line.strip() for line in top):
        raise DataError(f"{path} is empty")
    wanted = [set(map(column_key, names)) for names in needed.values()]
    best, most = (0, ",", [""]), (-1, 0)
    for (number, line), delimiter in itertools.product(enumerate(top), _DELIMITERS):
        if line.count(delimiter) >= MAX_COLUMNS:
            raise DataError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        keys = set(map(column_key, cells))
        found = (sum(not keys.isdisjoint(names) for names in wanted), len(cells))
        if found[0] > most[0] or (found > most and number == best[0]):
            best, most = (number, delimiter, cells), found
        if most[0] == len(wanted) and delimiter == _DELIMITERS[-1]:
            break
    return best


def _places(path: Path, header: list[str], wanted: Wanted) -> dict[str, int]:
    positions: dict[str, list[int]] = {}
    for position, cell in enumerate(header):
        positions.setdefault(column_key(cell), []).append(position)
    places = {}
    for key, names in wanted.items():
        found = [position for name in names for position in positions.get(column_key(name), [])]
        if len(found) > 1:
            raise DataError(f"{path}: columns {found[0] + 1} and {found[1] + 1} could both be {key!r}; rename one")
        if found:
            places[key] = found[0]
    return places


def _read_rows(path: Path, lines: Iterator[str], start: int, delimiter: str, places: dict[str, int]) -> Sheet:
    sheet = Sheet(path, delimiter, {key: [] for key in places}, [])
    records, interned = _records(path, lines, start, delimiter), dict[str, str]()
    width, last = len(next(records)[1]), max(places.values())
    for line, row in records:
        if not any(map(str.strip, row)):
            continue
        if len(row) <= last or any(map(str.strip, row[width:])):
            raise DataError(f"{path}, line {line} has {len(row)} cells where the header has {width}")
        if len(sheet) == MAX_ROWS:
            raise DataError(f"{path} is over the limit of {MAX_ROWS:,} rows")
        sheet.lines.append(line)
        for key, position in places.items():
            sheet.columns[key].append(interned.setdefault(row[position], row[position]))
    if not len(sheet):
        raise DataError(f"{path} has a header but no rows")
    return sheet


def _records(path: Path, lines: Iterator[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record and its first line. A quoted cell may span lines, but a stray quotation mark may not swallow rows."""
    lines, unparsed = itertools.tee(lines)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start + 1
    try:
        for row in reader:
            spanned = [text for text in itertools.islice(unparsed, start + reader.line_num - line + 1) if text.strip()]
            if len(spanned) > 1:
                next(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
                if all(text.count(delimiter) == len(row) - 1 for text in spanned):
                    raise csv.Error("a quoted cell runs on through the next row")
            yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}; is a quotation mark left open?") from None
