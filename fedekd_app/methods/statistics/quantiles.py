"""Quartiles of the pooled rows from sums alone: each stage counts the values under a finer ladder of edges."""

from collections.abc import Generator

import torch
from torch import Tensor

from fedekd_app.methods.statistics.statistic import Ask
from fedekd_app.storage.tensorfile import Tensors

QUARTILES = torch.tensor([0.25, 0.5, 0.75], dtype=torch.float64)
#: A quartile lies between two of the values, and each of those has a ladder.
LADDERS, STEPS, STAGES = 2 * len(QUARTILES), 64, 5
_REACH = 2.5  # in deviations: by Cantelli's inequality, the values around a quartile are nearer the mean than this
_DIGITS = 8  # of a deviation, and fewer than the stages settle


def counts_below(numbers: Tensor, given: Tensors, smallest: int = 0) -> Tensor:
    """Numbers × ladders × steps. With `smallest`, no two counts differ by less than that, unless they are equal."""
    edges = given["low"][..., None] + given["step"][:, None, None] * torch.arange(STEPS)
    known = [values[values.isfinite()].sort().values for values in numbers.T]
    return torch.stack([torch.searchsorted(_in_groups(own, smallest), edges[at]) for at, own in enumerate(known)])


def _in_groups(ordered: Tensor, smallest: int) -> Tensor:
    """Each run of that many neighbours takes its middle value, and the last run takes in what is left over."""
    if not smallest or len(ordered) < smallest:
        return ordered[:0] if smallest else ordered
    runs = (torch.arange(len(ordered)) // smallest).clamp(max=len(ordered) // smallest - 1)
    return ordered[runs * smallest + smallest // 2]


def pooled_quartiles(
    name: str, count: Tensor, mean: Tensor, deviation: Tensor, nearest: Tensor
) -> Generator[Ask, Tensors, Tensor]:
    """Numbers × quartiles, interpolated as pandas does, or for the numbers marked `nearest` the nearest value.

    `name` is that of the statistic that sums `counts_below`.
    """
    places = (count[:, None] - 1).clamp(min=0) * QUARTILES
    places = places.round().where(nearest[:, None], places)
    ranks = torch.cat([places.floor(), places.ceil()], 1)
    spread = deviation.nan_to_num() + 1e-7 * mean.nan_to_num().abs() + 1e-30  # rounding can hide a narrow one
    low, step = (mean.nan_to_num() - _REACH * spread)[:, None].expand_as(ranks), 2 * _REACH * spread
    for _ in range(STAGES):
        step = step / STEPS
        below = (yield Ask([name], {"low": low, "step": step}))[name]
        low = low + step[:, None] * ((below <= ranks[..., None]).sum(2) - 1).clamp(min=0)
    scale = 10 ** (_DIGITS - spread.log10().ceil())[:, None]
    lower, upper = (((low + step[:, None] / 2) * scale).round() / scale).chunk(2, 1)
    return lower.lerp(upper, places.frac()).where(count[:, None] > 0, torch.nan) + 0.0
