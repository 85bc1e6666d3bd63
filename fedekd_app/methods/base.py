"""What a method is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor, nn

from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.settings import Plan
from fedekd_app.distill.tasks import OBJECTIVES, Objective
from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Round, average
from fedekd_app.models.wrappers import Member
from fedekd_app.references import resolve
from fedekd_app.seeds import derive
from fedekd_app.tensorfile import Tensors
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import Samples


@dataclass
class Turn:
    """One site in one exchange."""

    plan: Plan
    site: str
    #: 1 to R, and R + 1 for the closing exchange.
    round: int
    #: Whether this is the first exchange that the site takes part in.
    first: bool
    private: Learner
    #: Builds the proxy's architecture.
    new_proxy: Callable[[], nn.Module]
    #: The weights that the server sent.
    received: Tensors
    #: "train", and where the site has them "validation" and "unlabelled". Never the test split.
    samples: dict[str, Samples]
    #: The batch-mean loss of outputs against labels.
    label_loss: Callable[[Tensor, Tensor], Tensor]
    #: Training samples at the average site.
    mean_samples: float
    #: Whatever the method puts here is stored with the site's state.
    memory: Tensors
    #: Figures for the reply. Only names on the closed list may leave.
    metrics: dict[str, float] = field(default_factory=dict)
    #: Every site's training samples, for the site that holds the pooled model. Simulation only.
    pooled: Callable[[], tuple[Samples, bool]] | None = None

    @property
    def task(self) -> Objective:
        return OBJECTIVES[self.plan.task.kind]

    @property
    def train(self) -> Samples:
        return self.samples["train"]

    @property
    def validation(self) -> Samples:
        if "validation" not in self.samples:
            raise SettingsError(f"{self.plan.method} with these settings needs validation data")
        return self.samples["validation"]

    def spell(self, index: int | None = None) -> LocalEpochs:
        """One of the R + 1 spells of a private model, by default this exchange's. All methods share their batches."""
        index = self.round - 1 if index is None else index
        return LocalEpochs(
            derive(self.plan.seed, self.site, "private", index), index, self.plan.rounds + 1, self.plan.train.epochs
        )

    def received_proxy(self) -> Learner:
        """The global proxy, with a fresh optimiser."""
        proxy = self.new_proxy()
        proxy.load_state_dict(self.received)
        return Learner.fresh(proxy, self.plan.proxy, self.private.engine)

    def fit_labels(self, learner: Learner, spell: LocalEpochs, samples: Samples | None = None) -> float:
        return fit(
            [learner], samples or self.train, lambda batch: self.label_loss(learner(batch.inputs), batch.targets), spell
        )


class Method(ABC):
    """Each exchange calls `learn`, scores `predictor` on validation data and calls `share`.

    The closing exchange calls `learn` and then `finish`.
    """

    #: The weights that travel: the proxy's, the private architecture's, or none.
    shares: ClassVar[Literal["proxy", "model", "nothing"]] = "proxy"
    #: Whether the private model and its optimiser last from round to round.
    keeps_private: ClassVar[bool] = True

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.plan = turn.plan

    @abstractmethod
    def learn(self) -> None:
        """Take in what the server sent."""

    @abstractmethod
    def share(self) -> Tensors:
        """The weights to send back."""

    def predictor(self) -> dict[str, Member]:
        return {"private": Member(self.turn.private.model)}

    def finish(self, twin: nn.Module | None) -> dict[str, Member]:
        """The site's final predictor."""
        return self.predictor()

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        """The server's rule."""
        return average(round, plan.federation.aggregation, plan.federation.trim)


def method_for(plan: Plan) -> type[Method]:
    method: type[Method] = resolve(METHODS.get(plan.method, plan.method), plan.code_dir)
    return method
