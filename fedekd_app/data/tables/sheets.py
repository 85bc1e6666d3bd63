"""A table's columns as text, categories or numbers, by the site's keys. Every error names the line and the column."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fedekd_app.config.site import Conversion, Site
from fedekd_app.data.tables import categories, compounds, joins, measures
from fedekd_app.data.tables.cells import MAX_BYTES, SAMPLE_ROWS, Added, Cells, Sought, recoded
from fedekd_app.data.tables.formats.delimited import WORKBOOKS, read_text
from fedekd_app.data.tables.formats.frames import FRAME, read_frame
from fedekd_app.data.tables.formats.statistical_formats import STATISTICS_FILES, read_typed
from fedekd_app.data.tables.quantities import without_a_mark
from fedekd_app.data.text import MISSING, SIGNS, Recoding, Vocabulary, column_key, readings
from fedekd_app.errors import DataError

_USUAL_BLANKS = {form for text in MISSING - SIGNS for form in (text, text.upper(), text.title())} | {"NaN", " "}

Entry = TypeVar("Entry")


def read_sheet(path: Path | pd.DataFrame, site: Site, sought: Sought = ()) -> "Sheet":
    """`sought` finds the header, and in a workbook the sheet."""
    keys = [[key] for key in site.join_on] if site.join else []
    sheet = _read_file(path, site, [*sought, *keys])
    if site.join:
        lacking = [names for names in sought if not any(map(sheet.places, names))]
        second = _read_file(site.join, site.model_copy(update={"sheet": site.join_sheet}), [*lacking, *keys])
        sheet = joins.joined(sheet, second)
    return compounds.taken_apart(sheet, [name for names in sought for name in names])


def _read_file(path: Path | pd.DataFrame, site: Site, sought: Sought) -> "Sheet":
    if isinstance(path, pd.DataFrame):
        return Sheet(FRAME, site, read_frame(path), np.arange(len(path)))

    def spellings(names: Collection[str]) -> set[str]:
        keys = set(map(column_key, names))
        return keys | {column_key(own) for own, shared in site.rename.items() if column_key(shared) in keys}

    suffix, wanted = path.suffix.lower(), list(map(spellings, sought))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a table")
        if suffix in STATISTICS_FILES:
            cells: Cells = read_typed(path, site)
        elif suffix in WORKBOOKS:
            from fedekd_app.data.tables.formats.workbooks import read_workbook

            cells = read_workbook(path, site, wanted)
        else:
            cells = read_text(path, site, wanted)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    return Sheet(path, site, cells, np.arange(len(cells.lines)))


@dataclass(frozen=True)
class Sheet:
    """A column is given by its position, and a row by its position among `rows`."""

    path: Path
    site: Site
    layout: Cells
    #: Which of the layout's rows are in use.
    rows: np.ndarray
    #: They follow the file's own columns.
    added: Sequence[Added] = ()
    #: Entries that hold for these columns besides their own `values`: the outcome's, whatever it is called here.
    outcome: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    _stored: dict[int, pd.Categorical] = field(default_factory=dict)
    #: Columns as pandas reads them as numbers, or None for one in which some cell is not a plain number.
    _plain: dict[int, np.ndarray | None] = field(default_factory=dict)
    _first: list[list[str]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def keep(self, rows: np.ndarray) -> "Sheet":
        return replace(self, rows=self.rows[rows])

    @cached_property
    def header(self) -> list[str]:
        return [*self.layout.header, *(column.name for column in self.added)]

    @property
    def ids(self) -> list[str]:
        """Empty rows are counted too, so that an id finds its row in the file."""
        return list(map(str, self.layout.numbers[self.rows].tolist()))

    # Finding columns

    @cached_property
    def _renames(self) -> dict[str, str]:
        return {column_key(own): shared for own, shared in self.site.rename.items()}

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        """By the task's name for a column, where the site's `rename` gives one, and by its own."""
        own, renamed = dict[str, list[int]](), dict[str, list[int]]()
        for column, name in enumerate(self.header):
            own.setdefault(key := column_key(name), []).append(column)
            if key in self._renames:
                renamed.setdefault(column_key(self._renames[key]), []).append(column)
        return own | renamed

    def name(self, column: int) -> str:
        """The task's name for it."""
        return self._renames.get(column_key(self.header[column]), self.header[column])

    def places(self, name: str) -> list[int]:
        """The columns that a site's key means by this name, which may be the task's or the site's own."""
        key = column_key(name)
        return self._positions.get(key) or self._positions.get(column_key(self._renames.get(key, name)), [])

    def find(self, *names: str) -> int | None:
        found = sorted({column for name in names for column in self._positions.get(column_key(name), [])})
        if len(found) > 1:
            raise DataError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} could both be {names[0]!r}; rename one"
            )
        if found and not self._added(found[0]) and (short := self.layout.widths[self.rows] <= found[0]).any():
            row = int(short.argmax())
            raise DataError(
                f"{self.path}, line {self.line(row)} has {self.layout.widths[self.rows[row]]} cells "
                f"where the header has {len(self.layout.header)}"
            )
        return found[0] if found else None

    def require(self, name: str, remedy: str) -> int:
        if (column := self.find(name)) is None:
            raise self.lacks(repr(name), remedy)
        return column

    def _added(self, column: int) -> Added | None:
        return self.added[place] if (place := column - len(self.layout.header)) >= 0 else None

    def joined(self, column: int) -> bool:
        """Whether it comes from the site's second file."""
        return self.source(column) is not self.layout

    def source(self, column: int) -> Cells:
        return added.file if (added := self._added(column)) and added.file else self.layout

    def _declared(self, column: int, by_column: Mapping[int, Entry]) -> Entry | None:
        """What its file says of a column."""
        return by_column.get(added.column if (added := self._added(column)) and added.file else column)

    def description(self, column: int) -> str:
        return self._declared(column, self.source(column).descriptions) or ""

    def value_labels(self, column: int) -> Mapping[str, str]:
        return self._declared(column, self.source(column).labels) or {}

    def absent(self, column: int) -> Collection[str]:
        """The codes that the file itself declares to be no value."""
        return self._declared(column, self.source(column).absent) or ()

    # The site's keys for a column

    def _entries(self, column: int, by_name: Mapping[str, Entry]) -> list[Entry]:
        return [entry for name, entry in by_name.items() if column in self.places(name)]

    def recoding(self, column: int) -> Recoding:
        tables = [self.outcome.get(column, {}), *self._entries(column, self.site.values)]
        return Recoding({own: shared for table in tables for own, shared in table.items()})

    def conversions(self, column: int) -> list[Conversion]:
        return [conversion for entry in self._entries(column, self.site.units) for conversion in entry]

    def declared_missing(self, column: int) -> tuple[str, ...]:
        declared = self.site.missing
        return sum(self._entries(column, declared), ()) if isinstance(declared, dict) else declared

    def missing(self, column: int) -> Vocabulary:
        """What stands for no value in this column."""
        return Vocabulary((*MISSING, *self.declared_missing(column)))

    @cached_property
    def _filled_down(self) -> list[int]:
        return [column for name in self.site.fill_down for column in self.places(name) if not self._added(column)]

    # Messages

    def lacks(self, what: str, remedy: str) -> DataError:
        shown = ", ".join(filter(None, self.header))[:200]
        return DataError(f"{self.path} has no column {what}: {remedy}. {self.layout.heading} has: {shown}")

    def line(self, row: int) -> int:
        return int(self.layout.lines[self.rows[row]])

    def cell(self, column: int, row: int) -> str:
        added = self._added(column)
        line = 0 if added is None or added.lines is None else int(added.lines[self.rows[row]])
        place = self.source(column).place(line) if line else self.layout.place(self.line(row))
        return f"{place}, column {self.header[column]!r}"

    def error(self, column: int, row: int, problem: str) -> DataError:
        written = self.written(column)[row]
        meant = (
            f", which the site's values make {shared!r},"
            if (shared := self.recoding(column)(written)) != written
            else ""
        )
        return DataError(f"{self.cell(column, row)}: {written[:60]!r}{meant} {problem}")

    # Cells

    def first_cells(self, column: int) -> list[str]:
        """As they are stored."""
        if added := self._added(column):
            return list(added.texts[:SAMPLE_ROWS].tolist())
        if not self._first:
            self._first.extend(self.layout.first_rows())
        return self._first[column]

    @cached_property
    def sample(self) -> dict[int, list[str]]:
        """Each named column's first cells, to guess at what it holds."""

        def meant(column: int) -> list[str]:
            meaning, cells = self._meaning(column, labelled=True), self.first_cells(column)
            return list(map(str.strip, map(meaning, cells) if meaning else cells))

        return {column: meant(column) for column, name in enumerate(self.header) if name}

    def preload(self, texts: Iterable[int], numeric: Sequence[int] = ()) -> None:
        """Read these columns in one pass over the file, rather than one each."""
        own = [column for column in numeric if not self._added(column)]
        texts = {column for column in texts if not self._added(column)} - set(self._stored)
        mark = next(iter(measures.first_mark(self, own)), "." if self.layout.delimiter == "," else None)
        numbers = set(own) - set(self._plain) - set(self._stored) - texts if mark else set()
        numbers = {at for at in numbers if not self._meaning(at, labelled=True) and at not in self._filled_down}
        texts |= {at for at in numbers if not self._starts_plain(at)}  # which saves a second pass
        if texts or numbers:
            stored, plain = self.layout.read(texts, numbers - texts, mark or ".", self._blanks)
            self._stored.update(stored)
            self._plain.update(plain)

    def _starts_plain(self, column: int) -> bool:
        return all(
            text.lstrip("-")[:1].isdigit() and text[-1].isdigit()
            for text in {*self.first_cells(column)} - _USUAL_BLANKS
        )

    def _blanks(self, column: int) -> list[str]:
        return [*_USUAL_BLANKS, *(text for text in self.declared_missing(column) if not readings(text))]

    def plain(self, column: int, *, keep: bool = True) -> np.ndarray | None:
        """A column that `preload` read as numbers, before the site's keys; None unless each is a plain number."""
        numbers = self._plain.get(column) if keep else self._plain.pop(column, None)
        return None if numbers is None or self.recoding(column) else numbers[self.rows]

    def stored(self, column: int) -> pd.Categorical:
        """As the file has them, so codes rather than their labels."""
        if added := self._added(column):
            return added.texts[self.rows]
        if column not in self._filled_down:
            self.preload([column])
            return self._stored[column][self.rows]
        self.preload(self._filled_down)
        return self._stored[column][compounds.rows_continued(map(self._stored.get, self._filled_down))[self.rows]]

    def written(self, column: int) -> pd.Categorical:
        """As the site's people see them, before its `values`."""
        labels = self.value_labels(column)
        return recoded(self.stored(column), lambda code: labels.get(code, code)) if labels else self.stored(column)

    def entry_for(self, column: int) -> Callable[[str], str | None]:
        """Which of the column's `values` applies to a stored cell. One may name a value label, or else its code."""
        labels, recoding = self.value_labels(column), self.recoding(column)
        of_labels = set(map(recoding.key, labels.values()))

        def entry(code: str) -> str | None:
            if code in labels and (key := recoding.key(labels[code])) is not None:
                return key
            return None if (key := recoding.key(code)) in of_labels else key

        return entry

    def _meaning(
        self, column: int, *, labelled: bool, given: Callable[[str], str] = str
    ) -> Callable[[str], str] | None:
        """From a stored cell to the task's spelling, or None where they are the same."""
        labels, entries, absent = self.value_labels(column), self.recoding(column).entries, set(self.absent(column))
        if not (labels or entries or absent):
            return None
        entry, declared = self.entry_for(column), Vocabulary(self.declared_missing(column))

        def meaning(code: str) -> str:
            if (key := entry(code)) is not None:
                return given(entries[key])
            if code in absent or (code in labels and (declared.matches(code) or declared.matches(labels[code]))):
                return given(entries.get("", ""))
            return labels.get(code, code) if labelled else code

        return meaning

    def text(self, column: int, among: Vocabulary | None = None) -> pd.Categorical:
        """In the task's spelling. Codes stand for their value labels, unless only the codes are `among` these names."""
        labels = self.value_labels(column)
        by_label = among is None or any(map(among.matches, labels.values())) or not any(map(among.matches, labels))
        meaning = self._meaning(column, labelled=by_label)
        return recoded(self.stored(column), meaning) if meaning else self.stored(column)

    def number_texts(self, column: int, given: Callable[[str], str] = without_a_mark) -> pd.Categorical:
        """A label such as "no pain" leaves its code the number. Stata's `encode` gives labels that are the numbers."""
        absent = self.absent(column)
        numbers = [bool(readings(label)) for code, label in self.value_labels(column).items() if code not in absent]
        meaning = self._meaning(column, labelled=2 * sum(numbers) > len(numbers), given=given)
        return recoded(self.stored(column), meaning) if meaning else self.stored(column)

    def convert(
        self, column: int, value: Callable[[str], Any], dtype: type = np.float64, cells: pd.Categorical | None = None
    ) -> np.ndarray:
        """`value` is called once for each distinct text. A ValueError from it says what is wrong with that text."""
        codes, texts = pd.factorize(self.text(column) if cells is None else cells)
        values = []
        for code, text in enumerate(texts.tolist()):
            try:
                values.append(value(text))
            except ValueError as problem:
                raise self.error(column, int(np.argmax(codes == code)), str(problem)) from None
        converted: np.ndarray = np.array(values, dtype)[codes]
        return converted

    def codes(self, column: int, names: Sequence[str]) -> np.ndarray:
        """Each cell's index into `names`, or NaN where it is missing."""
        return categories.codes_of(self, column, Vocabulary(names))

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Rows × columns in the task's units, with NaN for missing."""
        return measures.numbers_of(self, columns)

    def first_mark(self, columns: Sequence[int]) -> set[str]:
        return measures.first_mark(self, columns)
