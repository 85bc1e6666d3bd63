"""What a site knows at the end of an experiment."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedekd_app.evaluation.scored import Scored
from fedekd_app.models.wrappers import Blend, Member


class Previous(NamedTuple):
    """An arm's predictor from an earlier run at this site."""

    members: dict[str, Member]
    #: The validation rows that it had too, and its outputs there from fits that had left them out.
    rows: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Outcome:
    """None of it leaves, except `metrics` and `group_sums`."""

    predictor: Blend
    metrics: dict[str, float]
    #: The site's metrics in each round that it took part in.
    history: list[dict[str, float]]
    test: Scored | None = None
    #: A member that was fitted on these rows too gives its cross-validated outputs.
    validation: Scored | None = None
    #: The predictors that gave a cross-validation's test outputs.
    folds: tuple[Blend, ...] = ()
    #: The alone arm's, for those folds and the exported fit, where it is not the joined arm's too.
    alone: tuple[Blend, ...] = ()
    #: If the site stayed out: why, and what to do.
    stayed_out: tuple[str, ...] = ()
    #: The site's part of the sums by the task's groups.
    group_sums: np.ndarray | None = None
