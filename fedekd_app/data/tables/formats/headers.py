"""Which line of a table names its columns, and what the lines beside that one are."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from fedekd_app.data.tables.cells import Sought
from fedekd_app.data.tables.quantities import quantity
from fedekd_app.data.text import MISSING, column_key, folded, readings, words

Row = list[str]

ID_HEADING = re.compile(r"\b(no|nr|num|number|index|row|case|record|patient|subject|sample|mrn|name)\b|id$")
#: An id, a date or a file's name.
_TOKEN = re.compile(r"[^\s{]*\d\S*( \d\S*)?( [ap]m)?|.*\.[a-z]{3,4}")
_MOSTLY = 0.8
_FEWEST_ROWS = 3


def named(row: Row, sought: Sought) -> int:
    """How many of the sought columns this row names."""
    keys = set(map(column_key, row))
    return sum(not keys.isdisjoint(names) for names in sought)


def find_header(
    top: list[str], sought: Sought, delimiters: str, split: Callable[[str, str], Row]
) -> tuple[int, int, str]:
    """The line and separator that name the most sought columns, and how many. Failing any, the first full line."""
    if not top[0].startswith('"') or '" "' not in top[0]:  # spaces separate only as R writes them
        delimiters = delimiters.replace(" ", "")
    most, start, separator = (0, 0), 0, ","
    for number, line in enumerate(top if sought else []):
        for delimiter in delimiters:
            row = split(line, delimiter)
            found = (named(row, sought), len(row))
            if found[0] > most[0] or (found > most and number == start):
                most, start, separator = found, number, delimiter
        if most[0] == len(sought):
            break
    if most[0]:
        return most[0], start, separator
    filled = {number: line for number, line in enumerate(top) if line.strip()}
    tables = {delimiter: [split(line, delimiter) for line in filled.values()] for delimiter in delimiters}
    agree = {mark: _lines_that_agree(table) for mark, table in tables.items()}
    # Cells and titles seldom hold tabs, and often commas.
    separator = max(agree, key=lambda mark: (mark == "\t" and 2 * agree[mark] > len(filled), agree[mark], mark != ","))
    separator = separator if agree[separator] else delimiters[0]
    rows = dict(zip(filled, tables[separator], strict=True))
    counts = {number: sum(map(bool, row)) for number, row in rows.items()}
    usual = statistics.median_high([count for count in counts.values() if count] or [0])
    full = [number for number, count in counts.items() if count >= max(usual - 1, min(usual, 3))]
    width = _usual_width(tables[separator])
    start = next((number for number in full if len(rows[number]) >= width or not _is_a_title(number, rows)), 0)
    below = [row for number, row in rows.items() if number >= start]
    # A header with many gaps, or none over R's row names, is not full.
    if counts.get(start - 1, 0) > 1 and len(below[0]) - len(above := rows[start - 1]) in (0, 1):
        start -= starts_with_data(below) and Body(below).is_described_by([""] * (len(below[0]) - len(above)) + above)
    return 0, start, separator


def _is_a_title(number: int, rows: Mapping[int, Row]) -> bool:
    """Of a line that is narrower than the table: whether a gap or a header follows it, rather than the data."""
    below = [row for other, row in rows.items() if other > number + 1]
    following = rows.get(number + 1)
    return following is None or len(following) <= len(rows[number]) or Body(below).is_described_by(following)


def _usual_width(rows: list[Row]) -> int:
    """Going by the later half, where the table is."""
    return statistics.mode(map(len, reversed(rows[len(rows) // 2 :])))


def _lines_that_agree(rows: list[Row]) -> int:
    return list(map(len, rows)).count(width) if (width := _usual_width(rows)) > 1 else 0


def starts_with_data(rows: list[Row]) -> bool:
    """Whether each cell of the first row is of a kind with those below it, as a column's name is not."""

    def fits(cell: str, column: Sequence[str]) -> bool:
        below = set(map(folded, column)) - MISSING
        if cell in MISSING or cell in below:
            return True
        if all(map(readings, below)):
            return bool(readings(cell))
        return all(re.search(r"\d|\.[a-z]{3,4}$", text) for text in (cell, *below))  # ids, dates and files

    first = list(map(folded, rows[0]))
    # Files that were put end to end repeat their header.
    others = [row for row in rows[1:] if len(row) == len(first) and list(map(folded, row)) != first]
    if not others or first == list(map(str, range(len(first)))):  # pandas numbers the columns that have no name
        return False
    return all(map(fits, first, zip(*others, strict=True)))


class Body:
    """What a table's first rows show of each column, by which a line of layout is told from a patient's."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._columns = rows, dict[int, Counter[str]]()

    def values(self, column: int) -> Counter[str]:
        if column not in self._columns:
            cells = (folded(row[column]) for row in self._rows if column < len(row))
            self._columns[column] = Counter(cell for cell in cells if cell not in MISSING)
        return self._columns[column]

    def mostly(self, column: int, test: Callable[[str], object]) -> bool:
        values = self.values(column)
        return bool(values) and sum(n for cell, n in values.items() if test(cell)) >= _MOSTLY * values.total()

    def is_foreign(self, column: int, cell: str) -> bool:
        """Whether this is a word among numbers, ids, dates or files."""
        cell = folded(cell)
        if self.mostly(column, lambda other: quantity(other) or other == cell):
            return not quantity(cell) and any(map(quantity, self.values(column)))
        return not _TOKEN.fullmatch(cell) and self.mostly(column, _TOKEN.fullmatch)

    def is_described_by(self, row: Row) -> bool:
        """Whether this row holds descriptions or units: none of its cells could be a value, and some plainly not."""
        if len(row) > 1 and not "".join(row).strip("-–—=+:"):  # no column has a unit, or a rule is drawn
            return any(len(cell) > 1 or self.mostly(column, quantity) for column, cell in enumerate(row) if cell)
        if len(row) > _FEWEST_ROWS and row == [str(column + 1) for column in range(len(row))]:  # as on a paper form
            return not all(self.mostly(column, lambda cell: len(cell) == 1) for column in range(len(row)))
        cells = {column: key for column, cell in enumerate(row) if (key := folded(cell)) not in MISSING}
        if not cells or len(self._rows) < _FEWEST_ROWS or any(map(readings, cells.values())):
            return False
        foreign = new = 0
        for column, cell in cells.items():
            values = self.values(column)
            if self.is_foreign(column, cell):
                foreign += 1
            elif cell in values or self.mostly(column, _TOKEN.fullmatch):
                return False
            else:
                new += self.mostly(column, lambda other: values[other] > _FEWEST_ROWS)  # noqa: B023 (used at once)
        return foreign + new > (1 if foreign else 2) or (foreign == len(cells) == 1 and len(row) > 2)


def has_groups(upper: Row, lower: Row) -> bool:
    """Whether a name in the upper row spans several columns that the lower row names."""
    pairs = zip(itertools.pairwise(upper), itertools.pairwise(lower), strict=False)
    return any(left and right in ("", left) and all(names) for (left, right), names in pairs)


def two_tiers(upper: Row, lower: Row) -> Row:
    """The lower names, with the upper in place of a blank one and before one that repeats, as in Left IOP."""
    groups: Iterable[str] = itertools.accumulate(upper + [""] * len(lower), lambda group, name: name or group)
    repeated = {name for name, count in Counter(lower).items() if count > 1}
    return [
        own if not name else f"{group} {name}".strip() if name in repeated else name
        for name, own, group in zip(lower, upper + [""] * len(lower), groups, strict=False)
    ]


def row_names(header: Row, rows: Sequence[Row], texts: Sequence[str]) -> tuple[bool, bool]:
    """Where every row has a cell more than the header: whether the first is R's row name, and whether that is sure.

    Otherwise the last is a column with no name, or what a separator at the end of each line leaves.
    """
    firsts = [row[0] for row in rows]
    if len(set(firsts)) < len(firsts):
        return False, True
    counting = firsts == [str(number + 1) for number in range(len(rows))]
    # R puts its row names in quotes, even where they are numbers, and leaves the other numbers bare.
    quoted = all(text.startswith('"') for text in texts)
    bare = any(readings(cell) and f'"{cell}"' not in text for cell, text in zip(rows[0], itertools.repeat(texts[0])))
    like_r, named_like_an_id = quoted and bare, ID_HEADING.search(words(header[0]))
    if any(row[-1] for row in rows):
        return True, quoted or (counting and not named_like_an_id)
    if like_r:
        return not named_like_an_id or counting, not named_like_an_id and all(map(str.isdecimal, firsts))
    if named_like_an_id or not (counting or all(re.match(r"\D.*\d$", first) for first in firsts)):
        return False, True
    return True, False
