"""What a model was trained on, as rounded and widened ranges that are no patient's values, and what lies outside."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from fedekd_app.data.pool import in_chunks
from fedekd_app.data.scaling import Scaling
from fedekd_app.data.site_data import Split
from fedekd_app.tasks.task import Task

_MOST_IMAGES, _LONGEST_SIDE = 2000, 128
_FEWEST_FOR_A_SHIFT = 20
_ROUNDING = 1e-5  # of a range, since inputs are stored in float32
_LAYOUT = 4
_MOST_NAMED, _MOST_WARNINGS = 3, 10

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Ranges:
    #: By a column or an image's property: the least, the 5th and 95th percentiles, and the most.
    bounds: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: The places in a table's encoded row, of a category or a missing value, that no training row had.
    unseen: Sequence[int] = ()
    #: The mean image's brightness on a coarse grid.
    layout: Sequence[float] = ()
    #: The mean of an encoder's features.
    features: Sequence[float] = ()

    @classmethod
    def of(cls, task: Task, scaling: Scaling, train: Split) -> Self:
        step = len(train) // _MOST_IMAGES + 1 if task.image else 1
        chunks = partial(in_chunks, train.array, train.rows[::step])
        if task.image:
            layouts = np.concatenate([_layouts(_thinned(images)) for images in chunks()])
            features = [] if train.features is None else train.features.mean(0, dtype=np.float64).round(2).tolist()
            known = cls(layout=layouts.mean(0).round().tolist(), features=features)
        else:
            seen = np.any([chunk.any(0) for chunk in chunks()], 0)
            known = cls(unseen=[place for place in np.flatnonzero(~seen).tolist() if place >= len(task.numeric)])
        parts = [known.measure(task, scaling, chunk) for chunk in chunks()]
        values = {name: np.concatenate([part[name] for part in parts]) for name in _measured(task)}
        values |= {} if train.features is None else known.measure_features(train.features)
        return replace(known, bounds={name: ends for name, own in values.items() if (ends := _bounds(own))})

    @classmethod
    def around(cls, scaling: Scaling) -> Self:
        return cls(
            {
                name: [float(f"{centre + z * scale:.3g}") for z in (-5, -2, 2, 5)]
                for name, (centre, scale) in scaling.items()
            }
        )

    def measure(self, task: Task, scaling: Scaling, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """`inputs` are as they are stored for training."""
        if task.image:
            inputs = _thinned(inputs)
            grey = inputs.mean(3, dtype=np.float32)
            detail = sum(np.abs(np.diff(grey, axis=axis)).sum((1, 2)) for axis in (1, 2)) / (2 * grey[0].size)
            layout = np.abs(_layouts(inputs) - self.layout).mean(1) if self.layout else np.zeros(len(inputs))
            values = (grey.mean((1, 2)), grey.std((1, 2)), detail, np.ptp(inputs, 3).mean((1, 2)), layout)
            return dict(zip(_measured(task), values, strict=True))
        count = len(task.numeric)
        numbers = np.where(inputs[:, count : 2 * count], np.nan, inputs[:, :count].astype(np.float64))
        measured = {name: numbers[:, at] * scaling[name][1] + scaling[name][0] for at, name in enumerate(task.numeric)}
        return measured | {f"#{place}": inputs[:, place] for place in self.unseen}

    def measure_features(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """An encoder sees what an image is of, which brightness and the like do not."""
        if not self.features:
            return {}
        return {"distance from the usual image": np.sqrt(np.square(features - self.features).mean(1))}

    def outside(self, task: Task, ids: Sequence[str], parts: Sequence[Mapping[str, np.ndarray]]) -> list[list[str]]:
        """The columns or properties in which each input is, with warnings. `parts` are each batch's `measure`."""
        values = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        found = [stray for stray in self._strays(task, values) if stray[0].any()]
        warnings = list(self._shifts(values))
        for rows, _, what in sorted(found, key=lambda stray: -stray[0].sum()):
            some = ", ".join(ids[row] for row in np.flatnonzero(rows)[:_MOST_NAMED])
            warnings.append(f"{rows.sum()} of {len(ids)} inputs, such as {some}, have {what}")
        if len(warnings) > _MOST_WARNINGS:
            warnings[_MOST_WARNINGS:] = [f"the inputs are unusual in {len(warnings) - _MOST_WARNINGS} more way(s)"]
        for warning in warnings:
            log.warning("%s", warning)
        names: list[list[str]] = [[] for _ in ids]
        for rows, name, _ in found:
            for row in np.flatnonzero(rows):
                names[row].append(name)
        return names

    def _strays(self, task: Task, values: Mapping[str, np.ndarray]) -> Iterator[tuple[np.ndarray, str, str]]:
        for name, (least, *_, most) in self.bounds.items():
            lowest, highest = task.range.get(name, (least, most))
            least, most = max(least, lowest), min(most, highest)
            rows = (values[name] < least - _ROUNDING * (most - least)) | (values[name] > most)
            yield rows, name, f"{name} outside what the model was trained on, {least:g} to {most:g}"
        flags = [(name, f"no {name}") for name in task.numeric]
        for name, categories in task.categorical.items():
            flags += [*((name, f"{name} = {category}") for category in categories), (name, f"no {name}")]
        for place in self.unseen:
            name, what = flags[place - len(task.numeric)]
            yield values[f"#{place}"] > 0, name, f"{what}, unlike every training sample"

    def _shifts(self, values: Mapping[str, np.ndarray]) -> Iterator[str]:
        for name, (least, low, high, most) in self.bounds.items():
            known = values[name][~np.isnan(values[name])]
            if len(known) >= _FEWEST_FOR_A_SHIFT and not low - _ROUNDING * (most - least) <= np.median(known) <= high:
                usual = f"nine in ten training samples lay from {low:g} to {high:g}"
                yield f"the inputs' median {name} is {np.median(known):.3g}, where {usual}"

    def stored(self) -> dict[str, Any]:
        return dict(vars(self))


def _measured(task: Task) -> Sequence[str]:
    return ("brightness", "contrast", "fine detail", "colour", "difference in layout") if task.image else task.numeric


def _thinned(images: np.ndarray) -> np.ndarray:
    step = -(-max(images.shape[1:3]) // _LONGEST_SIDE)
    return images[:, ::step, ::step]


def _layouts(images: np.ndarray) -> np.ndarray:
    grey = torch.from_numpy(images.mean(3, dtype=np.float32))
    return functional.adaptive_avg_pool2d(grey, _LAYOUT).flatten(1).numpy()


def _bounds(values: np.ndarray) -> list[float]:
    if not len(known := values[~np.isnan(values)]):
        return []
    first, low, median, high, last = np.quantile(known, [0.01, 0.05, 0.5, 0.95, 0.99])
    widening = 0.5 + 5 / len(known) ** 0.5  # few samples show less of the tails
    # Where the percentiles meet, the column is mostly one value, and its rare others are no surprise.
    least = first - widening * (median - first) if first < median else known.min()
    most = last + widening * (last - median) if last > median else known.max()
    step = 10.0 ** np.floor(np.log10(max(most - least, 1e-3 * abs(median), 1e-9)) - 1)
    ends = [
        *(np.floor(end / step - 0.01) for end in (least, low)),
        *(np.ceil(end / step + 0.01) for end in (high, most)),
    ]
    # What was never negative should not become so, and what was never near zero is there in another unit.
    lowest = -np.inf if known.min() < -1e-3 * step else float(f"{first / 5:.1g}") * (known.min() > first / 2 > 0)
    return [float(f"{max(end * step, lowest):.12g}") for end in ends]
