"""Models made of other models."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedekd_app.errors import ModelError


@dataclass(frozen=True)
class Member:
    model: nn.Module
    weight: float = 1.0
    #: Added to the model's outputs: a site's prior.
    offset: Tensor | None = None
    #: For a model fitted on the validation rows too: each of the site's `Vectors`' outputs, by cross-validation.
    held_out: Tensor | None = None

    def outputs(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs).reshape(inputs.shape[0], -1)
        return outputs if self.offset is None else outputs + self.offset.to(outputs.device)


class Blend(nn.Module):
    """A site's final predictor: the weighted sum of its members' logits, or of their regression outputs."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        super().__init__()
        self.members = dict(members)
        self.models = nn.ModuleDict({role: member.model for role, member in members.items()})

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([member.weight * member.outputs(inputs) for member in self.members.values()]).sum(0)


@contextmanager
def recording_features(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the penultimate features, the inputs of the last linear layer, of every call."""
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not heads:
        raise ModelError("these settings use a model's features, so it must end in a torch.nn.Linear")
    features: list[Tensor] = []
    with heads[-1].register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1).float())):
        yield features
