"""A ridge regression from one sum, in which each site's part depends on that site's rows alone.

A site sends a quadratic that stands in for its likelihood. The total gives the shared model, and the total less a
site's own part gives, at that site, a model that never saw it. Newton's steps would not do for that: the other sites
would have to sum without it, and the difference of the two sums would be its own.
"""

import math
import zlib
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np

from fedekd_app.methods.statistics.regressions.terms import Rows, Term, ample, scant
from fedekd_app.tasks.outcome_models import OutcomeModel

#: λ in log-likelihood − λ/2 · ‖β‖², for numbers of deviation 1 and for categories of 0 and 1.
PENALTIES = 2.0 ** np.arange(-2, 10.1, 0.5)
#: One site's evidence is weak, and a strong penalty would make it too sure that nothing matters.
_OWN_PENALTIES = PENALTIES[(PENALTIES >= 0.5) & (PENALTIES <= 32)]
_OWN_STEPS, _MOST_PAIRS, _NUDGE = 6, 12, 1e-4


class Scale(NamedTuple):
    """Of each term. A design has each term on its scale, with 0 for missing, and then a flag for each column."""

    centres: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, moments: np.ndarray, terms: list[Term]) -> Self:
        mean, square = moments[1:] / moments[0].clip(min=1)
        spread = np.array([term.code < 0 for term in terms]) & (square - mean**2 > 1e-10 * np.maximum(square, 1))
        return cls(mean, np.sqrt(np.where(spread, square - mean**2, 1)))

    def design(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        return np.column_stack([np.nan_to_num((values - self.centres) / self.units), np.isnan(rows.inputs)])

    def change(self, terms: list[Term]) -> tuple[np.ndarray, np.ndarray]:
        """The design on this scale is the unscaled one times this matrix, plus this row."""
        count, columns = len(terms), terms[-1].place + 1
        matrix = np.diag(np.append(1 / self.units, np.ones(columns)))
        matrix[[count + term.place for term in terms], np.arange(count)] = self.centres / self.units
        return matrix, np.append(-self.centres / self.units, np.zeros(columns))


class Ridge(NamedTuple):
    scale: Scale
    coefficients: np.ndarray
    #: That of the sites' mean outcome, by their rows. NaN where too few patients were followed so far.
    baseline: np.ndarray
    penalty: float
    #: Which coefficients too few patients bear on, so that they were not fitted.
    withheld: np.ndarray


@dataclass(frozen=True)
class Summary:
    """Every field adds up over sites. The log-likelihood is near value + pull · β − β · information · β / 2."""

    #: The rows, and the degrees of freedom that baselines leave, and the value.
    totals: np.ndarray
    #: Each term's count, sum and sum of squares.
    moments: np.ndarray
    pull: np.ndarray
    information: np.ndarray
    #: For each coefficient, as `Rows.supports` gives it.
    supports: np.ndarray
    #: For each baseline: the rows, those times their mean outcome, and the support of those followed so far.
    outcomes: np.ndarray
    #: For each baseline, times the site's weight: 1, how far it is from the site's crude one at β = 0, its slopes in
    #: β, and which columns are lacked.
    baselines: np.ndarray

    @staticmethod
    def shapes(model: OutcomeModel, terms: list[Term]) -> list[tuple[int, ...]]:
        width = len(terms) + (columns := terms[-1].place + 1)
        return [
            (3,),
            (3, len(terms)),
            (width,),
            (width, width),
            (width,),
            (model.baselines, 3),
            (model.baselines, 2 + width + columns),
        ]

    @classmethod
    def size(cls, model: OutcomeModel, terms: list[Term]) -> int:
        return sum(map(math.prod, cls.shapes(model, terms)))

    def packed(self) -> np.ndarray:
        return np.concatenate([part.ravel() for part in astuple(self)])

    @classmethod
    def unpacked(cls, packed: np.ndarray, model: OutcomeModel, terms: list[Term]) -> Self:
        shapes = cls.shapes(model, terms)
        parts = np.split(packed, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))

    @classmethod
    def of(
        cls, model: OutcomeModel, rows: Rows, terms: list[Term], smallest: int, *, exposed: bool, weighted: bool
    ) -> Self:
        """It is worked out on the site's own scale, so that no other site has any bearing on it.

        Sites' outcomes are averaged as risks, where a site with no event counts for what it is: its log odds have no
        bottom. The mean risk overstates the baseline where sites differ in their patients, and weighting each site's
        case mix by the root of its risk's steepness cancels that to the second order.
        """
        values = rows.design(terms)
        moments = np.stack([(~np.isnan(values)).sum(0), np.nansum(values, 0), np.nansum(values**2, 0)])
        design = (own := Scale.of(moments, terms)).design(values, rows)
        width, informs = design.shape[1], model.informs(rows.outcome)
        points, value, pull, information = np.zeros((1, width)), 0.0, np.zeros(width), np.zeros((width, width))
        if informs:
            points = _plausible(model, varying := design - design[0], rows.outcome)
            value, pull, information = _quadratic(model, varying, rows.outcome, points)
        middle = points.mean(0)
        linear = design @ middle
        nudged = np.array([model.baseline(linear + _NUDGE * column, rows.outcome) for column in design.T])
        slopes = (nudged - model.baseline(linear, rows.outcome)).T / _NUDGE
        level = np.mean([model.baseline(design @ point, rows.outcome) for point in points], 0) - slopes @ middle

        matrix, shift = own.change(terms)
        back, lacks = np.linalg.inv(matrix), np.tile(~rows.held, (len(level), 1))
        crude = model.baseline(np.zeros(len(rows)), rows.outcome)
        baselines = np.column_stack([np.ones(len(level)), level - crude, (slopes + shift) @ back, lacks])
        weights = len(rows) * np.sqrt(model.steepness(crude)[:, None]) ** weighted
        followed = [rows.support(model.followed(rows.outcome, at), smallest) for at in range(len(model.horizons))]
        outcomes = np.column_stack(
            [np.full(len(level), len(rows)), len(rows) * model.means(rows.outcome), followed or [1]]
        )
        silent = (np.isnan(level) | exposed & ~ample(outcomes[:, 2]))[:, None]
        return cls(
            np.array([len(rows), informs * (len(rows) - 1), value]),
            moments,
            pull @ back,
            back.T @ information @ back,
            rows.supports(terms, smallest),
            np.where(silent, 0, outcomes),
            np.where(silent, 0, weights * baselines),
        )

    def ridge(self, model: OutcomeModel, terms: list[Term]) -> Ridge:
        matrix, shift = (scale := Scale.of(self.moments, terms)).change(terms)
        withheld, ties = self._ties(scale, terms)
        free = matrix @ ties
        quadratic = self.totals[2], self.pull @ free, free.T @ self.information @ free
        fitted, penalty = _likeliest(model, *quadratic, self.totals[1], PENALTIES)
        coefficients, known = ties @ fitted, np.where(ample(self.outcomes[:, 2]), 1, np.nan)
        means, rows = self.baselines[:, 1:] / (known[:, None] * self.baselines[:, :1]), known * self.outcomes[:, 0]
        level, slopes, lacks = np.split(means, [1, 1 + len(matrix)], 1)
        # A site that lacks a column has its flag in every row, which is no part of that site's baseline.
        baseline = level[:, 0] + (slopes @ matrix - shift) @ coefficients + lacks @ coefficients[len(terms) :]
        return Ridge(scale, coefficients, baseline + model.link(self.outcomes[:, 1] / rows, rows), penalty, withheld)

    def _ties(self, scale: Scale, terms: list[Term]) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients that are withheld, and all of them as a matrix times the free ones.

        A rare level or flag of a category counts as its commonest level, and that of a number is 0. An unused flag
        goes with its column's rare terms, since the exact average that it stands for would give their counts away.
        """
        places, withheld = np.array([term.place for term in terms]), scant(self.supports)
        withheld[len(terms) :] |= (np.bincount(places, withheld[: len(terms)]) > 0) & ~ample(
            self.supports[len(terms) :]
        )
        ties = np.diag(1.0 * ~withheld)
        for place in {term.place for term in terms if term.code >= 0}:
            levels, flag = np.flatnonzero(places == place), len(terms) + place
            commonest = levels[scale.centres[levels].argmax()]
            ties[levels[withheld[levels]]] = ties[commonest]
            if withheld[flag]:
                ties[flag] = ties[commonest] - scale.centres[levels] @ ties[levels]
        return withheld, ties


def _quadratic(
    model: OutcomeModel, design: np.ndarray, outcome: np.ndarray, points: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The one with the likelihood's mean gradient and curvature over these points, as a value, pull and information.

    Taylor's at the best point alone would flatten strong effects, and the more so the smaller the site.
    """
    each = [model.likelihood(design, outcome, point)[:3] for point in points]
    value, gradient, information = (np.mean(own, 0) for own in zip(*each, strict=True))
    bend = information @ (middle := points.mean(0))
    return value - middle @ (gradient + bend / 2), gradient + bend, information


def _likeliest(
    model: OutcomeModel, value: float, pull: np.ndarray, information: np.ndarray, freedom: float, penalties: np.ndarray
) -> tuple[np.ndarray, float]:
    """The coefficients under the penalty that has the highest marginal likelihood, and that penalty."""
    strengths, axes = np.linalg.eigh(information)
    stiffness = strengths.clip(min=0) + penalties[:, None]
    fit = value + ((pull @ axes) ** 2 / stiffness).sum(1) / 2
    fit = -freedom / 2 * np.log((-fit).clip(min=1e-300)) if model.measured else fit
    best = int((fit - np.log(stiffness / penalties[:, None]).sum(1) / 2).argmax())
    return axes @ (pull @ axes / stiffness[best]), float(penalties[best])


def _plausible(model: OutcomeModel, design: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Coefficients from the site's own posterior, in opposite pairs. Least squares is a quadratic at any point."""
    rows, width = design.shape
    point = np.zeros(width)
    if model.measured:
        return point[None]
    for _ in range(_OWN_STEPS):
        value, pull, information = _quadratic(model, design, outcome, point[None])
        aim, penalty = _likeliest(model, value, pull, information, rows - 1, _OWN_PENALTIES)
        # With a rare outcome, a step that moves some rows' odds by a great factor overshoots.
        point += (aim - point) / max(1, np.quantile(np.abs((design - design.mean(0)) @ (aim - point)), 0.99) / 3)
    pairs = min(_MOST_PAIRS, math.ceil(400 * width / rows))  # a large site's posterior is narrow
    root = np.linalg.cholesky(np.linalg.inv(information + penalty * np.eye(width)))
    seed = zlib.crc32(np.sort(outcome, 0).tobytes())  # so that sites err apart, whatever the order of their rows
    draws = np.random.default_rng(seed).normal(size=(pairs, width)) @ root.T
    return np.concatenate([point + draws, point - draws])
