"""The training loop that every method shares."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedekd_app.config.sections import Training
from fedekd_app.errors import DivergedError, ModelError
from fedekd_app.seeds import derive
from fedekd_app.storage.tensorfile import Tensors, group, nest
from fedekd_app.training.engine import Engine
from fedekd_app.training.optimizers import Fused, Optimizer
from fedekd_app.training.samples import Batch, Samples, Teacher

Loss = Callable[[Batch], Tensor]


@dataclass
class Learner:
    """A model with its optimiser."""

    model: nn.Module
    training: Training
    engine: Engine
    optimizer: Optimizer
    #: The keys of parameters that are stored elsewhere. While frozen, copies share them and the state omits them.
    stored_apart: frozenset[str] = frozenset()

    @classmethod
    def fresh(cls, model: nn.Module, training: Training, engine: Engine) -> "Learner":
        return cls(model, training, engine, Fused(model, training))

    def __call__(self, inputs: Tensor) -> Tensor:
        if len(inputs) > 1:
            return self.engine.run(self._forward, inputs)
        # One sample has no batch statistics, so it is normalised by the running ones.
        norms = nn.ModuleList(
            layer for layer in self.model.modules() if isinstance(layer, _BatchNorm) and layer.training
        )
        norms.eval()
        outputs = self.engine.run(self.model, inputs)
        norms.train()
        return outputs

    @cached_property
    def _forward(self) -> Callable[[Tensor], Tensor]:
        if not self.engine.compiled:
            return self.model
        return torch.compile(self.model, mode="reduce-overhead" if self.engine.device.type == "cuda" else None)

    def copy(self) -> "Learner":
        shared = {id(parameter): parameter for parameter in self._constants().values()}
        model, optimizer = copy.deepcopy((self.model, self.optimizer), shared)
        return Learner(model, self.training, self.engine, optimizer, self.stored_apart)

    def _apart(self) -> Tensors:
        return {key: self.model.get_parameter(key) for key in self.stored_apart}

    def _constants(self) -> Tensors:
        return {key: parameter for key, parameter in self._apart().items() if not parameter.requires_grad}

    def frozen(self) -> Teacher:
        return self.engine.frozen(self.model)

    def state(self) -> Tensors:
        constants = self._constants()
        changing = {key: value for key, value in self.model.state_dict().items() if key not in constants}
        return nest({"model": changing, "optimizer": self.optimizer.state()})

    def load(self, state: Mapping[str, Tensor]) -> None:
        stored = group(state, "model")
        if again := sorted(stored.keys() & self._constants().keys()):
            raise ModelError(f"{again[0]} was frozen at first and has been trained since, so it cannot be frozen again")
        self.model.load_state_dict(self._apart() | stored)
        self.optimizer.load(group(state, "optimizer"))


@dataclass(frozen=True)
class LocalEpochs:
    """Some epochs in a row: their randomness, and which of the schedule's `count` equal parts they cover."""

    seed: int
    index: int
    count: int
    epochs: int
    first_epoch: int = 0

    def epoch(self, number: int) -> "LocalEpochs":
        """One of these epochs, with the same batches and learning rates."""
        return LocalEpochs(self.seed, self.index * self.epochs + number, self.count * self.epochs, 1, number)

    def seeds(self) -> Iterator[int]:
        return (derive(self.seed, epoch) for epoch in itertools.count(self.first_epoch))

    def rate(self, schedule: str, progress: float) -> float:
        return 1.0 if schedule == "constant" else 0.5 * (1 + math.cos(math.pi * (self.index + progress) / self.count))


def fit(
    learners: Sequence[Learner],
    samples: Samples,
    loss: Loss,
    local: LocalEpochs,
    *,
    teacher: Teacher | None = None,
    steps: int | None = None,
    pull: Callable[[float], None] | None = None,
) -> float:
    """Minimise `loss` for the local epochs, or for `steps`, on the first learner's batches. Returns the mean loss.

    `pull` may move the weights before each step, and is given the schedule's share of the learning rate.
    """
    training, engine = learners[0].training, learners[0].engine
    in_an_epoch = samples.steps(training)
    steps = steps or local.epochs * in_an_epoch
    total, seen = torch.zeros((), device=engine.device), 0
    for learner in learners:
        learner.model.train()
    with engine.seeded(next(local.seeds())), engine.arithmetic():
        for step, batch in zip(range(steps), samples.epochs(training, local.seeds(), teacher), strict=False):
            value = loss(batch)
            value.backward()
            if pull:
                pull(local.rate(training.schedule, step / steps))
            for learner in learners:
                learner.optimizer.step(local.rate(learner.training.schedule, step / steps))
                if (step + 1) % in_an_epoch == 0:
                    learner.optimizer.end_epoch()
            total.add_(value.detach(), alpha=len(batch.inputs))
            seen += len(batch.inputs)
    # Checked once, at the end, because reading a value makes a GPU wait.
    sums = [parameter.detach().sum() for learner in learners for parameter in learner.model.parameters()]
    if not torch.stack([total, *sums]).isfinite().all():
        raise DivergedError("training reached a loss or a weight that is not finite; lower the learning rate")
    return float(total) / seen
