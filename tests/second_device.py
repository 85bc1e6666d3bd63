"""A stand-in for a GPU: the CPU under another name, with a GPU's rules about which tensors may meet."""

import traceback

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

OTHER = torch.device("cpu", 1)
_CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_set_to", "expand_as", "view_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def away(tensor):
    return getattr(_storage(tensor), "away", False)


def _put(result, there):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            _storage(tensor).away = there
    return result


class SecondDevice(TorchFunctionMode):
    """`faults` are the places where CUDA would have raised an error."""

    def __init__(self):
        super().__init__()
        self.faults, self.operations = set(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        given = arguments[:1] if name == "__deepcopy__" else (arguments, options)
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
        there = [away(tensor) for tensor in tensors]
        if name == "__get__" and there[0] and function.__self__.__name__ in ("device", "is_cpu"):
            return OTHER if function.__self__.__name__ == "device" else False
        result = function(*arguments, **options)
        if (target := _target(name, arguments, options)) is not None and isinstance(result, Tensor):
            if tensors and _storage(result) is _storage(tensors[0]) and there[0] != target:
                result = result.clone()
            return _put(result, target)
        if not any(there) or name in _CROSSING:
            return result
        self.operations += 1
        if name in ("numpy", "__array__"):
            self._fault(name)
        if name in _INDEXING and not there[0] and (name == "__getitem__" or any(there[1:-1])):
            self._fault(f"{name} by an index on the device")
        own = name.endswith("_like") or name.startswith("new_") or name in _INDEXING
        if not own and any(not gone and tensor.dim() for gone, tensor in zip(there, tensors, strict=True)):
            self._fault(f"{name} of tensors on two devices")
        return result if name.endswith("_") and name[:2] != "__" else _put(result, True)

    def _fault(self, what):
        ours = [frame for frame in traceback.extract_stack() if "fedekd_app" in frame.filename][-3:]
        self.faults.add(" > ".join(f"{frame.filename.split('fedekd_app')[-1]}:{frame.lineno}" for frame in ours) + what)


def _target(name, arguments, options):
    """Whether the call asks for its result on the other device, or None if it names no device."""
    named = [options.get("device"), *(arguments[1:2] if name in ("to", "type_as") else ())]
    for one in named:
        if isinstance(one, Tensor):
            return away(one)
        if isinstance(one, str | torch.device):
            return torch.device(one) == OTHER
    return False if name == "cpu" else None
