"""Cross-validation at a site: each patient is tested in one fold, and a last fit has them all.

Rows that the source marks for testing take no part.
"""

import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from fedekd_app.data.pool import SPLITS, Selection
from fedekd_app.data.site_data import Split
from fedekd_app.data.splits import partition
from fedekd_app.data.splits.splitters import Splitter, folded_rows
from fedekd_app.errors import DataError

_ONE_IN_FOUR = [0, 1, 0, 0]


def into_folds(
    selections: dict[str, Selection], count: int, assign: Splitter, *, hold_out: bool
) -> list[dict[str, Selection]]:
    """`count` folds and then the last fit, which has no test split, and no validation split unless `hold_out`."""
    pool, rows = selections["train"][0], folded_rows(selections)
    unlabelled = {split: selection for split, selection in selections.items() if split not in SPLITS}
    units = len(rows) if pool.patients is None else len(set(pool.patients[rows]))
    if units < 2 * count:
        raise DataError(f"{units} patients or samples are too few for {count} folds: each needs at least two")
    if aside := sum(len(selections[split][1]) for split in SPLITS) - len(rows):
        logging.getLogger("fedekd.site").warning(
            "%d sample(s) are marked for testing, so folds neither learn from them nor score them. Score the exported "
            "model on them with `fedekd evaluate`, or set folds = 1", aside,
        )  # fmt: skip

    def fit_on(rows: np.ndarray, *, validated: bool = True, **others: np.ndarray) -> dict[str, Selection]:
        held = assign(pool, rows, _ONE_IN_FOUR) == 1
        splits = {"train": rows[~held], "validation": rows[held]} if validated else {"train": rows}
        return {split: (pool, part, None) for split, part in (splits | others).items()} | unlabelled

    fold = assign(pool, rows, list(range(count)))
    return [*(fit_on(rows[fold != k], test=rows[fold == k]) for k in range(count)), fit_on(rows, validated=hold_out)]


def inner_folds(train: Split, validation: Split | None, count: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each training row and then each validation row. The latter are fold 0, where there are any."""
    held = 0 if validation is None else len(validation)
    strata = partition.label_strata(train.targets, train.targets)
    folds = partition.assign_splits(strata, train.patients, list(range(min(held, 1), count)), rng)
    return np.concatenate([folds, np.zeros(held, np.int64)])


def every_test_row(tests: Sequence[Split]) -> Split:
    """The folds' test splits, one after another."""
    if len(tests) == 1:
        return tests[0]

    def joined(parts: list[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: joined([part[key] for part in parts]) for key in parts[0]}
        if isinstance(parts[0], list):
            return [item for part in parts for item in part]
        return None if parts[0] is None else np.concatenate(parts)

    names = {field.name for field in fields(Split)} - {"array"}
    columns: dict[str, Any] = {name: joined([getattr(test, name) for test in tests]) for name in names}
    if tests[0].patients is not None:  # each fold numbers its own from 0
        columns["patients"] = columns["patients"] * len(tests) + np.repeat(range(len(tests)), list(map(len, tests)))
    if isinstance(tests[0].array, np.memmap):
        return Split(tests[0].array, **columns)
    array = np.concatenate([test.array[test.rows] for test in tests])
    columns["rows"] = np.arange(len(array))
    return Split(array, **columns)
