"""A torch module that is rebuilt from its architecture's name, or by the user whose app it came from."""

import copy
from typing import Any, Self

from torch import Tensor, nn

from fedekd_app.errors import ModelError
from fedekd_app.invocation import call, gathered
from fedekd_app.models.build import Architecture, View, view_of
from fedekd_app.models.predictor import Description, Loading, Predictor
from fedekd_app.storage.tensorfile import Tensors, group, nest


class Network(Predictor):
    kind = "network"

    def __init__(self, model: nn.Module, architecture: str | None, seed: int = 0) -> None:
        super().__init__()
        self.model, self.architecture, self.seed = model, architecture, seed

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        return call(self.model, gathered(*inputs, **named))

    def summary(self) -> str:
        return self.architecture or "own code"

    def description(self) -> Description:
        view = view_of(self.model)
        return {"architecture": self.architecture, "seed": self.seed} | ({"view": view._asdict()} if view else {})

    def tensors(self) -> Tensors:
        state, buffers = dict(self.model.state_dict()), self.model.named_buffers(remove_duplicate=False)
        # A state_dict leaves these out, and a new model may draw them afresh.
        return state | nest({"buffers": {key: buffer for key, buffer in buffers if key not in state}})

    @classmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        model = _built(description, loading) if loading.given is None else copy.deepcopy(loading.given)
        model.load_state_dict({key: value for key, value in tensors.items() if not key.startswith("buffers/")})
        for name, buffer in group(tensors, "buffers").items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        return cls(model, description["architecture"], description.get("seed", 0))


def _built(description: Description, loading: Loading) -> nn.Module:
    name, is_proxy = description["architecture"], description["role"] == "proxy"
    if name is None:
        argument = "proxy" if is_proxy else "private"
        raise ModelError(f"this model comes from your own Flower app: pass load_model its {argument}= module")
    view = View(**description["view"]) if "view" in description else None
    # timm too takes a colon to mean that a model's definition lies elsewhere.
    architecture = Architecture(name, loading.admit(name) if ":" in name else None, loading.features, is_proxy, view)
    try:
        return architecture.build(loading.task, description.get("seed", 0))
    except ModelError as error:
        if not architecture.own:
            raise
        raise ModelError(
            f"this model needs the code that built it; give that code's folder as --code-dir. {error}"
        ) from None
