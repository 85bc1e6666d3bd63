"""A second file that holds the outcome or the labels, joined to the data's rows by a key."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedekd_app.data.questions import ask
from fedekd_app.data.tables.cells import Added, UnclearError, categorical
from fedekd_app.data.text import MISSING, folded, id_key
from fedekd_app.errors import DataError

if TYPE_CHECKING:
    from fedekd_app.data.tables.sheets import Sheet

_EXPONENT = re.compile(r"\d([.,]\d+)?e\+\d+")
_NAMED = 5

log = logging.getLogger("fedekd.site")


def joined(sheet: "Sheet", second: "Sheet") -> "Sheet":
    """Many of the data's rows may share a key, as a patient's visits or images do."""
    site = sheet.site
    if not site.join_on:
        raise _no_key(sheet, second)
    remedy = "correct the site's join-on, or its rename, which applies to both files"
    places = [[own.require(name, remedy) for name in site.join_on] for own in (sheet, second)]
    ours, theirs = _keys(sheet, places[0], second, places[1])
    group, distinct = pd.factorize(theirs)
    partner = pd.Index(distinct).get_indexer(ours)
    partner[ours == ""] = -1
    if (lone := partner < 0).all():
        raise DataError(
            f"no row of {sheet.path} has a partner in {second.path}: "
            f"its keys are like {_named(ours)}, and those there like {_named(theirs)}. Correct the site's join-on"
        )
    if (spare := ~np.isin(group, partner)).any():
        log.warning(
            "%s: %d of %d rows have a key that %s lacks, and are not used: %s",
            *(second.path, spare.sum(), len(second), sheet.path.name, _named(theirs[spare])),
        )
    if len(repeated := pd.unique(theirs[pd.Series(group).duplicated().to_numpy() & ~spare])):
        log.warning("%s: %d key(s) are on several rows: %s", second.path, len(repeated), _named(repeated))
    columns = [column for column, name in enumerate(second.header) if name and column not in places[1]]
    sheet = replace(sheet, added=list(_columns(sheet, second, columns, group, partner)))
    return _without_partner(sheet, second, lone, ours) if lone.any() else sheet


def _no_key(sheet: "Sheet", second: "Sheet") -> DataError:
    shared = [column for column, name in enumerate(second.header) if name and sheet.places(second.name(column))]
    problem = f"set the site's join-on to the column by which {second.path} is joined to {sheet.path.name}"
    if not shared:
        return DataError(f"{problem}. They share none, so the site's rename must give it one name in both")
    key = second.name(max(shared, key=lambda column: len(second.stored(column).unique())))
    return UnclearError(f"{problem}, such as {key!r}", {"join-on": key})


def _keys(sheet: "Sheet", ours: list[int], second: "Sheet", theirs: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """With "" where any part of a key is missing."""
    parts = [_alike(_ids(sheet, own), _ids(second, other)) for own, other in zip(ours, theirs, strict=True)]
    first, last = (
        np.array([" / ".join(key) if all(key) else "" for key in zip(*side, strict=True)], object)
        for side in zip(*parts, strict=True)
    )
    return first, last


def _ids(sheet: "Sheet", column: int) -> np.ndarray:
    def key(text: str) -> str:
        if _EXPONENT.fullmatch(key := id_key(text)):
            raise ValueError("looks like an id that a spreadsheet has rounded: export the column again, as text")
        return "" if key in MISSING else key

    return sheet.convert(column, key, object)


def _alike(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A spreadsheet turns 0042 into 42, and one file may name an image with its folder or extension.

    These are set aside only if that joins more rows, and makes no two keys of one file the same.
    """
    distinct = set(ours), set(theirs)
    if distinct[0] <= distinct[1]:
        return ours, theirs
    bare = {
        key: re.sub(r"^.*[/\\](?=.*\.[a-z]{3,4}$)|\.[a-z]{3,4}$|^0+(?=\d+$)", "", key) for key in set.union(*distinct)
    }
    plain = [set(map(bare.get, keys)) for keys in distinct]
    if list(map(len, plain)) != list(map(len, distinct)) or len(plain[0] & plain[1]) <= len(distinct[0] & distinct[1]):
        return ours, theirs
    return np.array(list(map(bare.get, ours)), object), np.array(list(map(bare.get, theirs)), object)


def _columns(
    sheet: "Sheet", second: "Sheet", columns: list[int], group: np.ndarray, partner: np.ndarray
) -> Iterator[Added]:
    """Of several rows with one key, a filled cell stands for the blank ones."""
    second.preload(columns)
    for column in columns:
        cells, name = second.stored(column), second.header[column]
        texts = cells.categories.tolist()
        same = pd.factorize(np.array(list(map(id_key, texts)), object))[0][cells.codes]
        filled = np.array([folded(text) not in ("", "na", ".") for text in texts])[cells.codes]
        order = np.lexsort((~filled, group))
        chosen = order[np.unique(group[order], return_index=True)[1]]
        disputed = np.isin(partner, group[filled & (same != same[chosen][group])])
        codes = np.where(partner < 0, len(texts), cells.codes[chosen][partner].astype(int))
        lines = np.where(partner < 0, 0, second.layout.lines[chosen][partner])
        name = _beside(name, second) if sheet.places(second.name(column)) else name
        yield Added(name, categorical(codes, [*texts, ""]), second.layout, column, lines, disputed)


def _beside(name: str, second: "Sheet") -> str:
    """For a column that the data's own file has too."""
    return f"{name} in {second.path.name}"


def _without_partner(sheet: "Sheet", second: "Sheet", lone: np.ndarray, keys: np.ndarray) -> "Sheet":
    site = sheet.site
    told = (
        f"{lone.sum()} of the {len(sheet)} rows of {sheet.path} have no partner in {second.path.name}, "
        f"first on line {sheet.line(int(lone.argmax()))}: {_named(keys[lone])}"
    )
    if site.skip_unlabelled:
        log.warning("%s. They are left out", told)
        return sheet.keep(~lone)
    if not any("" in entries for entries in (site.labels, *site.values.values())):
        raise UnclearError(
            f"{told}. Set the site's skip-unlabelled = true to leave them out; or, if that file lists only the "
            'patients with the outcome, give the others theirs with values.OUTCOME = { "" = "ITS NAME" }',
            {"skip-unlabelled": True},
        )
    ask(
        "rows with no partner", f"{told}. They get what the site's values give a blank; skip-unlabelled leaves them out"
    )
    return sheet


def settled(sheet: "Sheet", inputs: Collection[int], others: Collection[int]) -> "Sheet":
    """Once the columns in use are known: the rows on which the second file leaves no doubt."""
    if (stray := next(filter(sheet.joined, inputs), None)) is not None:
        raise DataError(
            f"the input {sheet.name(stray)!r} is only in {sheet.source(stray).path}, and a model predicts from one "
            f"file: move the column into {sheet.path.name}, or take it out of the task"
        )
    for column, added in enumerate(sheet.added, len(sheet.layout.header)):
        if added.file is None or added.disputed is None:
            continue
        if column in others and (disputed := added.disputed[sheet.rows]).any():
            row = int(disputed.argmax())
            keys = sheet.written(sheet.places(sheet.site.join_on[0])[0])[disputed]
            problem = (
                f"differs on another row with the same key, for {disputed.sum()} row(s) of the data: {_named(keys)}"
            )
            error = sheet.error(column, row, problem)
            if not sheet.site.skip_unlabelled:
                raise DataError(f"{error}. Keep one, add a column to join-on, or set skip-unlabelled = true")
            log.warning("%s. They are left out", error)
            sheet = sheet.keep(~disputed)
        name = added.file.header[added.column]
        for own in set(sheet.places(name)) & set(others) - {column}:
            if (differs := sheet.convert(own, id_key, object) != sheet.convert(column, id_key, object)).any():
                ask(
                    f"{name}: both files",
                    f"{sheet.path.name} and {added.file.path.name} both have {name!r}, and differ in {differs.sum()} "
                    "row(s). The first is used, though the second may be meant",
                    {"rename": {added.name: sheet.name(own)}},
                )
    return sheet


def _named(keys: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(keys))
    more = f" and {len(distinct) - _NAMED} more" if len(distinct) > _NAMED else ""
    return ", ".join(repr(key[:40]) for key in distinct[:_NAMED]) + more
