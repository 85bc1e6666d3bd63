"""Whole-batch image operations."""

import torch
from torch import Tensor


def to_inputs(stored: Tensor) -> Tensor:
    """Stored N×H×W×C bytes become (pixel / 255 − 0.5) / 0.25, as channels-last N×C×H×W. Table rows pass through."""
    if stored.dtype != torch.uint8:
        return stored
    return stored.float().mul_(4 / 255).sub_(2).permute(0, 3, 1, 2)


def augment(images: Tensor, shift: float, flip: bool, generator: torch.Generator) -> Tensor:
    """Shift each image by up to `shift` of its side, repeating the edge, and mirror half: all in one gather."""
    count, height, width, channels = images.shape

    def positions(side: int) -> Tensor:
        reach = int(shift * side)
        offsets = torch.randint(-reach, reach + 1, (count, 1), generator=generator)
        return (torch.arange(side) + offsets).clamp_(0, side - 1)

    rows, columns = positions(height), positions(width)
    if flip:
        columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
    rows, columns = rows.to(images.device, non_blocking=True), columns.to(images.device, non_blocking=True)
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(count, -1, 1).expand(-1, -1, channels)
    return images.reshape(count, -1, channels).gather(1, sources).view_as(images)
