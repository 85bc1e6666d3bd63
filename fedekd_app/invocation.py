"""Calling a model, whatever arguments it takes and whatever form its outputs have."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_LEAST_CHANCE = 1e-7


@dataclass(frozen=True)
class Several:
    """A batch's inputs, where a model takes more than one tensor. It is cut into rows as one tensor is."""

    positional: tuple[Tensor, ...] = ()
    named: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def parts(self) -> list[Tensor]:
        return [*self.positional, *self.named.values()]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape[:1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Several":
        return self._each(lambda part: part[rows])

    def split(self, rows: int) -> list["Several"]:
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def numel(self) -> int:
        return sum(part.numel() for part in self.parts)

    def to(self, device: torch.device, *, copy: bool = False) -> "Several":
        return self._each(lambda part: part.to(device, copy=copy))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Several":
        return Several(tuple(map(change, self.positional)), {name: change(part) for name, part in self.named.items()})

    def passed_to(self, model: Any) -> Any:
        """As the arguments that its `forward` has, or else as one tuple or dict."""
        signature = inspect.signature(model.forward)
        takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
        named = {name: part for name, part in self.named.items() if takes_any or name in signature.parameters}
        try:
            signature.bind(*self.positional, **named)
        except TypeError:
            return model(dict(self.named) or self.positional)
        return model(*self.positional, **named)


Inputs = Tensor | Several


def gathered(*positional: Any, **named: Tensor) -> Inputs:
    """From the arguments of a call, or from one tuple or dict of them."""
    if len(positional) != 1 or named:
        return Several(positional, named)
    (only,) = positional
    if isinstance(only, Mapping):
        return Several(named=dict(only))
    return Several(tuple(only)) if isinstance(only, tuple | list) else only


def parts_of(inputs: Inputs) -> list[Tensor]:
    return inputs.parts if isinstance(inputs, Several) else [inputs]


def shapes_of(inputs: Inputs) -> str:
    return " and ".join(str(tuple(part.shape)) for part in parts_of(inputs))


class Ending(NamedTuple):
    """A last layer that turns logits into something else."""

    #: The name of the empty buffer that marks such a model, and so stays with its copies and its export.
    mark: str
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]


SIGMOID = Ending("fedekd_sigmoid", torch.sigmoid, lambda chances: chances.logit(_LEAST_CHANCE))
SOFTMAX = Ending("fedekd_softmax", lambda x: x.softmax(-1), lambda chances: chances.clamp(min=_LEAST_CHANCE).log())
#: By the name of autograd's node.
_ENDINGS = {
    "SigmoidBackward": SIGMOID,
    "SoftmaxBackward": SOFTMAX,
    "LogSoftmaxBackward": Ending("fedekd_log_softmax", lambda x: x.log_softmax(-1), lambda x: x),
}
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Reshape", "Select", "Slice", "Alias", "Clone", "Clamp")


def ending_of(model: nn.Module, inputs: Inputs) -> Ending | None:
    """Read from the graph of one call, so a function in `forward` counts as a layer does."""
    with torch.enable_grad():
        node = raw_outputs(model.eval(), inputs).grad_fn
    while node and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return _ENDINGS.get(node.name().rstrip("0123456789")) if node else None


def mark(model: nn.Module, ending: Ending) -> None:
    model.register_buffer(ending.mark, torch.zeros(0), persistent=False)


def raw_outputs(model: Any, inputs: Inputs) -> Any:
    """Hugging Face's models give theirs as `logits`."""
    result = inputs.passed_to(model) if isinstance(inputs, Several) else model(inputs)
    if isinstance(result, Tensor):
        return result
    return result.get("logits", result) if isinstance(result, Mapping) else getattr(result, "logits", result)


def call(model: Any, inputs: Inputs) -> Tensor:
    """Logits or predictions, a row a sample."""
    outputs: Tensor = raw_outputs(model, inputs).reshape(inputs.shape[0], -1)
    for ending in _ENDINGS.values():
        if hasattr(model, ending.mark):
            return ending.undo(outputs.float())
    return outputs
