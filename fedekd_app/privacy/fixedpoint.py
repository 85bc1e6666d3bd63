"""Tensors as words that add up modulo 2⁶⁴: one for a float32, and three for a float64."""

from collections.abc import Iterable

import numpy as np
import torch

from fedekd_app.errors import DivergedError
from fedekd_app.storage.tensorfile import Tensors


def _powers(tensor: torch.Tensor, sites: int) -> list[float]:
    """The bound on a value, and then each word's unit. A word keeps room for the sign and the carries of the sum."""
    top, words = (88, 3) if tensor.dtype == torch.float64 else (28, 1)
    return [2.0 ** (top - word * (63 - sites.bit_length())) for word in range(1 + words)]


def length(like: Tensors) -> int:
    return sum((len(_powers(tensor, 1)) - 1) * tensor.numel() for tensor in like.values())


def relative(size: int, mean_samples: float) -> float:
    """A site's weight in a mean by samples. It is near 1, to keep within the bound, and loses no digit."""
    return size / (1 << int(max(mean_samples, 1)).bit_length() - 1)


def encode(tensors: Tensors, sites: int, weight: float = 1) -> np.ndarray:
    """For a sum over that many sites."""
    words = []
    for key in sorted(tensors):
        rest, (bound, *units) = tensors[key].double().flatten().numpy() * weight, _powers(tensors[key], sites)
        if not (np.abs(rest) < bound).all():
            raise DivergedError(f"{key} holds a value that is not finite, or too large for a secure sum")
        for unit in units:
            digits = np.rint(rest / unit)
            rest -= digits * unit
            words.append(digits.astype(np.int64))
    return np.concatenate(words).view(np.uint64)


def decode(words: np.ndarray, like: Tensors, sites: int) -> Tensors:
    """In float64."""
    digits, tensors = torch.from_numpy(words.view(np.int64)).double(), {}
    for key in sorted(like):
        units = torch.tensor(_powers(like[key], sites)[1:], dtype=torch.float64)
        own, digits = digits.tensor_split([len(units) * like[key].numel()])
        tensors[key] = (units @ own.reshape(len(units), -1)).reshape(like[key].shape)
    return {key: tensors[key] for key in like}


def total(vectors: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(vectors, np.uint64(0)))
