"""A table's rows as a task's inputs."""

import logging

import numpy as np

from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.tasks.task import Task

_FEWEST_TO_JUDGE = 4

log = logging.getLogger("fedekd.site")


def input_columns(sheet: Sheet, task: Task) -> list[int]:
    remedy = (
        'if this file has another name for it, set the site\'s rename = {{ "THAT NAME" = "{name}" }}, '
        "and if it was never recorded, add it to the site's lacks"
    )
    return [sheet.require(name, remedy.format(name=name)) for name in task.columns]


def _warn_of_lacked(sheet: Sheet) -> None:
    for name in sheet.site.lacks:
        for column in sheet.places(name):
            if not all(map(sheet.missing(column).matches, sheet.text(column).unique())):
                log.warning(
                    "%s has values in column %r, but the model goes without it, so they are ignored", sheet.path, name
                )


def widened(task: Task, read: Task, inputs: np.ndarray) -> np.ndarray:
    """The rows that were `read` without some of the task's columns, with those blank."""
    if read.columns == task.columns:
        return inputs
    rows = np.full((len(inputs), len(task.columns)), np.nan)
    rows[:, [task.columns.index(name) for name in read.columns]] = inputs
    return rows


def narrowed(task: Task, wanted: Task, inputs: np.ndarray) -> np.ndarray:
    if wanted.columns == task.columns:
        return inputs
    return inputs[:, [task.columns.index(name) for name in wanted.columns]]


def read_rows(sheet: Sheet, task: Task, target: int | None = None) -> tuple[Sheet, np.ndarray]:
    """The rows that are samples, and their numbers, then category indices, then any regression `target`."""
    columns = input_columns(sheet, task)
    _warn_of_lacked(sheet)
    numeric, categorical = columns[: len(task.numeric)], columns[len(task.numeric) :]
    numeric += [] if target is None else [target]
    sheet.preload(categorical, numeric)
    numbers = sheet.numbers(numeric)
    if _ends_in_sums(numbers):
        log.warning("%s, line %d is left out: it holds the sums of the rows above", sheet.path, sheet.line(-1))
        sheet, numbers = sheet.keep(np.arange(len(sheet) - 1)), numbers[:-1]
    if codes := list(map(sheet.codes, categorical, task.categorical.values())):
        numbers = np.column_stack([numbers[:, : len(task.numeric)], *codes, numbers[:, len(task.numeric) :]])
    if (empty := np.isnan(numbers[:, : len(columns)]).all(1)).any():
        line = sheet.line(int(empty.argmax()))
        log.warning("%s, line %d has no value in any input column (%d such row(s))", sheet.path, line, empty.sum())
    return sheet, numbers


def _ends_in_sums(numbers: np.ndarray) -> bool:
    known = ~np.isnan(numbers[-1])
    last = numbers[-1, known]
    if not last.any():
        return False
    above = np.nan_to_num(numbers[:-1, known.argmax()])
    if not np.isclose(above.sum(), last[0], rtol=1e-4):  # one column first, which spares a pass over a large table
        return False
    above = np.nan_to_num(numbers[:-1, known])
    summed = np.count_nonzero(above, axis=0).max() >= _FEWEST_TO_JUDGE and (last > 2 * above.max(0)).any()
    return bool(summed and np.allclose(above.sum(0), last, rtol=1e-4))
