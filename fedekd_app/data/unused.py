"""Columns that are blank in all of a site's training rows. Its model always takes them as blank.

To a model that was shared, "blank" is a value with a weight of its own. The site's intercept has made up for that
weight in every patient, so a filled cell would take it away again, whatever the cell says.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from fedekd_app.tasks.interface import Task


def blank_columns(task: Task, inputs: np.ndarray, rows: np.ndarray) -> tuple[str, ...]:
    """`inputs` are a table's rows as they were read."""
    return tuple(name for place, name in enumerate(task.columns) if np.isnan(inputs[rows, place]).all())


def blanked(task: Task, unused: Collection[str], encoded: np.ndarray) -> np.ndarray:
    if not unused:
        return encoded
    places, blank = _blank_row(task, unused)
    return np.where(places, blank, encoded)


def without(task: Task, columns: Collection[str]) -> Task:
    """For reading a file that lacks these columns."""
    numeric = tuple(name for name in task.numeric if name not in columns)
    categorical = {name: values for name, values in task.categorical.items() if name not in columns}
    return task.model_copy(update={"numeric": numeric, "categorical": categorical})


def widened(task: Task, read: Task, inputs: np.ndarray) -> np.ndarray:
    """The rows that were `read` without some of the task's columns, with those blank."""
    if read.columns == task.columns:
        return inputs
    rows = np.full((len(inputs), len(task.columns)), np.nan)
    rows[:, [task.columns.index(name) for name in read.columns]] = inputs
    return rows


class Ignoring(nn.Module):
    """A model of encoded rows that never sees what is in some columns."""

    places: Tensor
    blank: Tensor

    def __init__(self, model: nn.Module, task: Task, unused: Collection[str]) -> None:
        super().__init__()
        self.model, self.unused = model, unused
        for name, row in zip(("places", "blank"), _blank_row(task, unused), strict=True):
            self.register_buffer(name, torch.from_numpy(row))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(torch.where(self.places, self.blank, inputs))
        return outputs


def _blank_row(task: Task, unused: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which places of an encoded row are these columns', and what a row of blanks has in each place."""
    layout = [(name, flag) for flag in (0, 1) for name in task.numeric]
    for name, categories in task.categorical.items():
        layout += [*((name, 0) for _ in categories), (name, 1)]
    return np.array([name in unused for name, _ in layout]), np.array([flag for _, flag in layout], np.float32)
