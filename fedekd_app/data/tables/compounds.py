"""Cells that hold several things, such as `DM; HTN` and `120/80`, and cells that stand for the one above."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedekd_app.data.tables.cells import Added, categorical
from fedekd_app.data.text import MISSING, column_key, folded, split_list
from fedekd_app.errors import DataError

if TYPE_CHECKING:
    from fedekd_app.data.tables.sheets import Sheet

MAX_ITEMS = 500
PARTS = re.compile(r"(?<![nN])/|(?<=\d) ?[x×] ?(?=\d)")

log = logging.getLogger("fedekd.site")


def rows_continued(columns: Iterable[pd.Categorical]) -> np.ndarray:
    """For each row, itself; or, if it is blank in all these columns, the last above it that is not."""
    filled = [np.array([bool(text.strip()) for text in own.categories.tolist()])[own.codes] for own in columns]
    rows: np.ndarray = np.maximum.accumulate(np.where(np.any(filled, 0), np.arange(len(filled[0])), 0))
    return rows


def taken_apart(sheet: "Sheet", sought: Iterable[str]) -> "Sheet":
    """With a column for each item of the site's `lists` and each of its `parts`, where this file has them."""
    site, wanted, added = sheet.site, list(sought), list[Added]()
    whole = replace(sheet, rows=np.arange(len(sheet.layout.lines)))
    for name in (*site.lists, *site.parts):
        if any(map(whole.joined, whole.places(name))):
            raise DataError(f"{name!r} is in the second file, and the site's lists and parts are for inputs")
    for name in site.lists:
        for column in whole.places(name):
            added += _items(whole, column, wanted)
    for name, parts in site.parts.items():
        for column in whole.places(name):
            added += _parts(whole, column, parts)
    return replace(sheet, added=[*sheet.added, *added]) if added else sheet


def items_in(sheet: "Sheet", column: int, text: str) -> list[str]:
    recoding = sheet.recoding(column)
    listed = split_list(recoding(text)) if recoding.key(text) is not None else map(recoding, split_list(text))
    return [item for item in listed if folded(item) not in MISSING]


def _items(sheet: "Sheet", column: int, wanted: Sequence[str]) -> Iterator[Added]:
    """Those that the task asks for count too, since a few patients need not have every item."""
    cells, prefix, missing = sheet.written(column), sheet.name(column), sheet.missing(column)
    recoding, texts = sheet.recoding(column), cells.categories.tolist()
    unknown = [bool(missing.matches(text)) and folded(text) not in ("", "none", "-") for text in map(recoding, texts)]
    lists = [[] if skip else items_in(sheet, column, text) for text, skip in zip(texts, unknown, strict=True)]
    asked = (name.rpartition(":") if ":" in prefix else name.partition(":") for name in wanted)
    names = [item.strip() for own, _, item in asked if item and column_key(own) == column_key(prefix)]
    items = {column_key(item): item for item in reversed([*names, *(item for own in lists for item in own)])}
    if names:
        items = {key: item for key, item in items.items() if key in set(map(column_key, names))}
        if others := sorted({item for own in lists for item in own if column_key(item) not in items}):
            shown = ", ".join(others[:20])
            log.warning("%s, column %r also lists %s, which the task does not use", sheet.path, prefix, shown)
    if len(items) > MAX_ITEMS:
        raise DataError(
            f"{sheet.path}, column {prefix!r} lists over {MAX_ITEMS} items: take it out of the site's lists"
        )
    keys = [set(map(column_key, own)) for own in lists]
    for key, item in sorted(items.items()):
        marks = ["" if skip else "01"[key in own] for own, skip in zip(keys, unknown, strict=True)]
        yield Added(f"{prefix}: {item}", categorical(cells.codes, marks))


def _parts(sheet: "Sheet", column: int, names: Sequence[str]) -> Iterator[Added]:
    missing = sheet.missing(column)

    def split(text: str) -> list[str]:
        parts = [""] * len(names) if missing.matches(text) else PARTS.split(text)
        if len(parts) != len(names):
            raise ValueError(f"is not {'/'.join(names)}, as the site's parts say; its values or missing can mend it")
        return parts

    for name, texts in zip(names, sheet.convert(column, split, object).T, strict=True):
        yield Added(name, categorical(*pd.factorize(texts)))
