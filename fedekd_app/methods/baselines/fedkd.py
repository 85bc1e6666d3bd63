"""FedKD (Wu et al., 2022): mutual distillation that grows as the two models get right, and updates of low rank."""

from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor, nn

from fedekd_app.config.sections import NonNegative
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.baselines.fml import MutualConfig, MutualMethod
from fedekd_app.methods.interface import PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.models.wrappers import recording_features
from fedekd_app.seeds import derive
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import EPSILON
from fedekd_app.training.loop import Learner, fit
from fedekd_app.training.samples import Batch

_FIRST_ENERGY, _LAST_ENERGY = 0.95, 0.98
_LEAST_RANK = 8


class FedKDConfig(MutualConfig):
    rounds: Annotated[int, Key("rounds")]
    #: The weight of its distillation terms, λ.
    weight: Annotated[NonNegative, Key("baseline.kd-lambda")] = 1.0
    # The proxy trains on the private model's batches.
    unused = ("proxy.epochs", "proxy.batch-size", "proxy.shift", "proxy.flip")


class FedKDMethod(MutualMethod[FedKDConfig]):
    """The paper's mentor is the private model, and its mentee the proxy."""

    Config = FedKDConfig

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="other", in_words="the change in the proxy's weights, as factors of low rank")

    def update_like(self, broadcast: Tensors) -> Tensors:
        like = Tensors()
        for key, value in broadcast.items():
            if rank := _rank(value):
                like[f"{key}.left"] = value.new_zeros(len(value), rank)
                like[f"{key}.right"] = value.new_zeros(rank, value[0].numel())
            else:
                like[key] = value
        return like

    def init(self, private: Learner, site: SiteRound) -> State:
        """The site keeps a linear map from the proxy's features to the private model's."""
        inputs, widths = next(site.train.in_order())[0], []
        for model in (site.new_proxy(), private.model):
            with recording_features(model) as features:
                site.engine.frozen(model)(inputs)
            widths.append(features[0].shape[1])
        with site.engine.seeded(derive(site.seed, "bridge")):
            return State(private, {"bridge": nn.Linear(widths[0], widths[1], bias=False).weight.detach()})

    def train(self, state: State, proxy: Learner, site: SiteRound) -> State:
        weight = nn.Parameter(state.tensors["bridge"].to(site.engine.device, copy=True))
        bridge = Learner.fresh(nn.ParameterList([weight]), self.config.proxy, site.engine)
        with recording_features(state.private.model) as ours, recording_features(proxy.model) as theirs:

            def loss(batch: Batch) -> Tensor:
                p, q = state.private(batch.inputs), proxy(batch.inputs)
                labels = site.label_loss(p, batch.targets) + site.label_loss(q, batch.targets)
                mutual = (site.task.distance(q, p) + site.task.distance(p, q)).mean()
                hidden = (ours.pop() - theirs.pop() @ weight.T).square().mean()
                return labels + self.config.weight * (mutual + hidden) / (labels.detach() + EPSILON)

            site.metrics["train-loss"] = fit([state.private, proxy, bridge], site.train, loss, site.local_epochs())
        return replace(state, tensors={"bridge": weight.detach()})

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        state, weights = super().client_update(state, broadcast, site)
        update = Tensors()
        for key, sent in broadcast.items():
            change = weights[key].cpu() - sent if sent.is_floating_point() else weights[key]
            if _rank(sent):
                update[f"{key}.left"], update[f"{key}.right"] = factors(change, self._energy(site.round))
            else:
                update[key] = change
        return state, update

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """The mean change is cut to low rank too. It is broadcast as weights, so that a site may miss a round."""
        round = state.get("round", torch.zeros(())) + 1
        changes = [
            {
                key: own[f"{key}.left"] @ own[f"{key}.right"] if _rank(sent) else own[key]
                for key, sent in payloads.sent.items()
            }
            for own in payloads.updates
        ]
        _, mean = super().aggregate(state, replace(payloads, updates=changes))
        for key in (key for key, sent in payloads.sent.items() if _rank(sent)):
            mean[key] = torch.mm(*factors(mean[key], self._energy(int(round))))
        return {"round": round}, {key: sent + mean[key].reshape(sent.shape) for key, sent in payloads.sent.items()}

    def _energy(self, round: int) -> float:
        return _FIRST_ENERGY + (_LAST_ENERGY - _FIRST_ENERGY) * round / self.config.rounds


def _rank(weights: Tensor) -> int:
    """A message has fixed shapes: room for factors of half the matrix's size, or 0 for a tensor that travels whole."""
    if weights.ndim < 2 or not weights.is_floating_point():
        return 0
    rank = weights.numel() // (2 * (len(weights) + weights[0].numel()))
    return rank if rank >= _LEAST_RANK else 0


def factors(change: Tensor, energy: float) -> tuple[Tensor, Tensor]:
    """The fewest singular directions that hold this share of the squared singular values, padded with zeros."""
    left, values, right = torch.linalg.svd(change.flatten(1).float(), full_matrices=False)
    squares, rank = values.square(), _rank(change)
    needed = squares.cumsum(0) - squares < energy * squares.sum()
    return (left * values * needed)[:, :rank].to(change.dtype), (right * needed[:, None])[:rank].to(change.dtype)
