"""Cleveland's own private model. No other hospital needs this file."""

from torch import nn


def build(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_shape[0], 48), nn.GELU(), nn.Dropout(0.3), nn.Linear(48, outputs))
