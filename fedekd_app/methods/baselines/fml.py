"""Federated Mutual Learning (Shen et al., 2020): both models learn from the labels and from each other."""

from abc import abstractmethod
from typing import Annotated, TypeVar

from torch import Tensor

from fedekd_app.config.sections import Share, Training
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import AveragingConfig, Key
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.loop import Learner, fit
from fedekd_app.training.samples import Batch


class MutualConfig(AveragingConfig):
    proxy: Annotated[Training, Key("proxy")]


M = TypeVar("M", bound=MutualConfig)


class MutualMethod(Method[M]):
    """What FML and FedType have in common: the two models train side by side, and the proxies' mean is unweighted."""

    def payload(self) -> PayloadSpec:
        return PayloadSpec(mean="uniform" if self.config.mean else None)

    @abstractmethod
    def train(self, state: State, proxy: Learner, site: SiteRound) -> State: ...

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        proxy = site.proxy(broadcast, self.config.proxy)
        state = self.train(state, proxy, site)
        site.validate(state.private.model)
        return state, proxy.model.state_dict()

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        rule = self.config.aggregation
        return state, average(payloads, "uniform" if rule == "mean" else rule, self.config.trim)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        state, _ = self.client_update(state, broadcast, site)
        proxy = site.proxy(broadcast, self.config.proxy)
        return {"private": Member(state.private.model), "proxy": Member(proxy.model, weight=0.0)}


class FMLConfig(MutualConfig):
    #: The labels' weight in the private model's loss.
    private_labels: Annotated[Share, Key("baseline.fml-private")] = 0.5
    #: The labels' weight in the proxy's loss.
    proxy_labels: Annotated[Share, Key("baseline.fml-proxy")] = 0.5
    # The proxy trains on the private model's batches.
    unused = ("proxy.epochs", "proxy.batch-size", "proxy.shift", "proxy.flip")


class FMLMethod(MutualMethod[FMLConfig]):
    Config = FMLConfig

    def train(self, state: State, proxy: Learner, site: SiteRound) -> State:
        def loss(batch: Batch) -> Tensor:
            def one_way(own: Tensor, other: Tensor, labels: float) -> Tensor:
                distilled = site.task.distance(other, own).mean()
                return labels * site.label_loss(own, batch.targets) + (1 - labels) * distilled

            p, q = state.private(batch.inputs), proxy(batch.inputs)
            return one_way(p, q, self.config.private_labels) + one_way(q, p, self.config.proxy_labels)

        site.metrics["train-loss"] = fit([state.private, proxy], site.train, loss, site.local_epochs())
        return state
