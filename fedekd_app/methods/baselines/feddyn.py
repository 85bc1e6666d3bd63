"""FedDyn (Acar et al., 2021), with its official code's weighting for sites of unequal size.

A site's drift d is part of its state, so it counts only once the server has accepted the round.
"""

from dataclasses import replace
from typing import Annotated

from fedekd_app.config.sections import Positive
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.baselines.fedprox import laid_out_like, squared_distance
from fedekd_app.methods.fedavg import Penalty, SharedModelConfig, SharedModelMethod
from fedekd_app.methods.interface import PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.storage.tensorfile import Tensors


class FedDynConfig(SharedModelConfig):
    #: The weight of its regulariser.
    alpha: Annotated[Positive, Key("baseline.dyn-alpha")] = 0.01


def anchor(state: State, broadcast: Tensors) -> Tensors:
    """α⟨d, w⟩ + (α/2) ‖w − θ‖² has the gradient of (α/2) ‖w − (θ − d)‖²."""
    shifted = {key: sent - state.tensors.get(key, 0) for key, sent in broadcast.items() if sent.is_floating_point()}
    return laid_out_like(state.private.model, shifted)


def drift(state: State, broadcast: Tensors) -> Tensors:
    """d + (θ_k − θ), once the model is trained."""
    trained = state.private.model.named_parameters()
    return {key: state.tensors.get(key, 0) + (value.detach().cpu() - broadcast[key]) for key, value in trained}


class FedDynMethod(SharedModelMethod[FedDynConfig]):
    Config = FedDynConfig

    def payload(self) -> PayloadSpec:
        return replace(super().payload(), mean="uniform")

    def strength(self, site: SiteRound) -> float:
        """α_k = α · n / (K · n_k), which minimises the sample-weighted loss."""
        return self.config.alpha * site.mean_samples / len(site.train)

    def penalty(self, state: State, broadcast: Tensors, site: SiteRound) -> Penalty:
        alpha, centre = self.strength(site), anchor(state, broadcast)
        return lambda: alpha / 2 * squared_distance(state.private.model, centre)

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        state, trained = super().client_update(state, broadcast, site)
        return replace(state, tensors=drift(state, broadcast)), trained

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """H ← H + Σ (θ_k − θ) / K, and θ ← θ̄ + H. The model that is scored, after the last round, is θ̄."""
        mean, replied = average(payloads, "uniform"), len(payloads.updates) / payloads.sites
        state = {key: state.get(key, 0) + replied * (mean[key] - payloads.sent[key]) for key in payloads.parameters}
        return state, mean if payloads.last else mean | {key: mean[key] + state[key] for key in state}
