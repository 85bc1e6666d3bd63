"""A sheet's column as the task's classes or categories, and the cells whose place among them is in doubt."""

import difflib
import logging
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedekd_app.data.questions import ask
from fedekd_app.data.text import DASHES, MISSING, SIGNS, Vocabulary, folded, readings

if TYPE_CHECKING:
    from fedekd_app.data.tables.sheets import Sheet

_POSITIVE = re.compile(r"\(?[1-4]?\++\)?|\+[1-4]|\+/?-|±|pos(itive)?")
#: Beside these, NA is North America, Namibia or sodium.
_LIKE_NA = frozenset({"eu", "as", "af", "sa", "oc", "us", "za", "de", "fr", "gb", "k", "cl", "ca", "mg"})
_ROUNDED = re.compile(r"-?\d?([.,]0*)?(e[+-]?0+)?")  # a small whole number, as any program may write it

log = logging.getLogger("fedekd.site")


def signs_that_are_values(texts: Collection[str]) -> set[str]:
    """Of a column's distinct texts, those that could stand for no value and here do not."""
    values = {text.strip() for text in texts if folded(text) not in MISSING}
    if any(_POSITIVE.fullmatch(folded(value)) for value in values):
        return {text for text in texts if folded(text) in SIGNS}
    if not (words := {value for value in values if not readings(value)}) or 2 * len(words) < len(values):
        return set()
    signs = {"none"}
    if len(values) == 1:  # as x and -, or a gene that is present or null
        signs |= DASHES | ({"null"} if "null" in texts or "Null" in texts else set())
    if len(_LIKE_NA.intersection(map(folded, words))) > 1:
        signs.add("na")
    return {text for text in texts if folded(text) in signs}


def codes_of(
    sheet: "Sheet", column: int, known: Vocabulary, *, outcome: bool = False, expected: str = ""
) -> np.ndarray:
    """Each cell's index among the `known`, or NaN where it is missing."""
    cells, missing, name = sheet.text(column, known), sheet.missing(column), sheet.name(column)
    found: dict[int | None, list[str]] = {}

    def code(text: str) -> float:
        index = known.find(text)
        if index is None and not missing.matches(text):
            written = sheet.written(column)[_row(cells, text)].strip()[:60]
            close = next(iter(difflib.get_close_matches(text.strip(), known.names, 1, 0.4)), "ITS NAME")
            problem = f"is not {expected}" if expected else known.objection(text)
            meanings = _shifted(sheet.written(column), known) or {written: close}
            entries = ", ".join(f'"{own}" = "{meant}"' for own, meant in meanings.items())
            entry = f'values."{name}" = {{ {entries} }}'
            raise ValueError(f'{problem}; say what it means, as with the site\'s {entry}, or with "" for no value')
        found.setdefault(index, []).append(text)
        return np.nan if index is None else index

    _refuse_other_coding(sheet, column, known)
    codes = sheet.convert(column, code, cells=cells)
    declared, dropped = Vocabulary(sheet.declared_missing(column)), found.pop(None, [])
    values = signs_that_are_values([*known.names, *dropped])
    for text in dropped:
        if (text in values or folded(text) in SIGNS) and not declared.matches(text):
            told = (
                f"{sheet.cell(column, _row(cells, text))}: {(cells == text).sum()} cell(s) with {text.strip()!r} are "
                f"read as no value. If that is a result, list it in the task or give it a name with the site's "
                f'values."{name}", and if not, add it to the site\'s missing'
            )
            if outcome or (text in values and folded(text) != "none"):
                ask(f"{name}: {text.strip()}", told)
            else:
                log.warning("%s", told)
    for index, texts in found.items():
        ask_of_merged_codes(sheet, column, cells, texts, f"read as {known.names[index or 0]!r}", "the task")
    return codes


def _shifted(cells: pd.Categorical, known: Vocabulary) -> dict[str, str]:
    """For codes that count from another number, such as 1 and 2 for 0 and 1, every one has to be given its meaning."""
    own = sorted({text.strip() for text in cells.unique() if text.strip().isdecimal()}, key=int)
    if len(own) != len(known.names) or not all(name.isdecimal() for name in known.names):
        return {}
    pairs = dict(zip(own, sorted(known.names, key=int), strict=True))
    return pairs if len({int(code) - int(name) for code, name in pairs.items()}) == 1 else {}


def _refuse_other_coding(sheet: "Sheet", column: int, known: Vocabulary) -> None:
    """Where H means M and M means F, a column that holds an F is not in that coding, and its M may be a man."""
    recoding = sheet.recoding(column)
    turned = {own: shared for own, shared in recoding.entries.items() if own != shared}
    if {known.find(shared) for shared in turned.values()} - {None} != set(range(len(known.names))):
        return  # the site writes some of the task's names as they are
    reused = {recoding.key(shared) for shared in turned.values()}
    for own, shared in turned.items():
        if own in reused and shared and recoding.key(shared) is None:
            cells, meant, absent = sheet.written(column), Vocabulary([shared]), sheet.missing(column)
            for text in (text for text in cells.unique() if meant.matches(text) and not absent.matches(text)):
                problem = f"is not in the site's coding, where {own!r} stands for {shared!r}"
                remedy = f'give this data\'s own values."{sheet.name(column)}"'
                raise sheet.error(column, _row(cells, text), f"{problem}, so {own!r} is in doubt: {remedy}")


def ask_of_merged_codes(
    sheet: "Sheet", column: int, cells: pd.Categorical, texts: Collection[str], how: str, where: str
) -> None:
    """`texts` all matched one name. Those that did so by value, as 250.00 matches 250.0, may be other codes."""
    spellings = {folded(text).replace(",", "."): text for text in texts}
    if len(spellings) > 1 and not all(map(_ROUNDED.fullmatch, spellings)):
        first, second = list(spellings.values())[:2]
        ask(
            f"{sheet.name(column)}: {second.strip()}",
            f"{sheet.cell(column, _row(cells, second))}: {second.strip()!r} and {first.strip()!r} are both {how}, "
            f"being the same number. If these codes differ, list both in {where}",
        )


def _row(cells: pd.Categorical, text: str) -> int:
    return int(np.argmax(cells == text))
