"""Tensors as words that add up modulo 2⁶⁴. A value takes several words, so that a sum loses none of its digits."""

from collections.abc import Iterable

import numpy as np
import torch

from fedekd_app.errors import DivergedError
from fedekd_app.storage.tensorfile import Tensors

_BITS = 48  # the rest of a word holds the sign, and the carries of the most sites that there can be


def _units(tensor: torch.Tensor) -> list[float]:
    """Largest first. They span 2⁻⁵⁶ to 2⁴⁰, or for float64 2⁻¹⁰⁴ to 2⁸⁸."""
    return [2.0**power for power in ((40, -8, -56, -104) if tensor.dtype == torch.float64 else (-8, -56))]


def length(like: Tensors) -> int:
    return sum(len(_units(tensor)) * tensor.numel() for tensor in like.values())


def encode(tensors: Tensors, weight: int = 1) -> np.ndarray:
    words = []
    for key in sorted(tensors):
        rest, units = tensors[key].double().flatten().numpy() * weight, _units(tensors[key])
        if not (np.abs(rest) < units[0] * 2**_BITS).all():
            raise DivergedError(f"{key} holds a value that is not finite, or too large for a secure sum")
        for unit in units:
            digits = np.rint(rest / unit)
            rest -= digits * unit
            words.append(digits.astype(np.int64))
    return np.concatenate(words).view(np.uint64)


def decode(words: np.ndarray, like: Tensors) -> Tensors:
    """In float64."""
    digits, tensors = torch.from_numpy(words.view(np.int64)).double(), {}
    for key in sorted(like):
        units = torch.tensor(_units(like[key]), dtype=torch.float64)
        own, digits = digits.tensor_split([len(units) * like[key].numel()])
        tensors[key] = (units @ own.reshape(len(units), -1)).reshape(like[key].shape)
    return {key: tensors[key] for key in like}


def total(vectors: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(vectors, np.uint64(0)))
