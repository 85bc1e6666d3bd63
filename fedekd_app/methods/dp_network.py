"""FedeKD under ε, on images from scratch: a round is one step on the sum of the patients' clipped gradients.

The private model depends on every patient, so it must not teach the proxy. It still learns from it, at no cost.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedekd_app.config.sections import Personalize
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.backward import GateConfig, backward
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors, group, nest
from fedekd_app.training.samples import outputs_on

_STEP, _MOMENTUM = 0.01, 0.8
_OFFSET_STEPS = 20


class DPConfig(GateConfig):
    blend: Annotated[bool, Key("plus.blend")]


@contextmanager
def unfailing(state: State, site: SiteRound) -> Iterator[None]:
    """For the site's work on its exact data. A coordinator could choose weights that fail on one patient's values."""
    before = {key: value.clone() for key, value in state.private.state().items()}
    try:
        yield
    except Exception as error:
        logging.getLogger("fedekd.site").warning("the private model sits round %d out: %s", site.round, error)
        state.private.load(before)
        site.metrics.clear()


def summed(payloads: Payloads) -> Tensors:
    return {key: torch.stack([update[key] for update in payloads.updates]).sum(0) for key in payloads.sent}


class DPNetworkMethod(Method[DPConfig]):
    Config = DPConfig

    def payload(self) -> PayloadSpec:
        words = "a sum of its patients' gradients, with each patient's part clipped, and noise"
        return PayloadSpec(mean="uniform", bounded=True, in_words=words)

    def personalization(self) -> Personalize:
        return Personalize(blend=self.config.blend)

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        with unfailing(state, site):
            self._teach(state, broadcast, site)
        (proxy := site.new_proxy()).load_state_dict(broadcast)
        gradient = clipped_gradient(proxy, site)
        return state, {
            key: gradient.get(key, value * 0 if value.is_floating_point() else value)
            for key, value in broadcast.items()
        }

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """Each layer moves by a fixed length along its velocity, so the server needs no count of the patients."""
        earlier = group(state, "velocity")
        velocity = {key: _MOMENTUM * earlier.get(key, 0) + value for key, value in summed(payloads).items()}
        moved = {
            key: sent - _STEP * velocity[key] / velocity[key].square().mean().sqrt().clamp(min=1e-12)
            for key, sent in payloads.sent.items()
        }
        return nest({"velocity": velocity}), moved

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        return {"private": Member(state.private.model), "proxy": self._teach(state, broadcast, site)}

    def _teach(self, state: State, broadcast: Tensors, site: SiteRound) -> Member:
        """The proxy learns the pooled label mix, and the site adds the offset that suits its own."""
        proxy = site.new_proxy()
        proxy.load_state_dict(broadcast)
        outputs, targets = outputs_on(site.train, site.engine.frozen(proxy))
        outputs, targets, offset = outputs.cpu().T, targets.cpu(), torch.zeros(outputs.shape[1], 1)
        for _ in range(_OFFSET_STEPS):
            offset -= site.task.slope(outputs + offset, targets).mean(1, True) / site.task.curvature
        member = Member(proxy, 0.0, shift := offset.flatten().to(site.engine.device))
        backward(self.config, state, proxy, site, shift)
        return member


def clipped_gradient(model: nn.Module, site: SiteRound) -> Tensors:
    patients = site.patients()
    weights = {key: value.detach() for key, value in model.eval().named_parameters() if value.requires_grad}

    def loss(weights: Tensors, inputs: Tensor, target: Tensor) -> Tensor:
        return site.task.lone_loss(functional_call(model, weights, inputs[None]).reshape(1, -1), target[None]).sum()

    def gradients(rows: Tensor) -> Tensor:
        inputs, targets = patients.inputs(rows), patients.targets[rows]
        found = vmap(grad(loss), (None, 0, 0))(weights, inputs.to(site.engine.device), targets.to(site.engine.device))
        return torch.cat([found[key].reshape(len(rows), -1) for key in weights], 1)

    parts = patients.clipped_sum(gradients).float().split([value.numel() for value in weights.values()])
    return {key: part.reshape(value.shape) for (key, value), part in zip(weights.items(), parts, strict=True)}
