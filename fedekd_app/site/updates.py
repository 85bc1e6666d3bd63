"""What a site's update must look like. The site and the server each work it out from their own copy of the method."""

from typing import Any

from fedekd_app.config.plan import Plan
from fedekd_app.errors import ModelError
from fedekd_app.methods.interface import Method
from fedekd_app.methods.registry import method_for
from fedekd_app.site.fold_packs import pack, unpack
from fedekd_app.storage.tensorfile import Tensors


def floats(tensors: Tensors) -> Tensors:
    return {key: value for key, value in tensors.items() if value.is_floating_point()}


def integers(tensors: Tensors) -> Tensors:
    return {key: value for key, value in tensors.items() if not value.is_floating_point()}


def fold_update_like(method: Method[Any], broadcast: Tensors) -> Tensors:
    """A method that sends nothing hands the broadcast back."""
    if method.payload().up == "nothing":
        return broadcast
    like = method.update_like(broadcast)
    if strays := sorted(integers(like).keys() - integers(broadcast).keys()):
        raise ModelError(f"{strays} must be floating-point: the only integers that travel are a model's own buffers")
    return like


def update_like(plan: Plan, broadcast: Tensors) -> Tensors:
    method = method_for(plan)
    return pack([fold_update_like(method, part) for part in unpack(broadcast, plan.cross_validation)])
