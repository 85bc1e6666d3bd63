"""The zoo's CNN as it is usually written, for the rivals. They run in an environment of their own."""

from torch import nn


def network(widths: tuple[int, ...], hidden: int) -> nn.Module:
    blocks = [
        layer
        for channels, out in zip((1, *widths), widths, strict=False)
        for layer in (nn.Conv2d(channels, out, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    features = widths[-1] * (28 // 2 ** len(widths)) ** 2
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 10))
