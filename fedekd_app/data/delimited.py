"""Where a table lies in a text file or a workbook: its header, its separator and its rows.

pandas would pad a short row, drop a long row's last cell and let a stray quotation mark swallow rows, all in
silence and with no line number. So each row is checked here before pandas parses any.
"""

import csv
import io
import itertools
import logging
import re
import statistics
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.spelling import MISSING, column_key, folded, readings
from fedekd_app.errors import DataError

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_COLUMNS = 10_000
MAX_LINE = 1_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SHEETS = (".csv", ".tsv", ".txt", *WORKBOOKS)
_MAX_WORKBOOK_CELLS = 50_000_000
_HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t| "
_SUMMARY = re.compile(
    r'[\s",;|]*((?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|mean|average|median)'
    r'[ :.]*(?:\([^)]*\))?[ :]*(?:["\t,;|]|$)',
    re.IGNORECASE,
)

log = logging.getLogger("fedekd.site")

#: For each column that is sought, the names that it may have.
Sought = Sequence[Collection[str]]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str]
    #: None where the file has no header, and the columns are named by their places.
    header_line: int | None
    #: The rows that hold data, as UTF-8.
    body: bytes
    #: For each of them: its first line, its number among all the rows below the header, and how many cells it has.
    lines: np.ndarray
    numbers: np.ndarray
    widths: np.ndarray


def read_layout(path: Path, site: Site, sought: Sought) -> Layout:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a table")
        workbook = path.suffix.lower() in WORKBOOKS
        with _worksheet(path, site, sought) if workbook else path.open(encoding=site.encoding) as file:
            lines = _lines(path, file)
            top = list(itertools.islice(lines, _HEADER_WITHIN))
            if not any(map(str.strip, top)):
                raise DataError(f"{path} is empty")
            found, start, delimiter = _find_header(path, top, sought, "," if workbook else _DELIMITERS)
            rows = [_cells(line, delimiter) for line in top[start:]]
            if found or not _starts_with_data(rows):
                return _scan(path, itertools.chain(top[start:], lines), start + 1, delimiter)
            log.warning(
                "%s, line %d looks like data and not a header, so the columns are called 'column 1' to 'column %d'",
                *(path, start + 1, len(rows[0])),
            )
            names = delimiter.join(f'"column {place + 1}"' for place in range(len(rows[0])))
            return replace(
                _scan(path, itertools.chain([names], top[start:], lines), start, delimiter), header_line=None
            )
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not {site.encoding} text ({error}): save it as UTF-8, "
            'or set the site\'s encoding, such as "cp1252" or "utf-16"'
        ) from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _worksheet(path: Path, site: Site, sought: Sought) -> TextIO:
    """The sheet that the site names, or the one that has the columns, as CSV with a line for each row."""

    def as_csv(frame: pd.DataFrame) -> str:
        return str(frame.replace(r"[\r\n]+", " ", regex=True).to_csv(header=False, index=False, lineterminator="\n"))

    try:
        _check_workbook_size(path)
        with pd.ExcelFile(path, engine="calamine") as book:
            names = [name for name in book.sheet_names if not site.sheet or folded(name) == folded(site.sheet)]
            if not names:
                raise DataError(f"{path} has no sheet {site.sheet!r}; it has: {', '.join(book.sheet_names)}")
            texts = {
                name: as_csv(pd.read_excel(book, name, header=None, dtype=object, na_filter=False)) for name in names
            }
    except (DataError, OSError):
        raise
    except Exception as error:  # calamine's errors share no narrower class with pandas' and zipfile's
        raise DataError(f"cannot read {path} as a workbook: {error}") from None
    tops = {name: text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN] for name, text in texts.items() if text.strip()}
    # A sheet of notes has one column.
    found = {name: (_find_header(path, top, sought, ",")[0], "," in top[0]) for name, top in tops.items()}
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise DataError(f"{path} has several sheets that could hold the data ({', '.join(best)}): set the site's sheet")
    return io.StringIO(texts[best[0]] if best else "")


def _check_workbook_size(path: Path) -> None:
    """A small file can unpack into a large one, and one far-off cell makes a sheet as large as its corner."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise DataError(f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB for a table")
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            columns = sum(26**place * (letter - 64) for place, letter in enumerate(corner[1][::-1])) if corner else 0
            if corner and columns * int(corner[2]) > _MAX_WORKBOOK_CELLS:
                raise DataError(
                    f"{path} reaches to cell {(corner[1] + corner[2]).decode()}, over the limit of "
                    f"{_MAX_WORKBOOK_CELLS:,} cells in a sheet: save the data as CSV"
                )


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise DataError(f"{path} has a line over the limit of {MAX_LINE:,} characters")
        if "\0" in line:
            raise DataError(f"{path}, line {number} has a NUL character: it is damaged, or needs the site's encoding")
        yield line


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _starts_with_data(rows: list[list[str]]) -> bool:
    """Whether each cell of the first row is of a kind with those below it, as a column's name is not."""

    def fits(cell: str, column: Sequence[str]) -> bool:
        below = set(map(folded, column)) - MISSING
        if cell in MISSING or cell in below:
            return True
        if all(map(readings, below)):
            return bool(readings(cell))
        return all(re.search(r"\d|\.[a-z]{3,4}$", text) for text in (cell, *below))  # ids, dates and files

    first = list(map(folded, rows[0]))
    others = [row for row in rows[1:] if len(row) == len(first) and row != rows[0]]  # joined files repeat a header
    if not others or first == list(map(str, range(len(first)))):  # pandas numbers the columns that have no name
        return False
    return all(map(fits, first, zip(*others, strict=True)))


def _find_header(path: Path, top: list[str], sought: Sought, delimiters: str) -> tuple[int, int, str]:
    """The line and separator that name the most sought columns, and how many. Failing any, the first full line."""

    def split(line: str, delimiter: str) -> list[str]:
        if line.count(delimiter) >= MAX_COLUMNS:
            raise DataError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")
        return _cells(line, delimiter)

    if not top[0].startswith('"') or '" "' not in top[0]:  # spaces separate only as R writes them
        delimiters = delimiters.replace(" ", "")
    wanted = [set(map(column_key, names)) for names in sought]
    most, start, separator = (0, 0), 0, ","
    for number, line in enumerate(top if wanted else []):
        for delimiter in delimiters:
            row = split(line, delimiter)
            keys = set(map(column_key, row))
            found = (sum(not keys.isdisjoint(names) for names in wanted), len(row))
            if found[0] > most[0] or (found > most and number == start):
                most, start, separator = found, number, delimiter
        if most[0] == len(wanted):
            break
    if most[0]:
        return most[0], start, separator
    filled = {number: line for number, line in enumerate(top) if line.strip()}
    tables = {delimiter: [split(line, delimiter) for line in filled.values()] for delimiter in delimiters}
    # A decimal comma is in the rows but not in the header, so the most lines must agree first.
    separator = max(tables, key=lambda d: (sum(len(row) > 1 for row in tables[d]), sum(map(len, tables[d]))))
    counts = [sum(bool(cell.strip()) for cell in row) for row in tables[separator]]
    usual = statistics.median_high(count for count in counts if count) if any(counts) else 0
    full = (number for number, count in zip(filled, counts, strict=True) if count >= max(usual - 1, min(usual, 3)))
    return 0, next(full, 0), separator


def _records(path: Path, lines: Iterator[str], line: int, delimiter: str) -> Iterator[tuple[int, str, int, int]]:
    """Each record's first line, its text, its number of cells, and that number without the empty ones at its end."""

    def noted(spanned: list[str]) -> Iterator[str]:
        yield spanned[0]
        for text in lines:
            spanned.append(text)
            yield text
        raise csv.Error("the file ends inside a quoted cell")

    padding = delimiter + " \t\n\xa0"
    for text in lines:
        if '"' not in text and delimiter != " ":
            content = text.rstrip(padding)
            width = text.count(delimiter) + 1
            yield line, text, width, width - text.count(delimiter, len(content)) if content else 0
            line += 1
            continue
        spanned = [text]
        try:
            row = next(csv.reader(noted(spanned), delimiter=delimiter, skipinitialspace=True))
            if len(parts := [part for part in spanned if part.strip()]) > 1:
                next(csv.reader(parts, delimiter=delimiter, skipinitialspace=True, strict=True))
                if all(part.count(delimiter) == len(row) - 1 for part in parts):
                    raise csv.Error("a quoted cell runs on through the next row")
        except csv.Error as error:
            raise DataError(f"{path}, line {line}: {error}; is a quotation mark left open?") from None
        empty = sum(1 for _ in itertools.takewhile(lambda cell: not cell.strip(), reversed(row)))
        yield line, "".join(spanned), len(row), len(row) - empty
        line += len(spanned)


def _scan(path: Path, lines: Iterator[str], header_line: int, delimiter: str) -> Layout:
    records = _records(path, lines, header_line, delimiter)
    names = next(records)[1]
    header = [name.strip() for name in next(csv.reader([names], delimiter=delimiter, skipinitialspace=True))]
    body, rows, summaries = io.BytesIO(), list[tuple[int, int, int]](), dict[int, tuple[str, int]]()
    row_names = False
    for number, (line, text, width, filled) in enumerate(records):
        if not filled:
            continue
        if not rows and filled == len(header) + 1 and delimiter != "," and names[0] == text[0] == '"':
            header, row_names = ["", *header], True  # R's write.table gives its row names no heading
        if filled > len(header) or (row_names and width < len(header)):
            hint = "; from R, write it with row.names = FALSE" if not rows and width == len(header) + 1 else ""
            raise DataError(f"{path}, line {line} has {width} cells where the header has {len(header)}{hint}")
        if len(rows) == MAX_ROWS:
            raise DataError(f"{path} is over the limit of {MAX_ROWS:,} rows")
        if summary := _SUMMARY.match(text):
            summaries[len(rows)] = summary[1], body.tell()
        rows.append((line, number, width))
        if width < len(header):
            text = text.removesuffix("\n") + delimiter * (len(header) - width) + "\n"
        body.write(text.encode())
    # A word such as "total" that starts other rows too is a value, as in a column of operations.
    values = {word.lower() for row, (word, _) in summaries.items() if row + 1 not in summaries and row + 1 < len(rows)}
    while len(rows) - 1 in summaries and summaries[len(rows) - 1][0].lower() not in values:
        word, offset = summaries.pop(len(rows) - 1)
        log.warning("%s, line %d is left out: it starts with %r, like a summary of the rows", path, rows.pop()[0], word)
        body.truncate(offset)
    if 0 < len(summaries) < len(rows) / 5:
        row, (word, _) = next(iter(summaries.items()))
        log.warning("%s, line %d starts with %r: if it sums up other rows, delete it", path, rows[row][0], word)
    if not rows:
        raise DataError(f"{path} has a header but no rows")
    return Layout(delimiter, header, header_line, body.getvalue(), *np.array(rows).T)
