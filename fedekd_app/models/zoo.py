"""Built-in architectures. Each is a `build(input_shape, outputs)`, as a user's own factory is.

Stored weights are keyed by these layers' names and shapes, so an entry never changes: add a new one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]
Factory = Callable[[Shape, int], nn.Module]

_LARGEST_GRID = 8
_INTEGERS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}
_FEWEST_FUSED = 150_000  # values out of a convolution. With fewer, the extra calls cost more than they save
_CENTRING = 0.9  # less than all, so that a unit can still see brightness


class Halve(nn.Module):
    """2×2 max-pooling that skips recording where each maximum lay when no gradient will need it."""

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return torch.max_pool2d(images, 2)
        height, width = images.shape[2] // 2 * 2, images.shape[3] // 2 * 2
        rows = torch.maximum(images[:, :, 0:height:2], images[:, :, 1:height:2])
        return torch.maximum(rows[..., 0:width:2], rows[..., 1:width:2])


class _PoolAndRectify(torch.autograd.Function):
    """`Halve` and a ReLU, to the bit, in vector instructions. PyTorch's pooling moves one value at a time on a CPU.

    The values are read as integers. That keeps the order of the positive ones, and the ReLU drops the rest.
    The convolution's `bias` gets its gradient here, where there is a quarter as much to add up.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, bias: Tensor) -> Tensor:
        values, context.halvings = maps.view(_INTEGERS[maps.dtype]), []
        for side in (3, 2):
            shape, (first, second) = values.shape, _pairs(values, side)
            values = torch.maximum(first, second)
            context.halvings.append((side, shape, torch.gt(second, first, out=torch.empty_like(values))))
        context.positive = values.clamp_min_(0).clamp_max(1)
        return values.view(maps.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        values = context.positive * gradient.view(context.positive.dtype)
        of_bias = values.view(gradient.dtype).sum((0, 2, 3))
        for side, shape, second_won in reversed(context.halvings):
            spread = torch.empty(shape, dtype=values.dtype, memory_format=torch.channels_last)
            if shape[side] % 2:
                spread.select(side, -1).zero_()
            first, second = _pairs(spread, side)
            torch.sub(values, torch.mul(values, second_won, out=second), out=first)
            values = spread
        return values.view(gradient.dtype), of_bias


def _pairs(maps: Tensor, side: int) -> tuple[Tensor, ...]:
    return maps.unfold(side, 2, 2).unbind(-1)


def _centred(weight: Tensor) -> Tensor:
    """Inputs that rise and fall together, as pixels and ReLUs do, would otherwise dictate a very short step."""
    return weight.sub(weight.mean(tuple(range(1, weight.dim())), keepdim=True), alpha=_CENTRING)


def _standardised(weight: Tensor) -> Tensor:
    """Weight standardisation (Qiao et al., 2019). Unlike BatchNorm, it is the same at every site."""
    centred = _centred(weight)
    return centred * (centred.square().sum(tuple(range(1, weight.dim())), keepdim=True) / 2 + 1e-12).rsqrt()


class StandardisedConv(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(images, _standardised(self.weight), self.bias, padding=1)


class StandardisedLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, _standardised(self.weight), self.bias)


class CentredLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, _centred(self.weight), self.bias)


class Convolutional(nn.Sequential):
    """Its layers in order. On a CPU, it trains its larger blocks through `_PoolAndRectify`."""

    def forward(self, images: Tensor) -> Tensor:
        layers = list(self)
        if self.training and images.is_cpu and images.dtype in _INTEGERS and not torch.compiler.is_compiling():
            while len(layers) > 2 and isinstance(first := layers[0], nn.Conv2d) and isinstance(layers[1], Halve):
                if images.numel() // first.in_channels * first.out_channels < _FEWEST_FUSED or first.bias is None:
                    break
                weight = _standardised(first.weight) if isinstance(first, StandardisedConv) else first.weight
                maps = functional.conv2d(images, weight, first.bias.detach(), padding=1)
                images, layers = _PoolAndRectify.apply(maps, first.bias), layers[3:]
        for layer in layers:
            images = layer(images)
        return images


def _blocks(conv: type[nn.Conv2d], widths: Shape, shape: Shape) -> tuple[list[nn.Module], int]:
    """The layers up to flat features, and how many those are."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for out in widths:
        # Pooling before the ReLU gives the same values for a quarter of its work.
        halve = min(height, width) >= 4
        layers += [conv(channels, out, 3, padding=1), Halve() if halve else nn.Identity(), nn.ReLU()]
        channels, height, width = (out, height // 2, width // 2) if halve else (out, height, width)
    window = (math.ceil(height / _LARGEST_GRID), math.ceil(width / _LARGEST_GRID))
    layers.append(nn.AvgPool2d(window) if window != (1, 1) else nn.Identity())
    return [*layers, nn.Flatten()], channels * (height // window[0]) * (width // window[1])


def cnn(widths: Shape, hidden: int, shape: Shape, outputs: int) -> nn.Module:
    layers, features = _blocks(nn.Conv2d, widths, shape)
    return Convolutional(*layers, nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def standardised_cnn(widths: Shape, shape: Shape, outputs: int) -> nn.Module:
    layers, features = _blocks(StandardisedConv, widths, shape)
    return Convolutional(*layers, CentredLinear(features, outputs))


def standardised_mlp(width: int, shape: Shape, outputs: int) -> nn.Module:
    hidden = StandardisedLinear(math.prod(shape), width)
    return nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), CentredLinear(width, outputs))


def mlp(widths: Shape, shape: Shape, outputs: int) -> nn.Module:
    sizes = [math.prod(shape), *widths]
    hidden = [layer for size, out in zip(sizes, widths, strict=False) for layer in (nn.Linear(size, out), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], outputs))


def resnet(name: str, shape: Shape, outputs: int) -> nn.Module:
    """torchvision's ResNet. Up to 64 pixels it gets a 3×3 stem, since the usual one discards most of a small image."""
    from torchvision.models import get_model

    model: nn.Module = get_model(name, num_classes=outputs)
    if max(shape[1:]) <= 64:
        model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return model


ZOO: dict[str, Factory] = {
    "cnn-small": partial(cnn, (16, 32), 32),
    "cnn-medium": partial(cnn, (16, 32, 32), 64),
    "cnn": partial(cnn, (16, 32, 64), 128),
    "cnn-large": partial(cnn, (32, 64, 128), 128),
    "cnn-ws": partial(standardised_cnn, (16, 32, 64)),
    "linear": partial(mlp, ()),
    "mlp-small": partial(mlp, (32,)),
    "mlp": partial(mlp, (128, 64)),
    "mlp-large": partial(mlp, (512, 256)),
    "mlp-ws": partial(standardised_mlp, 64),
    **{name: partial(resnet, name) for name in ("resnet18", "resnet34", "resnet50")},
}
