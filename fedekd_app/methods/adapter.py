"""Running a `module:Class` method that was written for release 0.1, whose hooks are `learn`, `share` and `combine`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import nn

from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Personalize
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.fedavg import FedAvgMethod
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State, Weights
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.tensorfile import Tensors
from fedekd_app.training.loop import Learner


class Turn:
    """A `SiteRound`, a `State` and a broadcast, under that release's names."""

    def __init__(self, plan: Plan, state: State, broadcast: Tensors, site: SiteRound) -> None:
        self.plan, self.received, self.site_round = plan, broadcast, site
        self.site, self.spell = site.name, site.local_epochs
        self.metrics = site.metrics
        self.private, self.memory, self.first = state.private, dict(state.tensors), state.fresh

    def __getattr__(self, name: str) -> Any:
        return getattr(self.site_round, name)

    @property
    def state(self) -> State:
        return State(self.private, self.memory, self.first)

    def received_proxy(self) -> Learner:
        return self.site_round.proxy(self.received, self.plan.proxy)


@dataclass(frozen=True)
class Round(Payloads):
    memory: Tensors


class ReleasedMethod(ABC):
    shares: ClassVar[Weights] = "proxy"
    keeps_private: ClassVar[bool] = True
    #: The method whose steps do the work that a subclass leaves alone.
    successor: ClassVar[type[Method[Any]]] = FedAvgMethod

    def __init__(self, turn: Turn) -> None:
        self.turn, self.plan = turn, turn.plan

    @classmethod
    def steps(cls, plan: Plan) -> Any:
        return cls.successor(cls.successor.Config.of(plan))

    @abstractmethod
    def learn(self) -> None:
        """Take in what the server sent."""

    @abstractmethod
    def share(self) -> Tensors:
        """The weights to send back."""

    def predictor(self) -> Candidates:
        return {"private": Member(self.turn.private.model)}

    def finish(self, twin: nn.Module | None) -> Candidates:
        return self.predictor()

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        state, broadcast = cls.steps(plan).aggregate(round.memory, round)
        round.memory.update(state)
        return dict(broadcast)


@dataclass(frozen=True)
class Adapter(Method[Any]):
    released: type[ReleasedMethod]
    plan: Plan
    trains_with_validation = True  # it may

    @property
    def keeps_private(self) -> bool:  # type: ignore[override]
        return self.released.keeps_private or self.released.shares == "nothing"

    def payload(self) -> PayloadSpec:
        declared: PayloadSpec = self.released.steps(self.plan).payload()
        withheld = declared.up == "nothing" and declared.down != "nothing"
        # Its own `combine` and `share` may do anything, so neither a sum nor a bound is promised.
        up = "nothing" if withheld else self.released.shares
        return replace(declared, up=up, down=self.released.shares, mean=None, bounded=False)

    def personalization(self) -> Personalize:
        defaults: Personalize = self.released.steps(self.plan).personalization()
        return defaults

    def init(self, private: Learner, site: SiteRound) -> State:
        state: State = self.released.steps(self.plan).init(private, site)
        return state

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        method = self._learned(state, broadcast, site)
        payload = method.share()
        return method.turn.state, payload

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        round = Round(**vars(payloads), memory=dict(state))
        return round.memory, self.released.combine(self.plan, round)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        return self._learned(state, broadcast, site).finish(site.twin)

    def _learned(self, state: State, broadcast: Tensors, site: SiteRound) -> ReleasedMethod:
        method = self.released(Turn(self.plan, state, broadcast, site))
        method.learn()
        site.validate(Blend(method.predictor()))
        return method
