"""Optimisers whose state is plain named tensors, so that it can be stored without pickle."""

import copy
import json
import warnings
from collections.abc import Mapping
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.sgd import sgd

from fedekd_app.config.sections import Training
from fedekd_app.storage.tensorfile import Tensors

Interval = Literal["step", "epoch"]


class Optimizer(Protocol):
    def step(self, rate: float) -> None:
        """Apply and clear the gradients, at `rate` times the base learning rate."""

    def end_epoch(self) -> None: ...

    def state(self) -> Tensors: ...

    def load(self, state: Mapping[str, Tensor]) -> None: ...


class Fused:
    """PyTorch's fused Adam and SGD kernels.

    They are called as functions because a process's first `torch.optim.Optimizer` costs two seconds of imports
    (benchmarks/optimizer.py), and Flower starts a process for every message to a plug-in or to submitted code.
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
            rule = adamw if training.optimizer == "adamw" else adam
            rule(weights, gradients, slots["mean"], slots["square"], [], slots["step"], fused=True, **common)
        for weight in weights:
            weight.grad = None

    def end_epoch(self) -> None:
        """The rate follows the steps."""

    def state(self) -> Tensors:
        return {f"{slot}.{name}": value for slot, kept in self.slots.items() for name, value in kept.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, value in self.state().items():
            value.copy_(state[key])


class Borrowed:
    """A user's own torch optimiser, at the learning rate that it was given or that their schedulers set."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, clip: float, schedulers: Mapping[Interval, LRScheduler]
    ) -> None:
        self.optimizer, self.clip, self.schedulers = optimizer, clip, dict(schedulers)
        self.epochs: list[int] = [0]  # the steps in each, the last being under way
        self._first = copy.deepcopy(
            (optimizer.state_dict()["param_groups"], {key: one.state_dict() for key, one in schedulers.items()})
        )

    def step(self, rate: float) -> None:
        if self.clip:
            nn.utils.clip_grad_norm_([p for group in self.optimizer.param_groups for p in group["params"]], self.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._end_step()

    def _end_step(self) -> None:
        self.epochs[-1] += 1
        self._advance("step")

    def end_epoch(self) -> None:
        self.epochs.append(0)
        self._advance("epoch")

    def _advance(self, interval: Interval) -> None:
        if interval in self.schedulers:
            # torch cannot see that a copied or restored optimiser has stepped.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self.schedulers[interval].step()

    def state(self) -> Tensors:
        entries = self.optimizer.state_dict()["state"].items()
        flat = {f"{index}.{slot}": value for index, slots in entries for slot, value in slots.items()}
        plain = json.dumps({key: value for key, value in flat.items() if not isinstance(value, Tensor)})
        tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
        return tensors | {
            "plain": torch.tensor(list(plain.encode()), dtype=torch.uint8),
            "epochs": torch.tensor(self.epochs),
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        """A scheduler's state can be any object, so it is taken through its steps again rather than stored."""
        flat: dict[str, Any] = {key: value.clone() for key, value in state.items()}
        epochs = flat.pop("epochs", torch.zeros(1, dtype=torch.int64)).tolist()
        flat |= json.loads(bytes(flat.pop("plain").tolist()))
        entries: dict[int, dict[str, Any]] = {}
        for key, value in flat.items():
            index, _, slot = key.partition(".")
            entries.setdefault(int(index), {})[slot] = value
        groups, schedulers = copy.deepcopy(self._first)
        self.optimizer.load_state_dict({"state": entries, "param_groups": groups})
        for interval, first in schedulers.items():
            self.schedulers[interval].load_state_dict(first)
        self.epochs = [0]
        for number, steps in enumerate(epochs):
            if number:
                self.end_epoch()
            for _ in range(steps):
                self._end_step()
