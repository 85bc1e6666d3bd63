"""A user's proxy whose only weights are those of a last linear layer, which the sites can fit by consensus."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedekd_app.config.holdings import Holdings
from fedekd_app.data.splits.partition import assign_splits, label_strata
from fedekd_app.errors import ModelError, SettingsError
from fedekd_app.federation.plugin.holdout import Fit
from fedekd_app.invocation import Ending, Inputs, Several, call, gathered
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task
from fedekd_app.training.linear import FOLDS
from fedekd_app.training.vectors import Vectors

#: What a method calls the two.
_KEYS = ("1.weight", "1.bias")
_OR_AVERAGE = 'To average the proxy instead, give FedeKD settings={"plus.consensus": False}'


def is_one_layer(weights: Tensors) -> bool:
    shapes = [value.shape for value in weights.values()]
    return [len(shape) for shape in shapes] == [2, 1] and shapes[0][0] == shapes[1][0]


def as_methods_name(weights: Tensors) -> Tensors:
    if not is_one_layer(weights):
        raise ModelError(f"consensus needs a proxy that learns only one linear layer, with a bias. {_OR_AVERAGE}")
    return dict(zip(_KEYS, weights.values(), strict=True))


def as_users_name(published: Tensors, keys: Collection[str]) -> Tensors:
    """The agreed model, on the inputs as they are."""
    weight = published["1.weight"] / published["scale"]
    return dict(zip(keys, (weight.float(), (published["1.bias"] - weight @ published["centre"]).float()), strict=True))


class _Features(nn.Module):
    def __init__(self, of: Callable[[Inputs], Tensor]) -> None:
        super().__init__()
        self.of = of

    def forward(self, inputs: Any) -> Tensor:
        return self.of(inputs if isinstance(inputs, Several) else gathered(inputs))


def as_linear(proxy: nn.Module, learnt: Tensors) -> nn.Sequential:
    """In the form of the zoo's "linear", with the user's module out of sight."""
    weight = as_methods_name(learnt)["1.weight"]
    layer = proxy.get_submodule(next(iter(learnt)).rpartition(".")[0])

    def features(inputs: Inputs) -> Tensor:
        """What the layer is given: the inputs themselves, or whatever fixed steps before it make of them."""
        seen: list[Tensor] = []
        with torch.no_grad(), layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            call(proxy.eval(), inputs)
        if [one.shape for one in seen] != [(len(inputs), weight.shape[1])]:
            raise ModelError(f"consensus needs a proxy whose layer takes one vector for each sample. {_OR_AVERAGE}")
        return seen[0].float()

    linear = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight), device=weight.device)
    (model := nn.Sequential(_Features(features), linear)).load_state_dict(as_methods_name(learnt))
    return model


def check_linear(proxy: nn.Module, ending: Ending | None, inputs: Inputs, lacks: Collection[int]) -> None:
    """`proxy` is a copy. With no weights, one that ends in its layer gives that layer's bias."""
    weight, bias = as_methods_name(proxy.state_dict()).values()
    as_linear(proxy, proxy.state_dict())(inputs)
    weight.zero_()
    for level in (-2.0, 1.0):
        bias.copy_(torch.linspace(level, level + 2, len(bias)))
        with torch.no_grad():
            if not torch.allclose(call(proxy, inputs), ending.undo(ending.apply(bias)) if ending else bias, atol=1e-4):
                raise ModelError(f"consensus needs a proxy that ends in its linear layer. {_OR_AVERAGE}")
    if strays := [place for place in lacks if place not in range(weight.shape[1])]:
        raise SettingsError(f"lacks= has {strays[0]!r}, and the proxy's inputs are numbered 0 to {weight.shape[1] - 1}")


def vectors_of(fit: Fit, proxy: nn.Sequential, task: Task, lacks: Collection[int], seed: int) -> Vectors:
    train = fit.in_row_order()
    # Read as a scored split is, a soft label becomes its likeliest class.
    parts = [replace(train.samples["train"], split="validation"), *filter(None, [fit.samples.get("validation")])]
    inputs = torch.cat([proxy[0](batch).cpu() for part in parts for batch, _ in part.in_order()])
    targets = [task.as_read(part.targets.cpu().numpy()) for part in parts]
    ids = train.patients.get("train")
    patients = ids if ids is not None and len(ids) == len(targets[0]) else None
    strata, pattern = label_strata(targets[0], targets[0]), list(range(len(parts) - 1, FOLDS))
    folds = assign_splits(strata, patients, pattern, np.random.default_rng(seed))
    labels = torch.from_numpy(np.concatenate(targets))
    names = tuple(map(str, range(inputs.shape[1])))
    return Vectors(
        inputs,
        labels.float() if labels.is_floating_point() else labels,
        torch.from_numpy(np.pad(folds, (0, len(inputs) - len(folds)))),
        torch.zeros(0, 2, dtype=torch.float64),
        holdings=Holdings(names, lacks=frozenset(names[place] for place in lacks)) if lacks else Holdings(),
    )
