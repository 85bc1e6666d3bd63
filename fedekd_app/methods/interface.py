"""What a method declares, what it is given, and its four steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NoReturn, Self, TypeVar

from torch import Tensor, nn

from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Personalize, Training
from fedekd_app.distill.opinion_pool import Trust
from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.method_config import MethodConfig
from fedekd_app.methods.statistics.statistic import Statistic
from fedekd_app.models.wrappers import Member
from fedekd_app.seeds import derive
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.patient_sums import Patients
from fedekd_app.training.samples import Samples
from fedekd_app.training.vectors import Vectors

Weights = Literal["proxy", "model", "other", "nothing"]
#: The models that a site may predict with, as "private" and "proxy". One of weight 0 counts only in a blend.
Candidates = dict[str, Member]
C = TypeVar("C", bound=MethodConfig)


@dataclass(frozen=True)
class PayloadSpec:
    """What travels: the proxy's weights, the private architecture's, other tensors, or nothing.

    Other tensors are laid out by the method: going down in `first_broadcast`, and going up in `update_like`.
    """

    up: Weights = "proxy"
    down: Weights = "proxy"
    #: Whether the method reads other sites' samples, which only a simulation allows.
    pools_data: bool = False
    #: The mean of the updates, by samples or by site, if the server's rule needs no more. A secure sum gives only that.
    mean: Literal["weighted", "uniform"] | None = None
    #: Whether one patient can move an update by at most 1 in length, whatever was broadcast. ε rests on this.
    bounded: bool = False
    #: What is sent, for the person who approves a plan.
    in_words: str = "the proxy's weights"

    @classmethod
    def summing(cls, statistics: Sequence[Statistic[Any]]) -> Self:
        """For an update that is made of these. It is `bounded` if each is, and a round sends only one of them."""
        bounded = all(one.bound is not None and one.bound <= 1 for one in statistics)
        return cls(mean="uniform", bounded=bounded, in_words="; ".join(one.in_words for one in statistics))


@dataclass(frozen=True)
class State:
    """All that a site carries from one round to the next. It is checkpointed, and so resumes and deploys."""

    private: Learner
    tensors: Tensors = field(default_factory=dict)
    #: Whether the site has yet to make its first update.
    fresh: bool = True
    #: The round after which the private model is trained no more, once that is known.
    last_turn: int | None = None
    #: Until then, its latest log-likelihood on the validation samples, if the method follows that.
    evidence: float | None = None

    def trains_in(self, round: int) -> bool:
        return self.last_turn is None or round <= self.last_turn


def no_vectors() -> NoReturn:
    raise SettingsError("this method, with these settings, needs `fedekd run` on a table or with model.encoder")


@dataclass(frozen=True)
class SiteRound:
    """One site in one exchange: its data, and where its metrics go."""

    name: str
    #: 1 to `rounds`, 0 for `init`, and `rounds` + 1 for `finalize`.
    round: int
    rounds: int
    seed: int
    task: Task
    #: The [train] settings.
    training: Training
    engine: Engine
    #: "train", and where the site has them "validation" and "unlabelled". Never the test split.
    samples: Mapping[str, Samples]
    #: The batch-mean loss of outputs against labels.
    label_loss: Callable[[Tensor, Tensor], Tensor]
    #: Builds the proxy's architecture. It takes the site's inputs, and sees only the federation's.
    new_proxy: Callable[[], nn.Module]
    #: A model's validation score, where there is one.
    score: Callable[[nn.Module], float | None]
    #: Training samples at the average site.
    mean_samples: float
    #: For a method that pools data: every site's training samples, and whether this is the first site.
    pooled: Callable[[], tuple[Samples, bool]] | None = None
    #: Gives the training and validation rows as vectors, where the site has a table or an encoder.
    vectors: Callable[[], Vectors] = no_vectors
    #: Builds a linear model of all their inputs.
    new_linear: Callable[[], nn.Module] = no_vectors
    #: Gives the same rows as a patient-level bound needs them, in the federation's layout.
    patients: Callable[[], Patients] = no_vectors
    #: For a method that pools data: every site's, by name.
    pooled_vectors: Callable[[], dict[str, Vectors]] = no_vectors
    #: Whether somebody else reads this site's update on its own, so that no sum in it may be over a few patients.
    exposed: bool = False
    #: In `finalize`, the finished twin.
    twin: nn.Module | None = None
    #: What this arm has learned in the site's earlier folds, in this round.
    trusts: list[Trust] = field(default_factory=list)
    #: Only names on the closed list may leave.
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def train(self) -> Samples:
        return self.samples["train"]

    @property
    def validation(self) -> Samples:
        if "validation" not in self.samples:
            raise SettingsError("this method, with these settings, needs validation data")
        return self.samples["validation"]

    def local_epochs(self, index: int | None = None) -> LocalEpochs:
        """One of a private model's R + 1 turns to train, by default this exchange's. All methods share the batches."""
        index = self.round - 1 if index is None else index
        return LocalEpochs(derive(self.seed, self.name, "private", index), index, self.rounds + 1, self.training.epochs)

    def proxy(self, weights: Tensors, training: Training) -> Learner:
        """The proxy with these weights, and a fresh optimiser."""
        model = self.new_proxy()
        model.load_state_dict(weights)
        return Learner.fresh(model, training, self.engine)

    def fit_labels(self, learner: Learner, epochs: LocalEpochs, samples: Samples | None = None) -> float:
        return fit(
            [learner],
            samples or self.train,
            lambda batch: self.label_loss(learner(batch.inputs), batch.targets),
            epochs,
        )

    def validate(self, model: nn.Module) -> None:
        """Put this model on the learning curve."""
        if (score := self.score(model)) is not None:
            self.metrics["val-score"] = score


@dataclass(frozen=True)
class Method(ABC, Generic[C]):
    """A state machine. It sees its own settings, and whatever it must remember goes in a state."""

    config: C
    Config: ClassVar[type[Any]] = MethodConfig
    #: Whether the private model and its optimiser last from round to round.
    keeps_private: ClassVar[bool] = True
    #: Whether training cannot do without validation data, which a fit on all rows must then still hold out.
    trains_with_validation: ClassVar[bool] = False

    @classmethod
    def of(cls, plan: Plan) -> "Method[Any]":
        return cls(cls.Config.of(plan))

    def payload(self) -> PayloadSpec:
        return PayloadSpec()

    def personalization(self) -> Personalize:
        """The defaults of [personalize]."""
        return Personalize()

    def first_broadcast(self, weights: Tensors) -> Tensors:
        """From the initial weights of the model that is shared, which are empty where none is."""
        return weights

    def update_like(self, broadcast: Tensors) -> Tensors:
        """Tensors with the keys, shapes and dtypes that a site's update must have. Their values mean nothing.

        It follows from the broadcast's layout alone. Integer buffers travel apart from the method's rule,
        so it may be given a broadcast without them, and what it adds must be floating-point.
        """
        return broadcast

    def init(self, private: Learner, site: SiteRound) -> State:
        return State(private)

    @abstractmethod
    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        """Take in the server's weights, and return the new state and the weights to send."""

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """The server's new state, and the weights to broadcast. By default, the mean weighted by samples."""
        return state, average(payloads)

    def converged(self, sent: Tensors, broadcast: Tensors) -> bool:
        """Under `plus.early-stop`: whether a round of all the sites moved so little that its broadcast can stay."""
        return False

    def local_update(self, state: State, broadcast: Tensors, site: SiteRound) -> State:
        """Then, in place of each round that is left: the part of `client_update` that stays at the site."""
        return state

    @abstractmethod
    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        """Take in the last broadcast."""

    def published(self, broadcast: Tensors) -> Tensors:
        """What proxy.safetensors holds of the last broadcast."""
        return broadcast
