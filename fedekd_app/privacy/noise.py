"""Gaussian noise that no seed can reproduce. Torch's own generator keeps only 32 bits of its seed."""

from os import urandom

import numpy as np
import torch

from fedekd_app.storage.tensorfile import Tensors


def with_noise(update: Tensors, deviation: float) -> Tensors:
    """Rounded to float32 afterwards, which hides the gaps between the doubles that a sampler can give."""

    def noised(value: torch.Tensor) -> torch.Tensor:
        bits = np.frombuffer(urandom(8 * value.numel()), np.uint64) >> np.uint64(12)
        normal = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52)).reshape(value.shape)
        return value.double().add(normal, alpha=deviation).float().to(value.dtype)

    return {key: noised(value) if value.is_floating_point() else value for key, value in update.items()}
