"""A table's columns as text, categories or numbers. Every error names the line and the column."""

import io
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.delimited import Layout, Sought, read_layout
from fedekd_app.data.spelling import MISSING, Vocabulary, column_key, folded, readings
from fedekd_app.errors import DataError

_SAMPLE_ROWS = 200
_USUAL_BLANKS = {form for text in MISSING for form in (text, text.upper(), text.title())} | {"NaN", " "}
_LARGEST = float(np.finfo(np.float32).max)


def read_sheet(path: Path, site: Site, sought: Sought = ()) -> "Sheet":
    """`sought` finds the header, and in a workbook the sheet."""
    layout = read_layout(path, site, [_spellings(site, names) for names in sought])
    return Sheet(path, site, layout, np.arange(len(layout.lines)))


def _spellings(site: Site, names: Collection[str]) -> list[str]:
    keys = set(map(column_key, names))
    return [*(own for own, shared in site.rename.items() if column_key(shared) in keys), *names]


@dataclass(frozen=True)
class Sheet:
    """A column is given by its position, and a row by its position among `rows`."""

    path: Path
    site: Site
    layout: Layout
    #: Which of the layout's rows are in use.
    rows: np.ndarray
    _texts: dict[int, pd.Categorical] = field(default_factory=dict)
    #: Columns as pandas reads them as numbers, or None for one in which some cell is not a plain number.
    _plain: dict[int, np.ndarray | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def keep(self, rows: np.ndarray) -> "Sheet":
        return replace(self, rows=self.rows[rows])

    @property
    def header(self) -> list[str]:
        return self.layout.header

    @property
    def ids(self) -> list[str]:
        """Empty rows are counted too, so that an id finds its row in the file."""
        return list(map(str, self.layout.numbers[self.rows].tolist()))

    @cached_property
    def sample(self) -> dict[int, list[str]]:
        """Each named column's first cells, to guess at what it holds."""
        columns = [column for column, name in enumerate(self.header) if name]
        frame = self._parse(columns, dtype=object, na_filter=False, nrows=_SAMPLE_ROWS)
        return {column: [text.strip() for text in frame[column].tolist()] for column in columns}

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        """By the task's name for a column, where the site's `columns` gives one, and by its own."""
        own: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            own.setdefault(column_key(name), []).append(column)
        renames = {column_key(name): column_key(shared) for name, shared in self.site.rename.items()}
        return own | {shared: own[name] for name, shared in renames.items() if name in own}

    def find(self, *names: str) -> int | None:
        found = sorted({column for name in names for column in self._positions.get(column_key(name), [])})
        if len(found) > 1:
            raise DataError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} could both be {names[0]!r}; rename one"
            )
        if found and (short := self.layout.widths[self.rows] <= found[0]).any():
            row = int(short.argmax())
            raise DataError(
                f"{self.path}, line {self.line(row)} has {self.layout.widths[self.rows[row]]} cells "
                f"where the header has {len(self.header)}"
            )
        return found[0] if found else None

    def require(self, name: str, remedy: str) -> int:
        if (column := self.find(name)) is None:
            raise self.lacks(repr(name), remedy)
        return column

    def lacks(self, what: str, remedy: str) -> DataError:
        shown = ", ".join(filter(None, self.header))[:200]
        where = f"Line {self.layout.header_line}" if self.layout.header_line else "It has no header, so it"
        return DataError(f"{self.path} has no column {what}: {remedy}. {where} has: {shown}")

    def line(self, row: int) -> int:
        return int(self.layout.lines[self.rows[row]])

    def cell(self, column: int, row: int) -> str:
        return f"{self.path}, line {self.line(row)}, column {self.header[column]!r}"

    def error(self, column: int, row: int, problem: str) -> DataError:
        return DataError(f"{self.cell(column, row)}: {self.text(column)[row][:60]!r} {problem}")

    def _parse(self, columns: Collection[int], **options: Any) -> Any:
        return pd.read_csv(
            io.BytesIO(self.layout.body),
            sep=self.layout.delimiter,
            names=range(len(self.header)),
            usecols=columns,
            index_col=False,
            skipinitialspace=b" " in self.layout.body,  # it slows the parser
            skip_blank_lines=False,
            **options,
        )

    def preload(self, texts: Iterable[int], numeric: Sequence[int] = ()) -> None:
        """Read these columns in one pass over the file, rather than one each."""
        texts = set(texts) - set(self._texts)
        mark = next(iter(self.first_mark(numeric)), "." if self.layout.delimiter == "," else None)
        numbers = set(numeric) - set(self._plain) - texts if mark else set()
        if not texts and not numbers:
            return
        blanks = {
            column: [*_USUAL_BLANKS, *(text for text in self.missing(column).names if not readings(text))]
            for column in numbers
        }
        options = {"decimal": mark or ".", "na_values": blanks, "keep_default_na": False}
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = self._parse(texts | numbers, dtype=dict.fromkeys(texts, object), **options)
        for column in texts:
            codes, distinct = pd.factorize(frame[column].to_numpy())
            self._texts[column] = pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))
        for column in numbers:
            self._plain[column] = frame[column].to_numpy() if frame[column].dtype.kind in "iuf" else None

    def text(self, column: int) -> pd.Categorical:
        self.preload([column])
        return self._texts[column][self.rows]

    def convert(self, column: int, value: Callable[[str], Any], dtype: type = np.float64) -> np.ndarray:
        """`value` is called once for each distinct text. A ValueError from it says what is wrong with that text."""
        codes, texts = pd.factorize(self.text(column))
        values = []
        for code, text in enumerate(texts.tolist()):
            try:
                values.append(value(text))
            except ValueError as problem:
                raise self.error(column, int(np.argmax(codes == code)), str(problem)) from None
        converted: np.ndarray = np.array(values, dtype)[codes]
        return converted

    def missing(self, column: int) -> Vocabulary:
        """What stands for no value in this column."""
        declared = self.site.missing
        if isinstance(declared, dict):
            own = (codes for name, codes in declared.items() if column in self._positions.get(column_key(name), []))
            declared = sum(own, ())
        return Vocabulary((*MISSING, *declared))

    def codes(self, column: int, names: Sequence[str]) -> np.ndarray:
        """Each cell's index into `names`, or NaN where it is missing."""
        known, missing = Vocabulary(names), self.missing(column)

        def code(text: str) -> float:
            if (index := known.find(text)) is not None:
                return index
            if missing.matches(text):
                return np.nan
            raise ValueError(f"{known.objection(text)}; if it means no value, add it to the site's missing")

        return self.convert(column, code)

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Rows × columns, with NaN for missing. They are read together, so that one's 1,5 settles another's 1,234."""
        self.preload((), columns)
        values, evidence = np.empty((len(self), len(columns)), order="F"), self.first_mark(columns)
        untidy = {column for column in columns if self._plain.get(column) is None}
        cells = self._readings(untidy)
        if untidy and (not evidence or not _marks(cells.values()) <= evidence):
            untidy = set(columns)  # the mark is in doubt after all, and with it what pandas read
            cells = self._readings(untidy)
        mark = _agreed_mark(_marks(cells.values()) | evidence, cells.values(), self.layout.delimiter)
        for place, column in enumerate(columns):
            missing, numbers = self.missing(column), values[:, place]
            plain = self._plain.pop(column, None)
            if plain is None or column in untidy:
                numbers[:] = self.convert(column, self._number(cells, mark, missing))
            else:
                numbers[:] = plain[self.rows]
            for code in filter(None, map(readings, missing.names)):
                numbers[numbers == float(next(iter(code.values())))] = np.nan
            if (huge := np.abs(numbers) > _LARGEST).any():
                problem = "is not a number that a model can take; if it means no value, add it to the site's missing"
                raise self.error(column, int(huge.argmax()), problem)
        return values

    def first_mark(self, columns: Sequence[int]) -> set[str]:
        """The site's decimal mark, or else that of the first cell that leaves no doubt, if there is one."""
        sampled = (cell for column in columns for cell in map(readings, self.sample[column]) if len(cell) == 1)
        return {self.site.decimal} if self.site.decimal else _marks(islice(sampled, 1))

    def _readings(self, columns: Collection[int]) -> dict[str, dict[str, Decimal]]:
        self.preload(columns)
        texts = {text for column in columns for text in self.text(column).unique().tolist()}
        return {text: readings(text) for text in texts}

    def _number(
        self, cells: dict[str, dict[str, Decimal]], mark: str | None, missing: Vocabulary
    ) -> Callable[[str], float]:
        blanks = set(map(folded, missing.names))
        remedy = (
            f'decimal is "{self.site.decimal}", but other cells use the other mark'
            if self.site.decimal
            else 'use one decimal mark throughout, and set the site\'s decimal to "." or ","'
        )

        def number(text: str) -> float:
            cell = cells[text]
            if not cell and folded(text) not in blanks:
                raise ValueError("is not a number; if it means no value, add it to the site's missing")
            if len(set(cell.values())) < 2:
                return float(next(iter(cell.values()), np.nan))
            if mark is None:
                raise ValueError(f"could be {float(cell['.']):g} or {float(cell[',']):g}: {remedy}")
            return float(cell[mark])

        return number


def _marks(cells: Iterable[dict[str, Decimal]]) -> set[str]:
    """The decimal marks of the cells that leave no doubt."""
    return {mark for cell in cells if len(cell) == 1 for mark in cell}


def _agreed_mark(seen: set[str], cells: Iterable[dict[str, Decimal]], delimiter: str) -> str | None:
    """The one mark that was seen. Failing any, a point where commas separate."""
    if seen:
        return next(iter(seen)) if len(seen) == 1 else None
    has_commas = any(len(cell) == 2 and abs(cell["."]) > abs(cell[","]) for cell in cells)
    return "." if delimiter == "," and not has_commas else None
