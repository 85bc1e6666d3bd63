"""FedDyn (Acar et al., 2021), with its official code's weighting for sites of unequal size.

A site's drift d is part of its state, so it counts only once the server has accepted the round.
"""

from dataclasses import replace
from typing import Annotated

from fedekd_app.config.sections import Positive
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.baselines.fedprox import squared_distance
from fedekd_app.methods.drift import anchor, drifted
from fedekd_app.methods.fedavg import Penalty, SharedModelConfig, SharedModelMethod
from fedekd_app.methods.interface import PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.storage.tensorfile import Tensors


class FedDynConfig(SharedModelConfig):
    #: The weight of its regulariser.
    alpha: Annotated[Positive, Key("baseline.dyn-alpha")] = 0.01


class FedDynMethod(SharedModelMethod[FedDynConfig]):
    Config = FedDynConfig

    def payload(self) -> PayloadSpec:
        return replace(super().payload(), mean="uniform")

    def strength(self, site: SiteRound) -> float:
        """α_k = α · n / (K · n_k), which minimises the sample-weighted loss."""
        return self.config.alpha * site.mean_samples / len(site.train)

    def penalty(self, state: State, broadcast: Tensors, site: SiteRound) -> Penalty:
        alpha, centre = self.strength(site), anchor(state.private.model, broadcast, state.tensors)
        return lambda: alpha / 2 * squared_distance(state.private.model, centre)

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        state, trained = super().client_update(state, broadcast, site)
        return replace(state, tensors=drifted(state.private.model, broadcast, state.tensors)), trained

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """H ← H + Σ (θ_k − θ) / K, and θ ← θ̄ + H. The model that is scored, after the last round, is θ̄."""
        mean, replied = average(payloads, "uniform"), len(payloads.updates) / payloads.sites
        state = {key: state.get(key, 0) + replied * (mean[key] - payloads.sent[key]) for key in payloads.parameters}
        return state, mean if payloads.last else mean | {key: mean[key] + state[key] for key in state}
