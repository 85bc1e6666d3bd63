"""From a model's name to a checked module."""

import inspect
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedekd_app.config.catalogue import TABLE_MODELS
from fedekd_app.config.sections import BOOSTING, FROZEN
from fedekd_app.errors import ModelError
from fedekd_app.invocation import Inputs, raw_outputs, shapes_of
from fedekd_app.models.zoo import ZOO
from fedekd_app.references import resolve
from fedekd_app.tasks.task import Task

# Initial weights come from torch's one global generator, and a study builds in several threads.
_SEEDING = threading.RLock()
_VIEW, _RECIPE = "_fedekd_view", "_fedekd_recipe"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class View(NamedTuple):
    """What a network that is averaged sees of a site's row: none of its own columns, and 0 for the hidden ones."""

    own: Sequence[str]
    hidden: Sequence[str]


class Recipe(NamedTuple):
    """A private model that is fitted in one go, after the last round. Until then a network stands in for it."""

    #: Unfitted. With neither of these, the model is boosting.
    estimator: Any = None
    #: The name of the site's own, for a linear model on its features.
    encoder: str | None = None


@dataclass(frozen=True)
class Architecture:
    """A name that `model.private` takes, with the folder to look in for a `module:factory`."""

    name: str
    folder: Path | None = None
    #: An encoder's width. Each input then holds that many features and, where a model needs them, the pixels.
    features: int = 0
    is_proxy: bool = False
    view: View | None = None

    @property
    def is_head(self) -> bool:
        return bool(self.features) and (self.name in (*TABLE_MODELS, BOOSTING) or (self.own and self.is_proxy))

    @property
    def own(self) -> bool:
        return ":" in self.name and not self.name.startswith(("timm/", "timm-pretrained/"))

    def build(self, task: Task, seed: int = 0, *, pretrained: bool = False) -> nn.Module:
        """`pretrained` is for a first build only: later ones are about to load stored weights."""
        if self.view:
            model = replace(self, view=None).build(task.without(self.view.own), seed, pretrained=pretrained)
            places = [place for place, name in enumerate(task.inputs) if name not in self.view.own]
            hidden = torch.tensor([task.inputs[place] in self.view.hidden for place in places])
            model.register_forward_pre_hook(partial(_in_view, torch.tensor(places), hidden), prepend=True)
            vars(model)[_VIEW] = self.view
            return model
        shape = (self.features,) if self.is_head else task.input_shape
        made = self._build(task, shape, seed, pretrained)
        if isinstance(made, Recipe):
            return self._stand_in(made, task, seed)
        model = made
        if self.features:
            start = 0 if self.is_head else self.features
            model.register_forward_pre_hook(partial(_own_columns, start, shape), prepend=True)
        return model

    def _stand_in(self, recipe: Recipe, task: Task, seed: int) -> nn.Module:
        if self.is_proxy:
            raise ModelError(f"model.proxy: {self.name!r} has no weights to share, so it can only be a private model")
        pixels = task.image and not self.features
        if recipe.encoder and not task.image:
            raise ModelError(f"{self.name!r} needs images, and the task is a table")
        if pixels and not recipe.encoder:
            raise ModelError(f"{self.name!r} needs a table, or model.encoder")
        model = replace(self, name="cnn" if pixels else "mlp").build(task, seed)
        vars(model)[_RECIPE] = recipe
        return model

    def _build(self, task: Task, shape: tuple[int, ...], seed: int, pretrained: bool) -> nn.Module | Recipe:
        if self.name == BOOSTING:
            return Recipe()
        if self.name.startswith(FROZEN):
            return Recipe(encoder=self.name.removeprefix(FROZEN))
        with seeded(seed):
            if self.name in ZOO:
                return ZOO[self.name](shape, task.outputs)
            factory = resolve(self.name, self.folder) if self.own else None
            try:
                model = _made(factory, shape, task.outputs) if factory else self._timm(task, pretrained)
            except ModelError:
                raise
            except Exception as error:
                raise ModelError(f"building {self.name!r} raised {type(error).__name__}: {error}") from error
            if not isinstance(model, nn.Module):
                if hasattr(model, "fit") and hasattr(model, "get_params"):
                    return Recipe(model)
                wanted = "a torch.nn.Module or a scikit-learn estimator"
                raise ModelError(f"{self.name!r} returned {type(model).__name__}, not {wanted}")
            if self.own and len(shape) == 3:
                model.register_forward_pre_hook(_in_usual_layout)
            # The trial also gives lazy layers their weights, while the seed still holds.
            check_outputs(model, repr(self.name), torch.zeros(2, *shape), task.outputs)
            return model

    def _timm(self, task: Task, pretrained: bool) -> nn.Module:
        try:
            import timm
        except ImportError:
            raise ModelError(f"{self.name!r} needs the timm extra: install fedekd[timm]") from None
        kind, _, name = self.name.partition("/")
        pretrained = pretrained and kind == "timm-pretrained"
        sizing = timm_sizing(name, task.input_shape)
        return timm.create_model(name, pretrained, in_chans=task.input_shape[0], num_classes=task.outputs, **sizing)


@cache
def timm_sizing(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """A transformer is built for one image size: the task's, if its usual one will not do."""
    import timm

    usual = timm.models.get_pretrained_cfg(name)
    if not usual or not usual.fixed_input_size or tuple(usual.input_size[1:]) == shape[1:]:
        return {}
    for sizing in (dict[str, Any](), {"img_size": shape[1:]}):
        # These trials must not move the generator from which the real model draws its weights.
        with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
            timm.create_model(name, in_chans=shape[0], **sizing).eval()(torch.zeros(1, *shape))
            return sizing
    raise ModelError(f"timm's {name} cannot take these images: set task.image to {[shape[0], *usual.input_size[1:]]}")


def _own_columns(start: int, shape: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][:, start : start + math.prod(shape)].reshape(-1, *shape)


def _made(factory: Any, shape: tuple[int, ...], outputs: int) -> Any:
    """An estimator needs neither argument, so its class will do, or a function of nothing."""
    plain = hasattr(factory, "get_params") or not inspect.signature(factory).parameters
    return factory() if plain else factory(shape, outputs)


def recipe_of(model: nn.Module | None) -> Recipe | None:
    return getattr(model, _RECIPE, None)


def view_of(model: nn.Module) -> View | None:
    return getattr(model, _VIEW, None)


def _in_view(places: Tensor, hidden: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][:, places].masked_fill(hidden.to(inputs[0].device), 0)


def _in_usual_layout(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Our images are channels-last, on whose activations a user's `view` would fail."""
    return inputs[0].clone(memory_format=torch.contiguous_format)


def check_outputs(model: nn.Module, name: str, inputs: Inputs, outputs: int | None) -> int:
    """Try the model, and return how many outputs it has."""
    try:
        with torch.no_grad():
            result = raw_outputs(model.eval(), inputs)
    except Exception as error:
        raise ModelError(f"{name} fails on inputs of shape {shapes_of(inputs)}: {error}") from error
    if not isinstance(result, Tensor):
        raise ModelError(f"{name} returns {type(result).__name__}, not a tensor or an object with `logits`")
    shape = tuple(result.shape) + (1,) * (result.dim() == 1)
    if shape != (len(inputs), outputs or shape[-1]):
        wanted = f"({len(inputs)}, {outputs or 'outputs'})"
        raise ModelError(f"{name} gives outputs of shape {tuple(result.shape)} where the task needs {wanted}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ModelError(f"{name} has no parameters to train")
    return shape[1]
