"""Optimisers whose state is plain named tensors, so that it can be stored without pickle."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedekd_app.config.sections import Training
from fedekd_app.tensorfile import Tensors


class Optimizer(Protocol):
    def step(self, rate: float) -> None:
        """Apply and clear the gradients, at `rate` times the base learning rate."""

    def state(self) -> Tensors: ...

    def load(self, state: Mapping[str, Tensor]) -> None: ...


class Fused:
    """PyTorch's fused Adam and SGD kernels.

    They are called as functions because a process's first `torch.optim.Optimizer` costs seconds of
    imports, and a deployed site starts a process for every message.
    """

    def __init__(self, model: nn.Module, training: Training) -> None:
        self.training = training
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        moments = ("momentum",) if training.optimizer == "sgd" else ("mean", "square")
        self.slots = {slot: {name: torch.zeros_like(p) for name, p in self.parameters.items()} for slot in moments}
        if training.optimizer != "sgd":
            self.slots["step"] = {name: torch.zeros((), device=p.device) for name, p in self.parameters.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        training = self.training
        used = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        weights: list[Tensor] = [self.parameters[name] for name in used]
        gradients = list(used.values())
        slots: dict[str, list[Any]] = {slot: [kept[name] for name in used] for slot, kept in self.slots.items()}
        if training.clip:
            nn.utils.clip_grad_norm_(weights, training.clip, foreach=True)
        common: dict[str, Any] = {"lr": training.lr * rate, "weight_decay": training.weight_decay, "maximize": False}
        if training.optimizer == "sgd":
            buffers: list[Any] = slots["momentum"] if training.momentum else [None] * len(weights)
            sgd(
                weights,
                gradients,
                buffers,
                fused=True,
                momentum=training.momentum,
                dampening=0,
                nesterov=False,
                **common,
            )
        else:
            common |= {"beta1": training.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            common["decoupled_weight_decay"] = training.optimizer == "adamw"
            adam(weights, gradients, slots["mean"], slots["square"], [], slots["step"], fused=True, **common)
        for weight in weights:
            weight.grad = None

    def state(self) -> Tensors:
        return {f"{slot}.{name}": value for slot, kept in self.slots.items() for name, value in kept.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, value in self.state().items():
            value.copy_(state[key])


class Borrowed:
    """A user's own torch optimiser. It keeps the learning rate that it was given."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self, rate: float) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> Tensors:
        entries = self.optimizer.state_dict()["state"].items()
        flat = {f"{index}.{slot}": value for index, slots in entries for slot, value in slots.items()}
        plain = json.dumps({key: value for key, value in flat.items() if not isinstance(value, Tensor)})
        tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
        return tensors | {"plain": torch.tensor(list(plain.encode()), dtype=torch.uint8)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        flat: dict[str, Any] = {key: value.clone() for key, value in state.items()}
        flat |= json.loads(bytes(flat.pop("plain").tolist()))
        entries: dict[int, dict[str, Any]] = {}
        for key, value in flat.items():
            index, _, slot = key.partition(".")
            entries.setdefault(int(index), {})[slot] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": entries})
