"""Where a table lies in lines of text: its header, its separator and its rows.

pandas would pad a short row, drop a long row's last cell and let a stray quotation mark swallow rows, all in
silence and with no line number. So each row is checked here before pandas parses any. The separator is the one that
finds the task's columns, which a general sniffer cannot know: it takes a decimal comma or a list's bars for one.
"""

import csv
import io
import itertools
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.tables.cells import MAX_COLUMNS, MAX_ROWS, SAMPLE_ROWS, Cells, Sought, UnclearError, categorical
from fedekd_app.data.tables.formats import headers
from fedekd_app.data.tables.formats.headers import Body, Row
from fedekd_app.data.tables.formats.margins import Margins
from fedekd_app.data.tables.formats.statistical_formats import STATISTICS_FILES
from fedekd_app.errors import DataError

MAX_LINE = 1_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SHEETS = (".csv", ".tsv", ".txt", *WORKBOOKS, *STATISTICS_FILES)
HEADER_WITHIN = 100  # lines
_DELIMITERS = ",;\t| "
_MOST_SECOND_HEADERS = 3
_MOST_SUMMARIES = 20

log = logging.getLogger("fedekd.site")

#: A record's first line, its text, its number of cells, and that number without the empty ones at its end.
_Record = tuple[int, str, int, int]


@dataclass(frozen=True, kw_only=True)
class Delimited(Cells):
    #: The rows that hold data, as UTF-8.
    body: bytes

    def read(
        self, texts: Collection[int], numbers: Collection[int], mark: str, blanks: Callable[[int], list[str]]
    ) -> tuple[dict[int, pd.Categorical], dict[int, np.ndarray | None]]:
        options = {"decimal": mark, "na_values": {column: blanks(column) for column in numbers}}
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = self._parse([*texts, *numbers], dtype=dict.fromkeys(texts, object), **options)
        return (
            {column: categorical(*pd.factorize(frame[column].to_numpy())) for column in texts},
            {column: frame[column].to_numpy() if frame[column].dtype.kind in "iuf" else None for column in numbers},
        )

    def first_rows(self) -> list[list[str]]:
        frame = self._parse(range(len(self.header)), dtype=object, na_filter=False, nrows=SAMPLE_ROWS)
        return list(frame.to_numpy().T.tolist())

    def _parse(self, columns: Collection[int], **options: Any) -> Any:
        return pd.read_csv(
            io.BytesIO(self.body),
            sep=self.delimiter,
            names=range(len(self.header)),
            usecols=columns,
            index_col=False,
            skipinitialspace=b" " in self.body,  # it slows the parser
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )


def read_text(path: Path, site: Site, sought: Sought) -> Delimited:
    try:
        with path.open(encoding=site.encoding) as file:
            return read_lines(path, file, site, sought, _DELIMITERS)
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not {site.encoding} text ({error}): save it as UTF-8, "
            'or set the site\'s encoding, such as "cp1252" or "utf-16"'
        ) from None


def read_lines(path: Path, file: TextIO, site: Site, sought: Sought, delimiters: str) -> Delimited:
    lines = _lines(path, file)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, top)):
        raise DataError(f"{path} is empty")
    found, start, delimiter = find_header(path, top, sought, delimiters)
    rows, rest = [_cells(line, delimiter) for line in top[start:]], itertools.chain(top[start:], lines)
    if found or not headers.starts_with_data(rows):
        return _scan(path, site, sought, top[:start], _records(path, rest, start + 1, delimiter), delimiter)
    log.warning(
        "%s, line %d looks like data and not a header, so the columns are called 'column 1' to 'column %d'",
        *(path, start + 1, len(rows[0])),
    )
    names = delimiter.join(f'"column {place + 1}"' for place in range(len(rows[0])))
    records = _records(path, itertools.chain([names], rest), start, delimiter)
    return replace(_scan(path, site, sought, [], records, delimiter), header_line=None)


def find_header(path: Path, top: list[str], sought: Sought, delimiters: str) -> tuple[int, int, str]:
    def split(line: str, delimiter: str) -> Row:
        if line.count(delimiter) >= MAX_COLUMNS:
            raise DataError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")
        return _cells(line, delimiter)

    return headers.find_header(top, sought, delimiters, split)


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise DataError(f"{path} has a line over the limit of {MAX_LINE:,} characters")
        if "\0" in line:
            raise DataError(f"{path}, line {number} has a NUL character: it is damaged, or needs the site's encoding")
        yield line


def _cells(text: str, delimiter: str) -> Row:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _records(path: Path, lines: Iterator[str], line: int, delimiter: str) -> Iterator[_Record]:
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


def _has_row_names(path: Path, site: Site, header: Row, first: list[_Record], rows: list[Row]) -> bool | None:
    """R's write.table gives its row names no heading, so each row has one cell more. None if they have not."""
    longer = [place for place, row in enumerate(rows) if len(row) == len(header) + 1]
    if len(longer) <= 0.8 * len(rows) or not header[-1]:
        return None
    likelier, sure = headers.row_names(header, [rows[place] for place in longer], [first[at][1] for at in longer])
    if site.row_names is None and not sure:
        line, row = first[longer[0]][0], rows[longer[0]]
        raise UnclearError(
            f"{path}, line {line} has {len(row)} cells where the header has {len(header)}, so {header[0]!r} could be "
            f"{row[0]!r} or {row[1]!r}. If each row starts with a name of its own, as R writes them, "
            "set the site's row-names = true, and if not, row-names = false",
            {"row-names": likelier},
        )
    return (likelier or None) if site.row_names is None else site.row_names


def _second_headers(rows: list[Row]) -> int:
    """How many of the first rows describe the columns. A survey tool writes two."""
    body = Body(rows[min(_MOST_SECOND_HEADERS, max(1, len(rows) - _MOST_SECOND_HEADERS)) :])
    return len(list(itertools.takewhile(body.is_described_by, rows[:_MOST_SECOND_HEADERS])))


def _scan(
    path: Path, site: Site, sought: Sought, above: list[str], lines: Iterator[_Record], delimiter: str
) -> Delimited:
    cells = partial(_cells, delimiter=delimiter)
    header_line, names, _, _ = next(lines)
    records = ((number, record) for number, record in enumerate(lines) if record[3])
    first = list(itertools.islice(records, SAMPLE_ROWS))
    header, rows = cells(names), [cells(record[1]) for _, record in first]
    shifted = _has_row_names(path, site, header, [record for _, record in first], rows)
    header = header if shifted is None else ["", *header] if shifted else [*header, ""]
    second, upper = _second_headers(rows), cells(above[-1]) if above else []
    lower = rows[0] if second and headers.has_groups(header, rows[0]) else []
    if lower and headers.named(both := headers.two_tiers(header, lower), sought) >= headers.named(header, sought):
        header, header_line = both, first[0][1][0]
    elif len(upper) == len(header) and any(upper[1:]) and not upper[0].endswith(":"):
        header = headers.two_tiers(upper, header)
    described = [record for _, record in first[:second]]
    margins = Margins(path, header, Body(rows[second:]), delimiter, [*above, names, *(own[1] for own in described)])
    for line, *_ in described:
        if line > header_line:
            margins.leave_out(line, "it describes the columns, like a second header")

    body, kept, ends = io.BytesIO(), list[tuple[int, int, int]](), [0]
    for number, (line, text, width, filled) in itertools.chain(first[second:], records):
        if margins.could_hold(text, width, filled) and margins.holds(line, text, cells(text)):
            continue
        if filled > len(header) or (shifted and width < len(header)):
            hint = "; from R, write it with row.names = FALSE" if not kept and width == len(header) + 1 else ""
            raise DataError(f"{path}, line {line} has {width} cells where the header has {len(header)}{hint}")
        if len(kept) == MAX_ROWS:
            raise DataError(f"{path} is over the limit of {MAX_ROWS:,} rows")
        kept.append((line, number, width))
        if width < len(header):
            text = text.removesuffix("\n") + delimiter * (len(header) - width) + "\n"
        ends.append(ends[-1] + body.write(text.encode()))
    while kept:
        body.seek(ends[-2])
        earlier = (row[0] for row in reversed(kept[-_MOST_SUMMARIES:]))
        run = min(itertools.takewhile(margins.starts_like_a_summary, earlier), default=kept[-1][0])
        if not margins.ends_with(kept[-1][0], cells(body.read().decode()), kept[-1][0] - run):
            break
        del kept[-1], ends[-1]
        body.truncate(ends[-1])
    margins.report(len(kept))
    if not kept:
        raise DataError(f"{path} has a header but no rows")
    at, numbers, widths = np.array(kept).T
    descriptions = dict(enumerate(rows[0])) if second and header_line < first[0][1][0] else {}
    return Delimited(
        path=path, header=header, header_line=header_line, lines=at, numbers=numbers, widths=widths,
        delimiter=delimiter, descriptions=descriptions, body=body.getvalue(),
    )  # fmt: skip
