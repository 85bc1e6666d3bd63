"""What a site brings to the federation, whether from settings and files or from a user's own app."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.suppression import FEWEST_SHOWN
from fedekd_app.methods.interface import no_vectors
from fedekd_app.methods.screening.ballot import Portrait
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.personalize.pupil import OwnFeatures
from fedekd_app.site.arms import Arm
from fedekd_app.site.outcome import Outcome, Previous
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task
from fedekd_app.training.loop import Learner
from fedekd_app.training.patient_sums import Patients
from fedekd_app.training.samples import Samples
from fedekd_app.training.vectors import Vectors

#: The start of the name of a user's own metric.
OWN = "own-"


@dataclass(frozen=True)
class FoldData:
    #: "train", and any of "validation", "test" and "unlabelled". Regression targets are scaled.
    samples: Mapping[str, Samples]
    #: The centre and scale that turn a regression output into the target's units.
    units: tuple[float, float] = (0.0, 1.0)
    #: A split's labels in their own units, where the loader's are not enough.
    labels: Mapping[str, Labels] = field(default_factory=dict)
    #: Where a study's cells share this twin, and this alone arm.
    shared_twin: Path | None = None
    shared_alone: Path | None = None
    pooled: Callable[[], tuple[Samples, bool]] | None = None
    vectors: Callable[[], Vectors] = no_vectors
    patients: Callable[[], Patients] = no_vectors
    pooled_vectors: Callable[[], dict[str, Vectors]] = no_vectors
    #: Where the private model has its own encoder.
    own_features: Callable[[], OwnFeatures] = no_vectors
    #: Where the run goes on from an earlier one: gives each arm its earlier models, and its earlier predictor.
    inherit: Callable[[Mapping[str, Arm]], None] = lambda arms: None
    previous: Callable[[], dict[str, Previous]] = dict


@dataclass(frozen=True)
class Alone:
    """The site as a federation of one, whose task and models take every column that it has."""

    task: Task
    new_private: Callable[[bool], Learner]
    new_proxy: Callable[[], nn.Module]


@dataclass(frozen=True)
class SiteSetup:
    #: The private model and its optimiser. It is passed True for the initial weights, False before a load.
    new_private: Callable[[bool], Learner]
    #: A new module at each call.
    new_proxy: Callable[[], nn.Module]
    #: The folds of a cross-validation, if any, and last the fit that is exported.
    folds: Sequence[FoldData]
    #: Stores the final model, before the closing reply is sent.
    publish: Callable[[Outcome], None]
    label_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    #: From a split's outputs and targets to the user's own metrics.
    own_metrics: Callable[[Tensor, Tensor], dict[str, float]] | None = None
    #: A new linear model of the `vectors`, where there are any.
    new_linear: Callable[[], nn.Module] = no_vectors
    #: Where the site has columns that the federation's models do not see.
    alone: Alone | None = None
    #: The rows that the analyses sum over.
    cohort: Callable[[], Cohort] = no_vectors
    #: By column: each test sample's level, fold after fold.
    groups: Callable[[], Mapping[str, Sequence[str]]] = dict
    #: The fewest patients of a group whose sums may be read on their own.
    smallest_group: int = FEWEST_SHOWN
    #: For the screening: its rows, the questions that it has answered, and the weights that it starts from alone.
    portrait: Callable[[], Portrait] = no_vectors
    confirmed: Sequence[str] = ()
    own_start: Callable[[], Tensors] = no_vectors
    sends_noise: bool = False
    #: Whether `publish` wants the global proxy's test outputs too.
    compares_proxy: bool = False
    #: Whether its replies go to somebody else, and so must not give a small class away.
    discreet: bool = False
    #: Whether its updates leave unmasked, and are of patients of its own.
    exposed: bool = False

    @property
    def size(self) -> int:
        """The exported model's training samples."""
        return len(self.folds[-1].samples["train"])
