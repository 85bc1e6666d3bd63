"""FedType (Wang et al., 2024): the private model learns the classes in the proxy's conformal set.

The released code's backward loss has no gradient, so this follows descriptions of the paper
(see docs/method.md). The regression form, with conformal intervals, is our adaptation.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from fedekd_app.distill import conformal
from fedekd_app.methods.fml import MutualLearning
from fedekd_app.seeds import derive
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import Batch, Teacher, outputs_on

Backward = Callable[[Tensor, Tensor], Tensor]
_PRIVATE_PENALTY = 1.0


def dynamic_penalty(base: float, change: float) -> float:
    """A proxy whose accuracy fell pays more for long sets."""
    return base + (1 - base) * max(-change, 0.0)


class FedType(MutualLearning):
    def learn(self) -> None:
        turn = self.turn
        for epoch in range(self.plan.train.epochs):
            spell = turn.spell().epoch(epoch)
            self._train_private(spell)
            if turn.round <= self.plan.rounds:
                self._train_proxy(spell)

    def _train_private(self, spell: LocalEpochs) -> None:
        turn = self.turn
        backward = self._intervals() if self.plan.task.regression else self._sets(derive(spell.seed, spell.index, "u"))
        if backward is None:
            logging.getLogger("fedekd.site").info("too few validation samples to calibrate: training on labels alone")
            turn.metrics["train-loss"] = turn.fit_labels(turn.private, spell)
            return

        def loss(batch: Batch) -> Tensor:
            outputs = turn.private(batch.inputs)
            return turn.label_loss(outputs, batch.targets) + backward(outputs, batch.teacher_outputs).mean()

        turn.metrics["train-loss"] = fit([turn.private], turn.train, loss, spell, teacher=self.proxy.frozen())

    def _train_proxy(self, spell: LocalEpochs) -> None:
        turn = self.turn

        def loss(batch: Batch) -> Tensor:
            outputs = self.proxy(batch.inputs)
            return turn.label_loss(outputs, batch.targets) + turn.task.distance(batch.teacher_outputs, outputs).mean()

        turn.metrics["proxy-loss"] = fit([self.proxy], turn.train, loss, spell, teacher=turn.private.frozen())

    def _held_out(self, learner: Learner) -> tuple[Tensor, Tensor]:
        return outputs_on(self.turn.validation, learner.frozen())

    def _intervals(self) -> Backward | None:
        private, proxy = (
            conformal.conformal_quantile(
                self.turn.task.loss(*self._held_out(model)).sqrt(), self.plan.baseline.type_epsilon
            )
            for model in (self.turn.private, self.proxy)
        )
        if private is None or proxy is None:
            return None
        return lambda outputs, teacher_outputs: conformal.interval_loss(outputs, teacher_outputs, private, proxy)

    def _sets(self, seed: int) -> Backward | None:
        memory, generator = self.turn.memory, torch.Generator().manual_seed(seed)
        logits, targets = self._held_out(self.proxy)
        accuracy = (logits.argmax(1) == targets.flatten()).float().mean().cpu()
        penalty = dynamic_penalty(self.plan.baseline.type_lambda, float(accuracy - memory.get("accuracy", accuracy)))
        memory["accuracy"] = accuracy
        proxy = self._calibrate(logits, targets, penalty, generator)
        private = self._calibrate(*self._held_out(self.turn.private), _PRIVATE_PENALTY, generator)
        if proxy is None or private is None:
            return None
        return lambda outputs, teacher_outputs: conformal.set_loss(
            outputs, proxy(teacher_outputs), private(outputs.detach())
        )

    def _calibrate(self, logits: Tensor, targets: Tensor, penalty: float, generator: torch.Generator) -> Teacher | None:
        """A function from logits to prediction sets."""
        baseline, targets = self.plan.baseline, targets.flatten().long()
        temperature = conformal.fit_temperature(logits, targets)

        def scores(logits: Tensor) -> Tensor:
            u = torch.rand(len(logits), generator=generator).to(logits.device)
            return conformal.raps_scores((logits / temperature).softmax(-1), u, baseline.type_kappa, penalty)

        threshold = conformal.conformal_quantile(
            scores(logits).gather(1, targets[:, None])[:, 0], baseline.type_epsilon
        )
        return None if threshold is None else lambda logits: conformal.prediction_sets(scores(logits), threshold)
