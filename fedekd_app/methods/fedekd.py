"""FedeKD (Nguyen, Wang and Ku, 2026), and fedekd-plus, which is the same steps with the [plus] settings on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedekd_app.config.catalogue import ENERGIES
from fedekd_app.config.settings import Plan
from fedekd_app.distill.blending import blend_weights
from fedekd_app.distill.energies import Energy, View
from fedekd_app.distill.gate import gate_weights
from fedekd_app.methods.averaging import Round, limit_updates, with_momentum
from fedekd_app.methods.base import Method, Turn
from fedekd_app.models.wrappers import Blend, Member, recording_features
from fedekd_app.references import resolve
from fedekd_app.seeds import derive
from fedekd_app.tensorfile import Tensors, group, nest
from fedekd_app.training.loop import LocalEpochs, fit
from fedekd_app.training.samples import Batch, Teacher, outputs_on


class FedeKD(Method):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.proxy = turn.received_proxy()
        if not self.plan.plus.share and not turn.first:
            self.proxy.model.load_state_dict(group(turn.memory, "proxy"))
        if self.plan.plus.prior and "prior" not in turn.memory:
            outputs = self.proxy.frozen()(next(turn.train.in_order())[0][:2]).shape[1]
            turn.memory["prior"] = turn.task.prior(turn.train.targets, outputs)
        # The site adds its own prior to the proxy's output, so that the shared weights need carry no label mix.
        self.prior = turn.memory.get("prior", torch.zeros(1)).to(self.proxy.engine.device)
        self.energy: Energy = resolve(ENERGIES.get(self.plan.gate.energy, self.plan.gate.energy), self.plan.code_dir)
        self.weights: list[Tensor] = []

    def learn(self) -> None:
        """Gated backward distillation. A site's first spell is on labels alone, since it has nothing to compare yet."""
        turn, gate = self.turn, self.plan.gate
        if turn.first or not gate.lambda_kd:
            turn.metrics["train-loss"] = turn.fit_labels(turn.private, turn.spell())
            return
        with self._teaching() as (teacher, features):
            seeds = replace(turn.spell(), seed=derive(turn.spell().seed, "unlabelled")).seeds()
            unlabelled = turn.samples.get("unlabelled")
            extras = unlabelled.epochs(self.plan.train, seeds, teacher) if unlabelled else None

            def loss(batch: Batch) -> Tensor:
                outputs = turn.private(batch.inputs)
                distilled = self._gated(outputs, batch.teacher_outputs, features)
                if extras:
                    extra = next(extras)
                    distilled = distilled + self._gated(turn.private(extra.inputs), extra.teacher_outputs, features)
                return turn.label_loss(outputs, batch.targets) + gate.lambda_kd * distilled

            turn.metrics["train-loss"] = fit([turn.private], turn.train, loss, turn.spell(), teacher=teacher)
        weights = torch.cat(self.weights).sort().values
        low, high = weights[len(weights) // 10], weights[len(weights) * 9 // 10]
        turn.metrics |= {"gate-mean": float(weights.mean()), "gate-low": float(low), "gate-high": float(high)}

    def _gated(self, outputs: Tensor, teacher_outputs: Tensor, features: list[Tensor]) -> Tensor:
        """mean w · d(proxy, private)."""
        task, gate = self.turn.task, self.plan.gate
        proxy = View(teacher_outputs[:, : outputs.shape[1]], teacher_outputs[:, outputs.shape[1] :])
        private = View(outputs.detach(), features.pop() if features else None)
        if gate.constant is None:
            weights = gate_weights(self.energy(task, private, proxy), gate.beta)
        else:
            weights = outputs.new_full((len(outputs),), gate.constant)
        self.weights.append(weights)
        return (weights * task.distance(proxy.outputs, outputs, gate.temperature)).mean()

    @contextmanager
    def _teaching(self) -> Iterator[tuple[Teacher, list[Tensor]]]:
        """The frozen proxy, with its features beside its outputs if the energy uses them; and the private model's."""
        frozen = self.proxy.frozen()

        def record(model: nn.Module) -> AbstractContextManager[list[Tensor]]:
            return recording_features(model) if getattr(self.energy, "uses_features", False) else nullcontext([])

        with record(self.proxy.model) as proxy_features, record(self.turn.private.model) as private_features:

            def teacher(inputs: Tensor) -> Tensor:
                proxy_features.clear()
                outputs = frozen(inputs) + self.prior
                return torch.cat([outputs, torch.cat(proxy_features)], dim=1) if proxy_features else outputs

            yield teacher, private_features

    def share(self) -> Tensors:
        """Forward distillation: the proxy imitates the frozen private model."""
        turn, plan, labels = self.turn, self.plan, self.plan.plus.label_weight

        def loss(batch: Batch) -> Tensor:
            outputs = self.proxy(batch.inputs) + self.prior
            supervised = labels * turn.label_loss(outputs, batch.targets) if labels else 0
            if labels == 1:
                return torch.as_tensor(supervised)
            return (
                supervised
                + (1 - labels) * turn.task.distance(batch.teacher_outputs, outputs, plan.gate.temperature).mean()
            )

        spell = LocalEpochs(
            derive(plan.seed, turn.site, "proxy", turn.round), turn.round - 1, plan.rounds, plan.proxy.epochs
        )
        equal = turn.train.steps(plan.proxy, turn.mean_samples) * plan.proxy.epochs
        teacher = turn.private.frozen() if labels < 1 else None
        steps = equal if plan.plus.equal_steps else None
        turn.metrics["proxy-loss"] = fit([self.proxy], turn.train, loss, spell, teacher=teacher, steps=steps)
        if plan.plus.share:
            return self.proxy.model.state_dict()
        turn.memory |= nest({"proxy": self.proxy.model.state_dict()})
        return turn.received

    def finish(self, twin: nn.Module | None) -> dict[str, Member]:
        if not self.plan.plus.blend:
            return self.predictor()
        members = self.predictor() | {"proxy": Member(self.proxy.model, offset=self.prior)}
        members |= {"twin": Member(twin)} if twin is not None else {}
        exact = self.proxy.engine.exact()
        stacked = [exact.frozen(Blend({role: member})) for role, member in members.items()]
        outputs, targets = outputs_on(self.turn.validation, lambda x: torch.stack([model(x) for model in stacked], 1))
        weights = blend_weights(self.turn.task, outputs.cpu(), targets.cpu())
        return {
            role: replace(member, weight=weight)
            for (role, member), weight in zip(members.items(), weights, strict=True)
        }

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        plus = plan.plus
        mean = super().combine(plan, limit_updates(round, plus.update_limit) if plus.update_limit else round)
        return with_momentum(round, mean, plus.server_momentum) if plus.server_momentum else mean
