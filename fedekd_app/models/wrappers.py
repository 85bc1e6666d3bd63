"""Models made of other models."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedekd_app.errors import ModelError
from fedekd_app.invocation import Inputs, call, gathered


@dataclass(frozen=True)
class Member:
    model: nn.Module
    weight: float = 1.0
    #: Added to the model's outputs: a site's prior.
    offset: Tensor | None = None
    #: For a model fitted on the validation rows too: each of the site's `Vectors`' outputs, by cross-validation.
    held_out: Tensor | None = None
    #: Added to the whole predictor's logits for a call, and never for a probability; or else the task's baseline.
    #: All its members hold the same.
    adjustment: tuple[float, ...] = ()

    def outputs(self, inputs: Inputs) -> Tensor:
        outputs = call(self.model, inputs)
        return outputs if self.offset is None else outputs + self.offset.to(outputs.device)


def adjustment_of(members: Mapping[str, Member]) -> tuple[float, ...]:
    return next(iter(members.values())).adjustment


class Blend(nn.Module):
    """A site's final predictor: the weighted sum of its members' logits, or of their regression outputs."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        super().__init__()
        self.members = dict(members)
        self.models = nn.ModuleDict({role: member.model for role, member in members.items()})

    def forward(self, inputs: Any = None, *more: Tensor, **named: Tensor) -> Tensor:
        """It takes the arguments that its members do."""
        given = gathered(*(() if inputs is None else (inputs,)), *more, **named)
        return torch.stack([member.weight * member.outputs(given) for member in self.members.values()]).sum(0)


@contextmanager
def recording_features(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the penultimate features, the inputs of the last linear layer, of every call."""
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not heads:
        raise ModelError("these settings use a model's features, so it must end in a torch.nn.Linear")
    features: list[Tensor] = []
    with heads[-1].register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1).float())):
        yield features
