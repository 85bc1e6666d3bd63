"""The splits that a label file declares."""

import logging
from collections.abc import Collection

import numpy as np

from fedekd_app.data.labels import MARKS
from fedekd_app.data.pool import TEST, TRAIN, VALIDATION
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import MISSING, Vocabulary, folded, words
from fedekd_app.errors import DataError

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "train val", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "tune", "tuning"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout", "hold out", "held out"), TEST),
}
_SPLIT_WORDS = {"split", "fold", "kfold", "partition", "subset"}
_FEWEST_FOLDS = 3

log = logging.getLogger("fedekd.site")


def split_named(text: str) -> int | None:
    return _SPLIT_NAMES.get(words(text).removesuffix(" set"))


def _flagged_split(sheet: Sheet, column: int) -> int | None:
    """The split that a column such as `is_test` says yes or no to."""
    marks = Vocabulary(MARKS)
    flags = all(marks.matches(text) for text in set(sheet.sample[column]))
    return split_named(words(sheet.header[column]).removeprefix("is ")) if flags else None


def split_like(sheet: Sheet, taken: Collection[int]) -> list[int]:
    """The unused columns that look like a split, by their name or by their cells."""

    def looks_so(column: int, cells: set[str]) -> bool:
        named = not _SPLIT_WORDS.isdisjoint(words(sheet.header[column]).split())
        filled = (text for text in cells if folded(text) not in MISSING)
        splits = bool(cells - {""}) and all(split_named(text) is not None for text in filled)
        return named or (splits and any(split_named(text) is not None for text in cells))

    return [
        column
        for column, cells in sheet.sample.items()
        if column not in taken and (looks_so(column, set(cells)) or _flagged_split(sheet, column) is not None)
    ]


def split_column(sheet: Sheet, taken: Collection[int]) -> int | None:
    if sheet.site.split_column:
        column = sheet.require(sheet.site.split_column, "correct the site's split-column")
        if column in taken:
            raise DataError(f"the split column {sheet.site.split_column!r} cannot also be an input or the target")
        return column
    if (usual := sheet.find("split")) is not None and usual not in taken:
        return usual
    for name in (sheet.header[column] for column in split_like(sheet, taken)):
        log.warning(
            '%s: column %r looks like a split, but is not used. To keep its splits, set split-column = "%s"',
            *(sheet.path, name, name),
        )
    return None


def _number(text: str) -> str:
    return words(text).removeprefix("fold").removesuffix(" 0").strip()


def numbered_folds(sheet: Sheet, column: int) -> list[int]:
    """In order, or none if the column does not number folds."""
    folds = sorted({int(number) for number in map(_number, sheet.text(column).unique()) if number.isdecimal()})
    return folds if len(folds) >= _FEWEST_FOLDS else []


def read_splits(sheet: Sheet, column: int) -> np.ndarray:
    """Names of splits; yes or no under such a name; or numbered folds, of which the last two are held out."""
    if (flagged := _flagged_split(sheet, column)) is not None:
        yes = np.array(list(MARKS.values()))[np.nan_to_num(sheet.codes(column, list(MARKS)), nan=-1).astype(int)]
        if np.isnan(yes).any():
            raise sheet.error(column, int(np.isnan(yes).argmax()), "is neither yes nor no")
        return np.where(yes == 1, flagged, TEST if flagged == TRAIN else TRAIN)
    if folds := numbered_folds(sheet, column):
        log.info("%s: fold %d is the test split and fold %d the validation split", sheet.path, folds[-1], folds[-2])

    def split(text: str) -> int:
        if folds and _number(text).isdecimal() and "-" not in text.strip()[0]:
            return {folds[-1]: TEST, folds[-2]: VALIDATION}.get(int(_number(text)), TRAIN)
        if (named := split_named(text)) is None:
            raise ValueError("is not train, validation or test, nor one of three or more numbered folds")
        return named

    return sheet.convert(column, split, np.int64)
