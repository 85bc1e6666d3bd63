"""FedType (Wang et al., 2024): the private model learns the classes in the proxy's conformal set.

The released code's backward loss has no gradient, so this follows descriptions of the paper
(see docs/reference/methods.md). The forms for regression, with conformal intervals, and for multi-label
are our adaptations.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedekd_app.config.sections import Count, Real, Share
from fedekd_app.distill import conformal
from fedekd_app.methods.baselines.fml import MutualConfig, MutualMethod
from fedekd_app.methods.interface import SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.seeds import derive
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.tasks.task import squared_difference
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import Batch, Teacher, outputs_on

#: From a student's and a teacher's outputs to a loss for each sample.
Distillation = Callable[[Tensor, Tensor], Tensor]
#: A model's outputs on the validation split, and the labels.
HeldOut = tuple[Tensor, Tensor]
_PRIVATE_PENALTY = 1.0


class FedTypeConfig(MutualConfig):
    #: The error rate of its conformal sets.
    epsilon: Annotated[Real, Field(gt=0, lt=1), Key("baseline.type-epsilon")] = 0.1
    #: The size of set past which its penalty begins.
    kappa: Annotated[Count, Key("baseline.type-kappa")] = 5
    #: The weight of that penalty.
    penalty: Annotated[Share, Key("baseline.type-lambda")] = 0.5
    unused = ("proxy.epochs",)


def dynamic_penalty(base: float, change: float) -> float:
    """A proxy whose accuracy fell pays more for long sets."""
    return base + (1 - base) * max(-change, 0.0)


def _distil(student: Learner, teacher: Learner, term: Distillation, site: SiteRound, epoch: LocalEpochs) -> float:
    def loss(batch: Batch) -> Tensor:
        outputs = student(batch.inputs)
        return site.label_loss(outputs, batch.targets) + term(outputs, batch.teacher_outputs).mean()

    return fit([student], site.train, loss, epoch, teacher=teacher.frozen())


class FedTypeMethod(MutualMethod[FedTypeConfig]):
    Config = FedTypeConfig
    trains_with_validation = True

    def train(self, state: State, proxy: Learner, site: SiteRound) -> State:
        for epoch in map(site.local_epochs().epoch, range(site.training.epochs)):
            held_out = [outputs_on(site.validation, model.frozen()) for model in (state.private, proxy)]
            if not isinstance(site.task, ClassTask):
                backward = self._intervals(*held_out)
            else:
                state, backward = self._sets_by_question(
                    site.task, state, derive(epoch.seed, epoch.index, "u"), *held_out
                )
            if backward:
                site.metrics["train-loss"] = _distil(state.private, proxy, backward, site, epoch)
            else:
                logging.getLogger("fedekd.site").info(
                    "too few validation samples to calibrate: training on labels alone"
                )
                site.metrics["train-loss"] = site.fit_labels(state.private, epoch)
            if site.round <= site.rounds:
                site.metrics["proxy-loss"] = _distil(
                    proxy, state.private, lambda q, p: site.task.distance(p, q), site, epoch
                )
        return state

    def _intervals(self, *held_out: HeldOut) -> Distillation | None:
        private, proxy = (
            conformal.conformal_quantile(squared_difference(*pair).sqrt(), self.config.epsilon) for pair in held_out
        )
        if private is None or proxy is None:
            return None
        return lambda f, g: conformal.interval_loss(f, g, private, proxy)

    def _sets(self, state: State, seed: int, private: HeldOut, proxy: HeldOut) -> tuple[State, Distillation | None]:
        generator = torch.Generator().manual_seed(seed)
        accuracy = (proxy[0].argmax(1) == proxy[1].flatten()).float().mean().cpu()
        penalty = dynamic_penalty(self.config.penalty, float(accuracy - state.tensors.get("accuracy", accuracy)))
        state = replace(state, tensors=state.tensors | {"accuracy": accuracy})
        proxy_sets = self._calibrate(*proxy, penalty, generator)
        private_sets = self._calibrate(*private, _PRIVATE_PENALTY, generator)
        if proxy_sets is None or private_sets is None:
            return state, None
        return state, lambda p, q: conformal.set_loss(p, proxy_sets(q), private_sets(p.detach()))

    def _sets_by_question(
        self, task: ClassTask, state: State, seed: int, private: HeldOut, proxy: HeldOut
    ) -> tuple[State, Distillation | None]:
        """Each question of each sample is a case, and the known ones calibrate them all."""

        def cases(logits: Tensor) -> Tensor:
            return task.log_chances(logits).flatten(0, 1)

        def known(logits: Tensor, targets: Tensor) -> HeldOut:
            return cases(logits)[targets.flatten() >= 0], targets[targets >= 0].round()

        state, term = self._sets(state, seed, known(*private), known(*proxy))
        return state, term and (lambda p, q: term(cases(p), cases(q)).view(len(p), -1).sum(1))

    def _calibrate(self, logits: Tensor, targets: Tensor, penalty: float, generator: torch.Generator) -> Teacher | None:
        """A function from logits to prediction sets."""
        targets = targets.flatten().long()
        temperature = conformal.fit_temperature(logits, targets)

        def scores(logits: Tensor) -> Tensor:
            u = torch.rand(len(logits), generator=generator).to(logits.device)
            return conformal.raps_scores((logits / temperature).softmax(-1), u, self.config.kappa, penalty)

        threshold = conformal.conformal_quantile(scores(logits).gather(1, targets[:, None])[:, 0], self.config.epsilon)
        return None if threshold is None else lambda logits: conformal.prediction_sets(scores(logits), threshold)
