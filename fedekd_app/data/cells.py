"""The text of a spreadsheet's cells, as people type it."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "-", "–", "—", "."})

_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\{group}\d{{3}})+)(?:\{mark}\d*)?|\{mark}\d+)(?:e[+-]?\d+)?", re.ASCII
    )
    for mark, group in (".,", ",.")
}


def folded(text: str) -> str:
    """Without what a reader would not see as a difference: case, spacing and the form of accents."""
    visible = unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(visible.casefold().split()).replace("−", "-")


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name)).strip()


def value_key(text: str) -> str:
    """For categories and labels, where a spreadsheet may have turned 1 into 1.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", folded(text))


def readings(text: str) -> dict[str, float]:
    """The number that a cell means under each decimal mark that can explain it: 1.234 has two."""
    text = _SPACES.sub("", folded(text))
    values = {
        mark: float(text.replace(group, "").replace(mark, "."))
        for mark, group in (".,", ",.")
        if _NUMBER[mark].fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def decimal_mark(cells: Iterable[dict[str, float]], delimiter: str, declared: str | None) -> str | None:
    """The mark that the site and the unambiguous cells agree on. Failing any, a point where commas separate."""
    cells = list(cells)
    seen = {mark for cell in cells if len(cell) == 1 for mark in cell} | set(declared or ())
    if seen:
        return seen.pop() if len(seen) == 1 else None
    has_commas = any(len(cell) == 2 and abs(cell["."]) > abs(cell[","]) for cell in cells)
    return "." if delimiter == "," and not has_commas else None
