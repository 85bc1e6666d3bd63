"""What a site knows at the end of an experiment."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from fedekd_app.models.wrappers import Blend


@dataclass(frozen=True)
class Previous:
    """The model that an earlier run left at this site."""

    model: nn.Module


@dataclass(frozen=True)
class Outcome:
    """None of it leaves, except what is copied into `metrics`."""

    predictor: Blend
    metrics: dict[str, float]
    #: The site's metrics in each round that it took part in.
    history: list[dict[str, float]]
    #: Test outputs of the "final" predictor and, where there is one, of "alone", "twin", "private" and "proxy".
    #: Under cross-validation they are the folds' own, and not those of `predictor`.
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
