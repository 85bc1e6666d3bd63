"""Rows among or below the data that are no patient's: totals, headings, footnotes and a header that comes again."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from fedekd_app.data.tables.formats.headers import Body, Row
from fedekd_app.data.text import MISSING, column_key, folded
from fedekd_app.errors import DataError

_TOTAL = r"(?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|mean|average|median"
_SUMMARY = re.compile(rf'[\s",;|]*({_TOTAL})[ :.]*(?:\([^)]*\))?[ :]*(?:["\t,;|]|$)', re.IGNORECASE)
#: These could be values, such as SD for stable disease, so they count only in a column of numbers or ids.
_STATISTIC = re.compile(
    rf"\b({_TOTAL}|overall|all|count|sd|std|stdev|standard deviation|min|max|minimum|maximum|iqr|mittelwert)\b|^n ?="
)
_FOOTNOTE = re.compile(r"[*†‡#`]|[^\W\d][\w .]*:( |$)")
_LINES_NAMED = 5

log = logging.getLogger("fedekd.site")


class Margins:
    """Told each row in turn, it says which are layout, and at the end names them all in the log."""

    def __init__(self, path: Path, header: Row, body: Body, delimiter: str, above: Iterable[str]) -> None:
        """`above` are the lines before the first row of data."""
        self._path, self._header, self._body, self._delimiter = path, header, body, delimiter
        self._above = {text.strip("\ufeff\n") for text in above if text.strip()}
        self._names = sorted(filter(None, map(column_key, header)))
        self._first_name, self._longest_name = next(filter(None, header), "").lower(), max(header, key=len)
        self._left_out: dict[str, list[int]] = {}
        #: The lines that start with a word such as "total", and were kept.
        self._summaries: dict[int, str] = {}

    def could_hold(self, text: str, width: int, filled: int) -> bool:
        """A quick test, which spares nearly every row from being taken apart."""
        columns = len(self._header)
        odd = 2 * filled <= columns or width < columns or filled > columns
        named = self._longest_name in text or self._first_name in text[: len(self._first_name) + 4].lower()
        return odd or named or self._is_from_above(text) or bool(_SUMMARY.match(text))

    def holds(self, line: int, text: str, row: Row) -> bool:
        if self._is_from_above(text) or list(map(column_key, row)) == list(map(column_key, self._header)):
            return self.leave_out(line, "it repeats the header")
        if len(self._names) > 1 and sorted(filter(None, map(column_key, row))) == self._names:
            raise DataError(
                f"{self._path}, line {line} is the header again, in another order: "
                "the rows below it come from a file whose columns must first be put in the same order"
            )
        if self._is_note(row):
            return self.leave_out(line, "it is a heading or a note, and no row of data")
        if summary := _SUMMARY.match(text):
            if self._body.is_foreign(*_first(row)):
                return self._leave_out_summary(line, summary[1])
            self._summaries[line] = summary[1]
        return False

    def ends_with(self, line: int, row: Row, following: int) -> bool:
        """Whether the last row sums up the others. `following` lines before it start with such a word too."""
        column, cell = _first(row)
        if _STATISTIC.search(folded(cell)) and self._body.is_foreign(column, cell):
            return self._leave_out_summary(line, cell)
        # A word such as "total" that starts other rows too is a value, as in a column of operations.
        others = {word.lower() for other, word in self._summaries.items() if other < line - following}
        word = self._summaries.get(line)
        return word is not None and word.lower() not in others and self._leave_out_summary(line, word)

    def starts_like_a_summary(self, line: int) -> bool:
        return line in self._summaries

    def leave_out(self, line: int, why: str) -> bool:
        self._left_out.setdefault(why, []).append(line)
        return True

    def report(self, rows: int) -> None:
        for why, (first, *others) in self._left_out.items():
            more = ", ".join(map(str, others[:_LINES_NAMED])) + (" and more" if others[_LINES_NAMED:] else "")
            also = f". So too line(s) {more}, which makes {len(others) + 1}" if others else ""
            log.warning("%s, line %d is left out: %s%s", self._path, first, why, also)
        if 0 < len(self._summaries) < rows / 5:
            line, word = next(iter(self._summaries.items()))
            log.warning("%s, line %d starts with %r: if it sums up other rows, delete it", self._path, line, word)

    def _is_from_above(self, text: str) -> bool:
        return text.strip("\ufeff\n") in self._above

    def _leave_out_summary(self, line: int, word: str) -> bool:
        self._summaries.pop(line, None)
        return self.leave_out(line, f"it starts with {word!r}, like a summary of the rows")

    def _is_note(self, row: Row) -> bool:
        column, cell = _first(row)
        columns, filled = len(self._header), sum(map(bool, row))
        if columns < 2 or folded(cell) in MISSING or _SUMMARY.match(cell):
            return False
        if _FOOTNOTE.match(cell) and not self._body.mostly(column, _FOOTNOTE.match):
            return filled == 1 or (" " in cell and (2 * filled <= columns or len(row) != columns))
        if filled > 1:
            return False
        sentence = cell.count(" ") > 1 and self._body.mostly(column, lambda other: " " not in other)
        return (self._body.is_foreign(column, cell) and (columns > 2 or " " in cell)) or (sentence and columns > 2)


def _first(row: Row) -> tuple[int, str]:
    return next(((column, cell) for column, cell in enumerate(row) if cell), (0, ""))
