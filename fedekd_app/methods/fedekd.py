"""FedeKD (Nguyen, Wang and Ku, 2026), and fedekd-plus, which is the same steps with the [plus] settings on."""

from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor

from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Personalize, Plus, Training
from fedekd_app.methods.averaging import Payloads, average, limit_own_update, limit_updates, momentum_step
from fedekd_app.methods.backward import GateConfig, backward
from fedekd_app.methods.consensus import ConsensusMethod
from fedekd_app.methods.dp_linear import DPLinearMethod
from fedekd_app.methods.dp_network import DPNetworkMethod
from fedekd_app.methods.drift import Correction
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import AveragingConfig, Key
from fedekd_app.methods.newton import NewtonMethod
from fedekd_app.models.wrappers import Member
from fedekd_app.seeds import derive
from fedekd_app.storage.tensorfile import Tensors, group, nest
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import Batch


class FedeKDConfig(AveragingConfig, GateConfig):
    proxy: Annotated[Training, Key("proxy")]
    plus: Annotated[Plus, Key("plus")]
    secure_sum: Annotated[bool | None, Key("privacy.secure-sum")]


class FedeKDMethod(Method[FedeKDConfig]):
    Config = FedeKDConfig

    @classmethod
    def of(cls, plan: Plan) -> Method[Any]:
        if cls is FedeKDMethod and plan.privacy.epsilon and plan.plus.share:
            return (DPLinearMethod if plan.has_vectors else DPNetworkMethod).of(plan)
        if cls is FedeKDMethod and plan.plus.consensus:
            return (NewtonMethod if plan.plus.solver == "newton" else ConsensusMethod).of(plan)
        return super().of(plan)

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="proxy" if self.config.plus.share else "nothing", mean=self.config.mean)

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
        backward(self.config, state, proxy.model, site, prior(state, site))
        state, weights = self.forward(state, proxy, broadcast, site)
        if weights and self.config.secure_sum and (multiple := self.config.plus.update_limit):
            weights, lengths = limit_own_update(broadcast, weights, state.tensors.get("lengths"), multiple)
            state = replace(state, tensors=state.tensors | {"lengths": lengths})
        return state, weights

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        plus = self.config.plus
        limited = limit_updates(payloads, plus.update_limit) if plus.update_limit else payloads
        mean = average(limited, self.config.aggregation, self.config.trim)
        return momentum_step(state, payloads, mean, plus.server_momentum) if plus.server_momentum else (state, mean)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        proxy = self.proxy(state, broadcast, site)
        backward(self.config, state, proxy.model, site, prior(state, site))
        return {"private": Member(state.private.model), "proxy": Member(proxy.model, 0.0, prior(state, site))}

    def proxy(self, state: State, broadcast: Tensors, site: SiteRound) -> Learner:
        """The global proxy, or the site's own if it shares none."""
        return site.proxy(group(state.tensors, "proxy") or broadcast, self.config.proxy)

    def forward(self, state: State, proxy: Learner, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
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
        steps = site.train.steps(training, site.mean_samples if plus.equal_steps else None) * training.epochs
        teacher = state.private.frozen() if labels < 1 else None
        start, kept = group(state.tensors, "proxy") or broadcast, dict[str, Tensors]()
        correction = Correction(proxy.model, start, group(state.tensors, "drift"), steps) if plus.drift else None
        pull = correction.pull if correction else None
        site.metrics["proxy-loss"] = fit([proxy], site.train, loss, epochs, teacher=teacher, steps=steps, pull=pull)
        if correction:
            kept["drift"] = correction.finish(plus.drift, last=site.round == site.rounds)
        weights = proxy.model.state_dict()
        if not plus.share:
            kept["proxy"], weights = {key: value.cpu() for key, value in weights.items()}, {}
        return replace(state, tensors=state.tensors | nest(kept)), weights


def prior(state: State, site: SiteRound) -> Tensor:
    return state.tensors.get("prior", torch.zeros(1)).to(site.engine.device)
