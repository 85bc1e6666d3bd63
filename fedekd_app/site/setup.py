"""What a site brings to the federation, whether from settings and files or from a user's own app."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedekd_app.evaluation.metrics import Labels
from fedekd_app.methods.interface import no_vectors
from fedekd_app.models.wrappers import Blend
from fedekd_app.training.loop import Learner
from fedekd_app.training.patients import Patients
from fedekd_app.training.samples import Samples
from fedekd_app.training.vectors import Vectors


@dataclass(frozen=True)
class Outcome:
    """Everything that a site knows at the end. None of it leaves, except what is copied into `metrics`."""

    predictor: Blend
    metrics: dict[str, float]
    #: The site's metrics in each round that it took part in.
    history: list[dict[str, float]]
    #: Test outputs of the "final" predictor and, where there is one, of "alone", "twin", "private" and "proxy".
    #: Under cross-validation they are the folds' own, and not those of `predictor`.
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FoldData:
    #: "train", and any of "validation", "test" and "unlabelled". Regression targets are scaled.
    samples: Mapping[str, Samples]
    #: The centre and scale that turn a regression output into the target's units.
    units: tuple[float, float] = (0.0, 1.0)
    #: A split's labels in their own units, where the loader's are not enough.
    labels: Mapping[str, Labels] = field(default_factory=dict)
    #: Where a study's cells share this twin.
    shared_twin: Path | None = None
    pooled: Callable[[], tuple[Samples, bool]] | None = None
    vectors: Callable[[], Vectors] = no_vectors
    patients: Callable[[], Patients] = no_vectors
    pooled_vectors: Callable[[], dict[str, Vectors]] = no_vectors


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
    #: A new linear model of the `vectors`, where there are any.
    new_linear: Callable[[], nn.Module] = no_vectors
    sends_noise: bool = False
    #: Whether `publish` wants the global proxy's test outputs too.
    compares_proxy: bool = False

    @property
    def size(self) -> int:
        """The exported model's training samples."""
        return len(self.folds[-1].samples["train"])
