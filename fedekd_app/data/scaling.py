"""How a table's columns and a regression target become numbers that a model can learn from."""

from collections.abc import Mapping

import numpy as np

from fedekd_app.tasks.task import Task

#: Centre and scale, by column name.
Scaling = Mapping[str, tuple[float, float]]

_LARGEST_SCORE = 1e4  # keeps a wild cell from overflowing the model
_VALUES_AT_ONCE = 250_000
NEVER_SEEN = (0.0, 1e300)  # a column that training rows lack has no scale, so any later value becomes 0


def fit_scaling(
    task: Task, inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray
) -> dict[str, tuple[float, float]]:
    """What the task declares, and otherwise the mean and deviation of these training rows."""
    columns = {name: inputs[:, place] for place, name in enumerate(task.numeric)}
    if task.scaled:
        columns[task.target_name] = targets
    scaling = {}
    for name, column in columns.items():
        values = column[rows]
        known = values[~np.isnan(values)].astype(np.float64)
        fitted = (float(known.mean()), float(known.std()) if np.ptp(known) else 1.0) if len(known) else NEVER_SEEN
        scaling[name] = task.scale.get(name, fitted)
    return scaling


def encode_rows(task: Task, scaling: Scaling, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Scaled numbers with the missing at the centre, a flag for each missing one, then one-hot categories."""
    encoded = np.empty((len(rows), *task.input_shape), np.float32)
    step = max(1, _VALUES_AT_ONCE // encoded.shape[1])
    for start in range(0, len(rows), step):
        encoded[start : start + step] = _encoded(task, scaling, inputs[rows[start : start + step]])
    return encoded


def _encoded(task: Task, scaling: Scaling, rows: np.ndarray) -> np.ndarray:
    numbers, codes = np.split(rows, [len(task.numeric)], axis=1)
    centres, scales = np.array([scaling[name] for name in task.numeric]).reshape(-1, 2).T
    scaled = np.nan_to_num((numbers - centres) / scales).clip(-_LARGEST_SCORE, _LARGEST_SCORE)
    parts = [scaled, np.isnan(numbers)]
    for names, column in zip(task.categorical.values(), codes.T, strict=True):
        parts.append(np.nan_to_num(column, nan=len(names))[:, None] == np.arange(len(names) + 1))
    return np.concatenate(parts, axis=1, dtype=np.float32)


def target_scale(task: Task, scaling: Scaling) -> tuple[float, float]:
    """The centre and scale that turn an output into the target's units."""
    return scaling.get(task.target_name, (0.0, 1.0)) if task.scaled else (0.0, 1.0)
