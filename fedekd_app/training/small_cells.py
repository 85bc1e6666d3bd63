"""Hiding a value that only a few rows have. Leaving them out would not do: the total less the rest counts them."""

from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL


def merged(values: Tensor, smallest: int = SMALLEST_CELL) -> Tensor:
    """Those rows take the commonest value instead."""
    _, level, counts = values.nan_to_num(-1).unique(return_inverse=True, return_counts=True)
    sizes = counts[level]
    return values.where(sizes >= smallest, values[sizes.argmax()])


def merged_if_few(values: Tensor, smallest: int = SMALLEST_CELL) -> Tensor:
    """A number with only a few distinct values is a category too: its sum and its sum of squares would count them."""
    return merged(values, smallest) if 0 < len(values.nan_to_num(-1).unique()) <= SMALLEST_CELL else values
