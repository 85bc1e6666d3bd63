"""Features from several depths of one pass through an encoder.

Its last layer suits the pictures that it was trained on. Earlier ones keep the textures that medical images differ in.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_REFERENCE_IMAGES, _OCTAVES = 32, 7
_LEAST_DISTANCE = 1e-3  # from the centre, below which a direction is only rounding


def earlier(states: Sequence[Tensor]) -> list[Tensor]:
    """Those at a quarter, a half and three quarters of the way: a CNN's stages before the last."""
    places = {math.ceil(len(states) * quarter / 4) - 1 for quarter in (1, 2, 3)}
    return [states[place] for place in sorted(places) if 0 <= place < len(states) - 1]


class TimmDepths(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> list[Tensor]:
        last, maps = self.model.forward_intermediates(pixels)
        return [*earlier(maps), self.model.forward_head(last)]


def directions(outputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor]) -> list[Tensor]:
    """Each depth's features at a length of 1. Maps are averaged over positions, and so are a depth's tokens."""
    if isinstance(outputs, Tensor):
        outputs = [outputs if outputs.dim() == 4 else outputs.flatten(1)]
    depths = [depth.float() for depth in (outputs.values() if isinstance(outputs, Mapping) else outputs)]
    return [functional.normalize(x.mean((2, 3)) if x.dim() == 4 else x.mean(1) if x.dim() == 3 else x) for x in depths]


def joined(depths: Sequence[Tensor], centre: Tensor) -> Tensor:
    """With a mean square of 1.

    At an early depth all images point nearly the same way, so a penalty would leave it no say. Hence each is centred,
    and brought to a length of 1 again.
    """
    if len(centre):
        centres = centre.split([depth.shape[1] for depth in depths])
        depths = [functional.normalize(x - at, eps=_LEAST_DISTANCE) for x, at in zip(depths, centres, strict=True)]
    features = torch.cat(list(depths), 1)
    return features * math.sqrt(features.shape[1] / len(depths))


def reference_images(shape: Sequence[int]) -> Tensor:
    """Grey clouds of many grains, as pixels from 0 to 1. They set the centre, so that no patient's image has to."""
    rng = np.random.RandomState(0)  # whose numbers NumPy promises never to change
    smoothness, contrast, brightness = torch.tensor(rng.rand(3, _REFERENCE_IMAGES, 1, 1, 1)).float()
    clouds = torch.zeros(_REFERENCE_IMAGES, 1, *shape[1:])
    for octave in range(1, _OCTAVES + 1):
        noise = torch.tensor(rng.randn(_REFERENCE_IMAGES, 1, 2**octave, 2**octave)).float()
        clouds += functional.interpolate(noise, tuple(shape[1:]), mode="bilinear") * 2 ** (-octave * smoothness)
    pixels: Tensor = clouds / clouds.std((1, 2, 3), keepdim=True) * (0.1 + 0.3 * contrast) + 0.2 + 0.4 * brightness
    return pixels.clamp(0, 1).expand(-1, *shape)
