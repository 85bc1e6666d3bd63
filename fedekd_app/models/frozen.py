"""Frozen parameters. A proxy's need not travel, and a private model's need not be copied or stored again."""

import copy
from collections.abc import Collection

from torch import nn

from fedekd_app.storage.tensorfile import Tensors, checksum


def frozen_in(model: nn.Module) -> Tensors:
    named = model.named_parameters(remove_duplicate=False)
    return {key: parameter.detach() for key, parameter in named if not parameter.requires_grad}


def fingerprint(frozen: Tensors) -> str:
    return checksum({key: value.cpu() for key, value in frozen.items()}) if frozen else ""


def copy_without(model: nn.Module, keys: Collection[str]) -> nn.Module:
    """A copy whose `state_dict` lacks these parameters, and which shares their memory with the original."""
    kept = {key: model.get_parameter(key) for key in keys}
    model = copy.deepcopy(model, {id(parameter): parameter for parameter in kept.values()})
    for key, parameter in kept.items():
        path, _, name = key.rpartition(".")
        delattr(owner := model.get_submodule(path), name)
        owner.register_buffer(name, parameter.detach(), persistent=False)
    return model
