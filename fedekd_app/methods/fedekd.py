"""FedeKD (Nguyen, Wang and Ku, 2026), and fedekd-plus, which is the same steps with the [plus] settings on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn

from fedekd_app.config.catalogue import ENERGIES
from fedekd_app.config.sections import Gate, Personalize, Plus, Training
from fedekd_app.distill.energies import Energy, View
from fedekd_app.distill.gate import gate_weights, gated_distance, gated_loss
from fedekd_app.errors import ModelError
from fedekd_app.methods.averaging import Payloads, average, limit_updates, momentum_step
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.settings import AveragingConfig, Key
from fedekd_app.models.wrappers import Member, recording_features
from fedekd_app.references import resolve
from fedekd_app.seeds import derive
from fedekd_app.tensorfile import Tensors, group, nest
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import Batch, Teacher


class FedeKDConfig(AveragingConfig):
    proxy: Annotated[Training, Key("proxy")]
    gate: Annotated[Gate, Key("gate")]
    plus: Annotated[Plus, Key("plus")]
    code_dir: Annotated[Path | None, Key("model.code-dir")] = None


class FedeKDMethod(Method[FedeKDConfig]):
    Config = FedeKDConfig

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="proxy" if self.config.plus.share else "nothing")

    def personalization(self) -> Personalize:
        return Personalize(blend=self.config.plus.blend)

    def init(self, private: Learner, site: SiteRound) -> State:
        """The site adds its own prior to the proxy's output, so that the shared weights need carry no label mix."""
        if not self.config.plus.prior:
            return State(private)
        outputs = private.frozen()(next(site.train.in_order())[0][:2]).shape[1]
        return State(private, {"prior": site.task.prior(site.train.targets, outputs)})

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        proxy = self.proxy(state, broadcast, site)
        self.backward(state, proxy, site)
        site.validate(state.private.model)
        return self.forward(state, proxy, site)

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        plus = self.config.plus
        limited = limit_updates(payloads, plus.update_limit) if plus.update_limit else payloads
        mean = average(limited, self.config.aggregation, self.config.trim)
        return momentum_step(state, payloads, mean, plus.server_momentum) if plus.server_momentum else (state, mean)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        proxy = self.proxy(state, broadcast, site)
        self.backward(state, proxy, site)
        site.validate(state.private.model)
        return {"private": Member(state.private.model), "proxy": Member(proxy.model, 0.0, prior(state, site))}

    def proxy(self, state: State, broadcast: Tensors, site: SiteRound) -> Learner:
        """The global proxy, or the site's own if it shares none."""
        return site.proxy(group(state.tensors, "proxy") or broadcast, self.config.proxy)

    def backward(self, state: State, proxy: Learner, site: SiteRound) -> None:
        """Gated backward distillation. A site first trains on labels alone, since it has nothing to compare yet."""
        gate, private, epochs = self.config.gate, state.private, site.local_epochs()
        if state.fresh or not gate.lambda_kd:
            site.metrics["train-loss"] = site.fit_labels(private, epochs)
            return
        energy: Energy = resolve(ENERGIES.get(gate.energy, gate.energy), self.config.code_dir)
        seen: list[Tensor] = []

        with _teaching(proxy, prior(state, site), private, energy) as (teacher, features):
            seeds = replace(epochs, seed=derive(epochs.seed, "unlabelled")).seeds()
            unlabelled = site.samples.get("unlabelled")
            extras = unlabelled.epochs(site.training, seeds, teacher) if unlabelled else None

            def compare(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
                """The private model's outputs, the proxy's, and the gate's weights."""
                outputs = private(batch.inputs)
                theirs = View(*batch.teacher_outputs.tensor_split([outputs.shape[1]], dim=1))
                ours = View(outputs.detach(), features.pop() if features else None)
                seen.append(self._weights(energy, site, ours, theirs))
                return outputs, theirs.outputs, seen[-1]

            def loss(batch: Batch) -> Tensor:
                p, q, weights = compare(batch)
                total = gated_loss(
                    p, q, batch.targets, task=site.task, lambda_kd=gate.lambda_kd, temperature=gate.temperature,
                    weights=weights, label_loss=site.label_loss,
                )  # fmt: skip
                if extras:
                    total = total + gate.lambda_kd * gated_distance(*compare(next(extras)), site.task, gate.temperature)
                return total

            site.metrics["train-loss"] = fit([private], site.train, loss, epochs, teacher=teacher)
        weights = torch.cat(seen).sort().values
        low, high = weights[len(weights) // 10], weights[len(weights) * 9 // 10]
        site.metrics.update({"gate-mean": float(weights.mean()), "gate-low": float(low), "gate-high": float(high)})

    def _weights(self, energy: Energy, site: SiteRound, private: View, proxy: View) -> Tensor:
        gate, shape = self.config.gate, (len(private.outputs),)
        if gate.constant is not None:
            return private.outputs.new_full(shape, gate.constant)
        energies = energy(site.task, private, proxy)
        if energies.shape != shape:
            raise ModelError(
                f"{gate.energy} gives energies of shape {tuple(energies.shape)} where the batch needs {shape}"
            )
        return gate_weights(energies, gate.beta)

    def forward(self, state: State, proxy: Learner, site: SiteRound) -> tuple[State, Tensors]:
        """Forward distillation: the proxy imitates the frozen private model."""
        plus, training, offset = self.config.plus, self.config.proxy, prior(state, site)
        labels = plus.label_weight

        def loss(batch: Batch) -> Tensor:
            outputs = proxy(batch.inputs) + offset
            supervised = labels * site.label_loss(outputs, batch.targets) if labels else 0
            if labels == 1:
                return torch.as_tensor(supervised)
            distilled = site.task.distance(batch.teacher_outputs, outputs, self.config.gate.temperature).mean()
            return supervised + (1 - labels) * distilled

        seed = derive(site.seed, site.name, "proxy", site.round)
        epochs = LocalEpochs(seed, site.round - 1, site.rounds, training.epochs)
        steps = site.train.steps(training, site.mean_samples) * training.epochs if plus.equal_steps else None
        teacher = state.private.frozen() if labels < 1 else None
        site.metrics["proxy-loss"] = fit([proxy], site.train, loss, epochs, teacher=teacher, steps=steps)
        if plus.share:
            return state, proxy.model.state_dict()
        return replace(state, tensors=state.tensors | nest({"proxy": proxy.model.state_dict()})), {}


def prior(state: State, site: SiteRound) -> Tensor:
    return state.tensors.get("prior", torch.zeros(1)).to(site.engine.device)


@contextmanager
def _teaching(
    proxy: Learner, offset: Tensor, private: Learner, energy: Energy
) -> Iterator[tuple[Teacher, list[Tensor]]]:
    """The frozen proxy, with its features beside its outputs if the energy uses them; and the private model's."""
    frozen = proxy.frozen()

    def record(model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_features(model) if getattr(energy, "uses_features", False) else nullcontext([])

    with record(proxy.model) as proxy_features, record(private.model) as private_features:

        def teacher(inputs: Tensor) -> Tensor:
            proxy_features.clear()
            outputs = frozen(inputs) + offset
            return torch.cat([outputs, torch.cat(proxy_features)], dim=1) if proxy_features else outputs

        yield teacher, private_features
