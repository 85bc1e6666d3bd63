"""What a member of a site's blend is. Other packages add theirs as `fedekd.predictors` entry points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn

from fedekd_app.errors import ModelError
from fedekd_app.references import named
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task

if TYPE_CHECKING:
    from fedekd_app.models.encoders import Card, Frozen

_BUILT_IN = {
    "network": "fedekd_app.models.network:Network",
    "additive": "fedekd_app.models.additive:Additive",
    "trees": "fedekd_app.models.trees:Trees",
    "estimator": "fedekd_app.models.estimator:Estimator",
    "encoder-head": "fedekd_app.models.encoder_head:EncoderHead",
}
#: The versions of ONNX's operators in which `onnx_functions` are written.
OPSET = {"": 18, "ai.onnx.ml": 3}

#: JSON. In model.json it stands beside the member's "role", "weight", "kind" and "summary", which `load` sees too.
Description = Mapping[str, Any]


@dataclass(frozen=True)
class Loading:
    """What a Predictor may ask of the folder that it is loaded from."""

    task: Task
    #: The encoder's width, or 0. Each input then holds that many features and, where a model needs them, the pixels.
    features: int
    #: From a `module:name` to the folder to import it from. It raises unless the user trusts that code.
    admit: Callable[[str], Path | None]
    #: Builds a frozen encoder from its card and weights, under the same rule.
    encoder: Callable[["Card", Tensors], "Frozen"]
    #: The user's own module for this member, if they gave one.
    given: nn.Module | None = None


class Predictor(nn.Module, ABC):
    """`forward` takes a batch of inputs to logits or scaled predictions, and is traced for ONNX."""

    #: Its name in model.json, and that of its entry point.
    kind: ClassVar[str]

    @abstractmethod
    def summary(self) -> str:
        """A few words for the model card."""

    def description(self) -> Description:
        """It is published with the model card, so anything that could tell of a patient goes in `tensors`."""
        return {}

    def tensors(self) -> Tensors:
        return dict(self.state_dict())

    @classmethod
    @abstractmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        """Both come from whoever sent the folder, so nothing in them may be run or unpickled."""

    def onnx_functions(self) -> list[Any]:
        """Where `forward` traces to operators of its own, their definitions as `onnx.FunctionProto`."""
        return []


def predictor_class(kind: str) -> type[Predictor]:
    try:
        found: type[Predictor] = named("fedekd.predictors", kind, _BUILT_IN)
    except KeyError:
        raise ModelError(
            f"no predictor of the kind {kind!r} is installed: install the package that has it as a fedekd.predictors "
            "entry point"
        ) from None
    return found
