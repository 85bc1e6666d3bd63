"""Newton's method on a likelihood that somebody else evaluates, in as few askings as can be.

Each asking tries several lengths of the step at once, since a second try would cost another exchange. It also tries
a leap, which carries separated coefficients so far out that the others can settle at their limits.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from fedekd_app.tasks.outcome_models import Likelihood, OutcomeModel

_LENGTHS, _LEAP = np.array([0.3, 1.0, 1.5, 6.0]), 30
POINTS = len(_LENGTHS) + 1
#: Information under this share of what there was counts as none.
_NONE = 1e-10
#: A step of a millionth of a standard error ends the search.
_SETTLED = 1e-12
_INVOLVED = 1e-3


class Sums(NamedTuple):
    """A likelihood at one point, over one site or several."""

    value: float
    gradient: np.ndarray
    information: np.ndarray
    #: The sum of the outer products of each patient's scores. It is 0 unless patients have several rows.
    meat: np.ndarray

    @classmethod
    def of(cls, likelihood: Likelihood, patients: np.ndarray | None) -> Self:
        value, gradient, information, of_rows = likelihood
        scores = np.zeros((1, len(gradient))) if patients is None else by_patient(of_rows(), patients)
        return cls(value, gradient, information, scores.T @ scores)

    @staticmethod
    def size(terms: int) -> int:
        return (terms + 1) ** 2

    def packed(self) -> np.ndarray:
        upper = np.triu_indices(len(self.gradient))
        return np.concatenate([[self.value], self.gradient, self.information[upper], self.meat[upper]])

    @classmethod
    def unpacked(cls, packed: np.ndarray, terms: int) -> Self:
        matrices, (rows, columns) = np.zeros((2, terms, terms)), np.triu_indices(terms)
        matrices[:, rows, columns] = matrices[:, columns, rows] = packed[terms + 1 : cls.size(terms)].reshape(2, -1)
        return cls(packed[0], packed[1 : terms + 1], *matrices)


def by_patient(values: np.ndarray, patients: np.ndarray) -> np.ndarray:
    names, places = np.unique(patients, return_inverse=True)
    totals = np.zeros((len(names), *values.shape[1:]))
    np.add.at(totals, places, values)
    return totals


@dataclass(frozen=True)
class Maximum:
    """A term that is marked in any way has NaN for its coefficient and its error."""

    coefficients: np.ndarray
    errors: np.ndarray
    #: The half-width of a 95% interval, in standard errors.
    reach: float
    #: The terms that are the same in all the rows of each site.
    constant: np.ndarray
    #: Terms × terms: which are tied to which by an exact linear relation.
    collinear: np.ndarray
    separated: np.ndarray
    #: Of those, the few that went furthest. Where rows are separated completely, every term is.
    leading: np.ndarray
    settled: bool


#: It yields points × coefficients, and is sent the sums at each.
Search = Generator[np.ndarray, Sequence[Sums], Maximum]


def search(model: OutcomeModel, first: Sums, rows: int, sites: int, askings: int) -> Search:
    """From the sums at 0, of columns whose deviations are near 1."""
    constant, collinear, basis = _identified(first.information, rows)
    freedom, here, point, shortened = rows - sites - basis.shape[1], first, np.zeros(len(constant)), 1.0
    while True:
        dispersion = model.dispersion(here.value, max(freedom, 1))
        strengths, axes = np.linalg.eigh(basis.T @ here.information @ basis)
        axes = basis @ axes
        # Where the likelihood is straight but not level, a step has overshot, and nothing is separated.
        informed = (strengths > _NONE) | (np.abs(here.gradient @ axes) > _NONE**0.5)
        covariance = axes[:, informed] / strengths[informed].clip(min=_NONE) @ axes[:, informed].T
        step = covariance @ here.gradient
        # The second term is for a perfect fit, whose residuals are all rounding.
        settled = step @ here.gradient <= _SETTLED * dispersion + _SETTLED**2 * abs(first.value)
        if settled or not askings:
            break
        leap = _LEAP * (longest := np.abs(step).max()) * np.sign(step) * (np.abs(step) > longest / 2)
        points, askings = point + shortened * np.vstack([np.outer(_LENGTHS, step), step + leap]), askings - 1
        tried = yield points
        values = np.nan_to_num([one.value for one in tried], nan=-np.inf)
        values[1] += 1e-13 * abs(here.value)  # near the maximum they differ only by rounding, and Newton is right
        if tried[-1].gradient @ leap < -_INVOLVED:
            values[-1] = -np.inf
        if values[best := int(values.argmax())] >= here.value:
            here, point, shortened = tried[best], points[best], 1.0
        else:
            shortened *= _LENGTHS[0] / _LENGTHS[-1]

    unknown = constant | collinear.any(1)
    separated = ~unknown & (np.linalg.norm(axes[:, ~informed], axis=1) > _INVOLVED * np.linalg.norm(axes, axis=1))
    distances = separated * np.abs(point) * np.sqrt(np.abs(first.information.diagonal()))
    variances = (covariance @ here.meat @ covariance if here.meat.any() else dispersion * covariance).diagonal()
    settled = bool(settled) and not (model.measured and freedom < 1)
    known = np.where(unknown | separated | (not settled), np.nan, 1.0)
    reach = float(special.stdtrit(max(freedom, 1), 0.975) if model.measured else special.ndtri(0.975))
    errors, leading = known * np.sqrt(np.abs(variances)), distances > distances.max(initial=0) / 3
    return Maximum(known * (point + step), errors, reach, constant, collinear, separated, leading, settled)


def _identified(information: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The constant terms, the collinear ones, and a basis of the rest on which the information is the identity."""
    constant = information.diagonal() < _NONE * 1e-3 * rows
    scales = np.where(constant, 0, np.where(constant, 1, information.diagonal()) ** -0.5)
    strengths, axes = np.linalg.eigh(information * np.outer(scales, scales) + np.diag(constant * -1.0))
    flat, informed = axes[:, np.abs(strengths) <= _NONE], strengths > _NONE
    return (
        constant,
        np.abs(flat @ flat.T) > _INVOLVED**2,
        scales[:, None] * axes[:, informed] / strengths[informed] ** 0.5,
    )


@np.errstate(all="ignore")  # a step that is far too long may overflow, and loses
def maximise(model: OutcomeModel, sums_at: Callable[[np.ndarray], Sums], terms: int, rows: int) -> Maximum:
    """At one site."""
    steps = search(model, sums_at(np.zeros(terms)), rows, 1, 50)
    try:
        points = next(steps)
        while True:
            points = steps.send([sums_at(point) for point in points])
    except StopIteration as end:
        found: Maximum = end.value
        return found
