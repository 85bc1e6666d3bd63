"""The regressions that a paper reports: logistic, least squares and Cox's. Each site keeps its own baseline.

All is in NumPy and float64. `linear` is a linear predictor without that baseline.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from fedekd_app.evaluation import hazards
from fedekd_app.evaluation.metrics import Labels, binary_auroc, harrell_c, label_probabilities

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task


class Likelihood(NamedTuple):
    """One site's, with its baseline profiled out."""

    value: float
    gradient: np.ndarray
    #: Minus the Hessian.
    information: np.ndarray
    #: Gives each row's part of the gradient, which only robust errors need.
    scores: Callable[[], np.ndarray]


class Criterion(NamedTuple):
    """A measure of a model's performance."""

    key: str
    label: str
    #: The scale on which its intervals are drawn and its sites are pooled.
    scale: Literal["linear", "log", "logit", "Fisher's z"]
    ideal: float | None = None


#: A value, and each row's influence on it.
Influenced = tuple[float, np.ndarray]
SLOPE = Criterion("calibration_slope", "Calibration slope", "linear", 1.0)


@dataclass(frozen=True)
class OutcomeModel(ABC):
    task: Task
    #: What is modelled, in words.
    name: str
    #: How the prediction follows from the linear predictor, LP.
    formula: str
    #: The times that each have a baseline. With none there is one baseline, the intercept.
    horizons: tuple[float, ...] = ()

    method: ClassVar[str]
    #: What an effect is called.
    effect: ClassVar[str]
    #: Whether the outcome is a measurement, with a unit and a residual variance. Otherwise effects are ratios.
    measured: ClassVar[bool] = False
    #: Those that `performance` gives, and `SLOPE`.
    criteria: ClassVar[tuple[Criterion, ...]]

    @property
    def baselines(self) -> int:
        return len(self.horizons) or 1

    def outcome(self, targets: np.ndarray) -> np.ndarray:
        """With NaN in the rows that this model is not about."""
        return targets.astype(np.float64)

    def informs(self, outcome: np.ndarray) -> bool:
        """Whether these rows of one site can tell anything of an effect."""
        return len(outcome) > 1

    @abstractmethod
    def likelihood(self, design: np.ndarray, outcome: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        """Of rows that inform. For a measured outcome it takes the residual variance for 1."""

    @abstractmethod
    def baseline(self, linear: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """What this site adds to the linear predictor. It is NaN where the site cannot say, and never infinite."""

    def means(self, outcome: np.ndarray) -> np.ndarray:
        """The outcome's, for each baseline."""
        return np.array([outcome.mean()])

    def link(self, means: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The linear predictor that gives these means of so many rows."""
        return means

    def steepness(self, predicted: np.ndarray) -> np.ndarray:
        """The slope of the mean in the linear predictor."""
        return np.ones_like(predicted)

    def happened(self, outcome: np.ndarray) -> np.ndarray:
        """Which rows have an event, at any time."""
        return np.zeros(len(outcome), bool)

    def followed(self, outcome: np.ndarray, at: int) -> np.ndarray:
        """Which rows were followed as far as one of the horizons."""
        return np.ones(len(outcome), bool)

    def dispersion(self, value: float, freedom: float) -> float:
        """The residual variance, from the sites' summed likelihood and its degrees of freedom."""
        return -2 * value / freedom if self.measured else 1.0

    def until(self, outcome: np.ndarray, at: int) -> np.ndarray:
        """The outcome as it stood at one of the horizons."""
        return outcome

    @abstractmethod
    def judges(self, outcome: np.ndarray, at: int) -> list[np.ndarray]:
        """The groups of rows that `performance` rests on. It needs some in each."""

    @abstractmethod
    def performance(self, predicted: np.ndarray, outcome: np.ndarray, at: int) -> dict[str, Influenced]:
        """By criterion, at one horizon. `predicted` is the linear predictor with that horizon's baseline."""


class LeastSquares(OutcomeModel):
    method, effect, measured = "linear regression with an intercept for each site", "slope", True
    criteria = (
        Criterion("correlation", "Correlation", "Fisher's z"),
        Criterion("rmse", "Root mean squared error", "log"),
        SLOPE,
        Criterion("mean_error", "Observed less expected", "linear", 0.0),
    )

    def likelihood(self, design: np.ndarray, outcome: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        design = design - design.mean(0)
        residuals = outcome - outcome.mean() - design @ coefficients
        value = -0.5 * float(residuals @ residuals)
        return Likelihood(value, residuals @ design, design.T @ design, lambda: design * residuals[:, None])

    def baseline(self, linear: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        return np.array([np.mean(outcome - linear)])

    def judges(self, outcome: np.ndarray, at: int) -> list[np.ndarray]:
        return [np.ones(len(outcome), bool)]

    def performance(self, predicted: np.ndarray, outcome: np.ndarray, at: int) -> dict[str, Influenced]:
        square, influence = _mean((outcome - predicted) ** 2)
        found = {"mean_error": _mean(outcome - predicted)}
        if square:
            found["rmse"] = square**0.5, influence / (2 * square**0.5)
        if np.ptp(predicted) and np.ptp(outcome):
            x, y = ((values - values.mean()) / values.std() for values in (predicted, outcome))
            correlation = float(np.mean(x * y))
            found["correlation"] = correlation, (x * y - correlation * (x**2 + y**2) / 2) / len(x)
        return found


class RiskModel(OutcomeModel):
    """It gives the chance of an event."""

    criteria = (
        Criterion("c_statistic", "C statistic", "logit"),
        Criterion("brier", "Brier score", "logit"),
        SLOPE,
        Criterion("observed_expected", "Observed over expected", "log", 1.0),
    )

    @abstractmethod
    def risks(self, predicted: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def events(self, outcome: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether it had happened, and weights by which the rows where that is known stand in for the others."""

    @abstractmethod
    def concordance(self, predicted: np.ndarray, outcome: np.ndarray) -> Influenced: ...

    @abstractmethod
    def predictor(self, risks: np.ndarray) -> np.ndarray:
        """The inverse of `risks`."""

    def means(self, outcome: np.ndarray) -> np.ndarray:
        return np.array([np.dot(*self.events(outcome, at)) / len(outcome) for at in range(self.baselines)])

    def link(self, means: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.predictor(means.clip(0.5 / rows, 1 - 0.5 / rows))

    def steepness(self, predicted: np.ndarray) -> np.ndarray:
        return np.asarray(self.risks(predicted + 0.5) - self.risks(predicted - 0.5))

    def judges(self, outcome: np.ndarray, at: int) -> list[np.ndarray]:
        happened, weights = self.events(outcome, at)
        return [happened, ~happened & (weights > 0)]

    def performance(self, predicted: np.ndarray, outcome: np.ndarray, at: int) -> dict[str, Influenced]:
        (happened, weights), risks = self.events(outcome, at), self.risks(predicted)
        ratio = float(weights @ happened / risks.sum())
        return {
            "c_statistic": self.concordance(predicted, self.until(outcome, at)),
            "brier": _mean(weights * (happened - risks) ** 2),
            "observed_expected": (ratio, (weights * happened - ratio * risks) / risks.sum()),
        }


@dataclass(frozen=True)
class Logistic(RiskModel):
    #: Which column of the targets it reads, and the values that stand there for the event and for none.
    column: int = 0
    event: int = 1
    reference: int = 0

    method, effect = "logistic regression with an intercept for each site", "odds ratio"

    def outcome(self, targets: np.ndarray) -> np.ndarray:
        marks = targets[:, self.column] if targets.ndim == 2 else targets
        return np.select([marks == self.event, marks == self.reference], [1.0, 0.0], np.nan)

    def informs(self, outcome: np.ndarray) -> bool:
        return bool(0 < outcome.sum() < len(outcome))

    def likelihood(self, design: np.ndarray, outcome: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        linear, sign = design @ coefficients, 2 * outcome - 1
        margins = sign * (linear + self.baseline(linear, outcome))
        missed = self.risks(-margins)  # unlike 1 − p, it keeps its digits where the model is very sure
        weights = missed * self.risks(margins)
        design = design - weights @ design / max(weights.sum(), np.finfo(float).tiny)
        value, residuals = -float(np.logaddexp(0, -margins).sum()), sign * missed
        return Likelihood(value, residuals @ design, design.T * weights @ design, lambda: design * residuals[:, None])

    def baseline(self, linear: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """A site with one outcome only counts half a patient of the other."""
        from scipy.optimize import brentq  # slow to import

        events = np.clip(outcome.sum(), 0.5, len(outcome) - 0.5)
        odds = np.log(events / (len(outcome) - events))
        bracket = odds - linear.max() - 1, odds - linear.min() + 1
        return np.array([brentq(lambda shift: self.risks(linear + shift).sum() - events, *bracket, maxiter=500)])

    def risks(self, predicted: np.ndarray) -> np.ndarray:
        return label_probabilities(predicted)

    def predictor(self, risks: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(risks / (1 - risks)))

    def happened(self, outcome: np.ndarray) -> np.ndarray:
        return outcome > 0

    def events(self, outcome: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
        return outcome > 0, np.ones(len(outcome))

    def concordance(self, predicted: np.ndarray, outcome: np.ndarray) -> Influenced:
        return binary_auroc(outcome > 0, predicted, Labels(self.task, outcome))[:2]


class Cox(RiskModel):
    method, effect = "Cox regression with a stratum for each site and Efron's rule for ties", "hazard ratio"

    def informs(self, outcome: np.ndarray) -> bool:
        times, happened = outcome[:, 0], outcome[:, 1] > 0
        return bool(happened.any() and (times >= times[happened].min()).sum() > 1)

    def likelihood(self, design: np.ndarray, outcome: np.ndarray, coefficients: np.ndarray) -> Likelihood:
        value, gradient, hessian = hazards.partial_likelihood(design, outcome, coefficients)
        return Likelihood(value, gradient, -hessian, partial(hazards.score_residuals, design, outcome, coefficients))

    def baseline(self, linear: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        return hazards.log_baseline(outcome, linear, self.horizons)

    def until(self, outcome: np.ndarray, at: int) -> np.ndarray:
        return np.column_stack([outcome[:, 0], outcome[:, 1] * (outcome[:, 0] <= self.horizons[at])])

    def risks(self, predicted: np.ndarray) -> np.ndarray:
        return hazards.chances(predicted)

    def predictor(self, risks: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(-np.log1p(-risks)))

    def happened(self, outcome: np.ndarray) -> np.ndarray:
        return outcome[:, 1] > 0

    def followed(self, outcome: np.ndarray, at: int) -> np.ndarray:
        return outcome[:, 0] >= self.horizons[at]

    def events(self, outcome: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
        return hazards.known_by(outcome, self.horizons[at])

    def concordance(self, predicted: np.ndarray, outcome: np.ndarray) -> Influenced:
        return harrell_c(Labels(self.task, outcome), predicted[:, None])[:2]


def _mean(values: np.ndarray) -> Influenced:
    return float(values.mean()), (values - values.mean()) / len(values)
