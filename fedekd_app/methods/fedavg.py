"""FedAvg (McMahan et al., 2017). The whole model travels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ClassVar, TypeVar

from torch import Tensor

from fedekd_app.config.sections import Positive
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import AveragingConfig, Key, MethodConfig
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.loop import Learner, fit
from fedekd_app.training.samples import Batch

Penalty = Callable[[], Tensor | float]


class SharedModelConfig(MethodConfig):
    #: The shared model's rate, which is `train.lr` unless set. The twin is unaffected.
    lr: Annotated[Positive | None, Key("baseline.lr")] = None


class FedAvgConfig(SharedModelConfig, AveragingConfig):
    pass


S = TypeVar("S", bound=SharedModelConfig)
A = TypeVar("A", bound=FedAvgConfig)


class SharedModelMethod(Method[S]):
    """A site's side of FedAvg and its relatives, which differ in their `penalty`."""

    keeps_private = False

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="model", down="model", in_words="the weights of the site's whole model")

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        model, penalty = state.private.model, self.penalty(state, broadcast, site)
        model.load_state_dict(broadcast)
        # Nothing trains after the last average, so round 1 takes two of the R + 1 turns.
        if site.round == 1:
            self.train(state, site, 0, penalty)
        site.validate(model)
        self.train(state, site, site.round, penalty)
        return state, model.state_dict()

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        state.private.model.load_state_dict(broadcast)
        site.validate(state.private.model)
        return {"private": Member(state.private.model)}

    def penalty(self, state: State, broadcast: Tensors, site: SiteRound) -> Penalty:
        return lambda: 0.0

    def train(self, state: State, site: SiteRound, index: int, penalty: Penalty) -> None:
        training = site.training.model_copy(update={"lr": self.config.lr or site.training.lr})
        learner = Learner.fresh(state.private.model, training, site.engine)

        def loss(batch: Batch) -> Tensor:
            return site.label_loss(learner(batch.inputs), batch.targets) + penalty()

        site.metrics["train-loss"] = fit([learner], site.train, loss, site.local_epochs(index))


class FedAvgMethod(SharedModelMethod[A]):
    Config: ClassVar[type[FedAvgConfig]] = FedAvgConfig

    def payload(self) -> PayloadSpec:
        return replace(super().payload(), mean=self.config.mean)

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        return state, average(payloads, self.config.aggregation, self.config.trim)
