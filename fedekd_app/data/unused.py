"""Columns that a site lacks, or that are blank in all its training rows. Every input that they give is 0.

To a model that was shared, "blank" is a value with a weight of its own, which is about the patients who went
unmeasured at other sites. And the site's intercept has made up for the column, so a filled cell must not count either.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from fedekd_app.tasks.task import Task


def blank_columns(task: Task, inputs: np.ndarray, rows: np.ndarray) -> tuple[str, ...]:
    """`inputs` are a table's rows as they were read."""
    return tuple(name for place, name in enumerate(task.columns) if np.isnan(inputs[rows, place]).all())


def blanked(task: Task, unused: Collection[str], encoded: np.ndarray) -> np.ndarray:
    return np.where(_places(task, unused), 0, encoded) if unused else encoded


class Ignoring(nn.Module):
    """A model of encoded rows that never sees what is in some columns."""

    places: Tensor

    def __init__(self, model: nn.Module, task: Task, unused: Collection[str]) -> None:
        super().__init__()
        self.model, self.unused = model, unused
        self.register_buffer("places", torch.from_numpy(_places(task, unused)))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs.masked_fill(self.places, 0))
        return outputs


def _places(task: Task, unused: Collection[str]) -> np.ndarray:
    return np.array([name in unused for name in task.inputs])
