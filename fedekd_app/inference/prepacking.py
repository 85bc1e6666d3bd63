"""A frozen network's weights, laid out once in the order that an x86 processor's kernels read them.

PyTorch lays a convolution's out anew at every call, and gives float32 products to MKL, which is slow on AMD's
processors. These are the oneDNN operators that `torch.compile` ends in, without its wait or its C++ compiler.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedekd_app.training.engine import Engine

_ONEDNN = torch.ops.mkldnn


def prepack(network: nn.Module, engine: Engine) -> None:
    """In place. The network then serves only `engine.frozen`: it has no gradient, and cannot be exported."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()
    dtype = getattr(torch, engine.precision)
    if not (engine.device.type == "cpu" and x86 and (dtype == torch.float32 or _ONEDNN._is_mkldnn_bf16_supported())):
        return
    for layer in network.modules():
        # A subclass may compute anything, so it is left as it is.
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = _linear(layer, dtype)
        elif type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            vars(layer)["forward"] = _convolution(layer, dtype)


def _linear(layer: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    # In float32 a packed copy would double a transformer's memory, for a twentieth of its time.
    weight = layer.weight if dtype == torch.float32 else _ONEDNN._reorder_linear_weight(layer.weight.to(dtype))
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return lambda inputs: _ONEDNN._linear_pointwise(inputs.to(dtype), weight, bias, "none", [], "")


def _convolution(layer: nn.Conv2d, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    geometry, packed = (layer.padding, layer.stride, layer.dilation, layer.groups), dict[torch.Size, Tensor]()
    bias = None if layer.bias is None else layer.bias.to(dtype)

    def forward(maps: Tensor) -> Tensor:
        if (shape := maps.shape[1:]) not in packed:  # the best order depends on it
            packed[shape] = _ONEDNN._reorder_convolution_weight(layer.weight.to(dtype), *geometry, [1, *shape])
        outputs: Tensor = _ONEDNN._convolution_pointwise(maps.to(dtype), packed[shape], bias, *geometry, "none", [], "")
        return outputs

    return forward
