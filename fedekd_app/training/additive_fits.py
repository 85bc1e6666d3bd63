"""Penalised additive models of a table, by Newton's method. Every fold and penalty shares one Hessian."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.models.additive import Additive, Terms
from fedekd_app.models.wrappers import Member
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.task import Task
from fedekd_app.training.linear import FOLDS
from fedekd_app.training.vectors import Standard, Vectors

_KNOTS, _MOST_CURVES = 5, 100
#: λ in Σ loss + λ/2 · ‖w‖², for a line's terms and for ramps. Without ramps the model is a line.
_OF_LINES, _OF_RAMPS = 4.0 ** torch.arange(6), torch.tensor([1, 8, 48, torch.inf])
_ODDS_OF_A_LINE = 3.0
#: How far a site's outputs may depart from the federation's, as a deviation in logits, and the odds of each.
_DEPARTURES, _ODDS_OF_DEPARTURES = torch.tensor([0, 0.2, 0.4, 0.8]), torch.tensor([5.0, 7, 7, 1])
_OF_HOME_TERMS = torch.tensor([2.0, 12, 64])
#: The share of the Hessian that each fit has: a little over that of its rows, so that its steps fall short.
_SHARES = torch.tensor([*[0.8] * FOLDS, 1.0]).reshape(-1, 1, 1, 1)
_FARTHEST = 1e3  # in deviations, which only a scale that some site has spoiled can pass
_LONGEST_STEP = 3.0  # in logits
_INTERCEPT_PENALTY, _INTERCEPT_STEPS = 0.25, 3
_STEPS_ALONE, _REFIT_STEPS = 6, 3


def knots_for(numbers: int) -> int:
    """A very wide table's Hessian would be too large to send with curves."""
    return _KNOTS if numbers <= _MOST_CURVES else 0


def free_outputs(task: Task) -> Tensor:
    """Outputs × those that are fitted. Two classes have only their difference."""
    return torch.tensor([[-0.5], [0.5]]) if task.exclusive and task.outputs == 2 else torch.eye(task.outputs)


@cache
def penalties(inputs: int, numbers: int, knots: int) -> tuple[Tensor, Tensor]:
    """Each candidate's penalty on each term, and its prior log odds."""
    line, ramp = torch.cartesian_prod(_OF_LINES, _OF_RAMPS if numbers * knots else _OF_RAMPS[-1:]).T[:, :, None]
    straight = ramp.isinf()
    # Beside a number's rank, its value matters mostly to outliers, so it is trusted less.
    terms = [line.where(straight, 4 * line).expand(-1, numbers), line.expand(-1, inputs - numbers)]
    curve = torch.cat([ramp.expand(-1, max(knots - 1, 0)), ramp.where(straight, line)], 1)[:, :knots]
    return torch.cat([*terms, curve.repeat(1, numbers)], 1), torch.where(straight, _ODDS_OF_A_LINE, 1)[:, 0].log()


def slices(vectors: Vectors, knots: int) -> Tensor:
    """Each number's count, and that count times the mean of each equal slice of its sorted values, in its own units."""
    sums = torch.zeros(vectors.numeric, 1 + knots, dtype=torch.float64)
    for place, count in enumerate(vectors.moments()[0, : vectors.numeric] if knots else ()):
        if count >= knots * SMALLEST_CELL:
            values = vectors.inputs[vectors.inputs[:, vectors.numeric + place] == 0, place].double().sort().values
            centre, scale = vectors.units[place]
            sums[place, 0] = count
            sums[place, 1:] = count * (centre + scale * torch.stack([one.mean() for one in values.tensor_split(knots)]))
    return sums


def knots_of(sums: Tensor, standard: Standard) -> Tensor:
    """The slices' means on that scale. A number with none has equal knots, and so no curve."""
    centre, scale = (part[: len(sums), None] for part in standard)
    return ((sums[:, 1:] / sums[:, :1].clamp(min=1) - centre) / scale).where(sums[:, :1] > 0, 0).float()


def terms_at(vectors: Vectors, standard: Standard, knots: Tensor) -> Terms:
    stretch, shift = (part.clamp(-_FARTHEST, _FARTHEST) for part in vectors.towards(standard))
    widths = knots.diff()
    return Terms(stretch, shift, knots, (1 / widths).where((widths > 1e-4) & (stretch[: len(knots), None] > 0), 0))


class Quadratic(NamedTuple):
    """The loss near some weights w: its gradient at v is about share · hessian · v − `right`."""

    #: Free outputs × terms × terms.
    hessian: Tensor
    #: Fits × candidates × free outputs × terms, as weights are.
    right: Tensor

    @classmethod
    def at(cls, weights: Tensor, gradient: Tensor, hessian: Tensor) -> "Quadratic":
        return cls(hessian, _SHARES * torch.einsum("fcop,opq->fcoq", weights, hessian) - gradient)

    def minimum(self, penalties: Tensor) -> Tensor:
        weights, varies = torch.zeros_like(self.right), self.hessian.diagonal(0, 1, 2).amax(0) > 0
        for candidate, penalty in enumerate(penalties):
            terms = (varies & penalty.isfinite()).nonzero()[:, 0]
            hessian, right = self.hessian[:, terms[:, None], terms].double(), self.right[:, candidate, :, terms]
            # Rounding in float32 must not outweigh the penalty along categories that add up to one.
            ridge = (penalty[terms] + 1e-6 * hessian.diagonal(0, 1, 2)).diag_embed()
            for fits in (slice(FOLDS), slice(FOLDS, None)):
                factor = _factor(_SHARES[fits][0] * hessian, ridge)
                solved = torch.cholesky_solve(right[fits].permute(1, 2, 0).double(), factor)
                weights[fits, candidate, :, terms] = solved.permute(2, 0, 1).float()
        return weights


def _factor(hessian: Tensor, ridge: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(hessian + ridge)
    if failed.any():  # a site has sent what is no Hessian, which must not stop the others
        values, axes = torch.linalg.eigh(hessian)
        floor = 1e-6 * values.abs().amax(-1, True)
        factor = torch.linalg.cholesky((axes * (values.abs() + floor)[:, None]) @ axes.mT + ridge.abs())
    return torch.as_tensor(factor)


class Derivatives(NamedTuple):
    gradient: Tensor
    hessian: Tensor
    #: Each candidate's, over rows that its folds held out.
    losses: Tensor


@dataclass(frozen=True)
class AdditiveFits:
    """One site's rows. It fits its own intercept to any weights. A regression target is in its own units."""

    vectors: Vectors
    terms: Terms
    task: Task

    @classmethod
    def alone(cls, vectors: Vectors, task: Task) -> Member:
        """The site's own tuned model."""
        standard, knots = Standard.of(vectors.moments()), knots_for(vectors.numeric)
        fits = cls(vectors, terms_at(vectors, standard, knots_of(slices(vectors, knots), standard)), task)
        return fits.member(fits._tuned(0.0, *penalties(len(standard.scale), vectors.numeric, knots), _STEPS_ALONE))

    def refitted(self, agreed: Tensor, home: Tensor) -> Member:
        """The federation's weights, with this site's shrunken departures, and its `home` terms fitted afresh."""
        is_curve, curvature = torch.arange(len(home)) >= self.vectors.inputs.shape[1], self._curvature
        spread = self._design[:, ~is_curve & ~home].square().mean(0).sum().clamp(min=1)
        departure, own = torch.cartesian_prod(torch.arange(len(_DEPARTURES)), torch.arange(3 if home.any() else 1)).T
        pulls = (4 * curvature * spread / _DEPARTURES[departure, None] ** 2).where(~is_curve, torch.inf)
        pulls = pulls.where(~home, _OF_HOME_TERMS[own, None] * torch.where(is_curve, 8, 1))
        odds = _ODDS_OF_DEPARTURES[departure].log()
        return self.member(agreed + self._tuned(agreed[:, None], pulls, odds, _REFIT_STEPS))

    def derivatives(self, weights: Tensor) -> Derivatives:
        gradients, held_out = [], torch.zeros(weights.shape[1], self.task.outputs, len(self._design))
        for fit, own in enumerate(weights):
            outputs = own @ self._design.T
            outputs = outputs + self._intercepts(outputs, fit)
            slopes, curvatures = self._local(outputs, fit)
            # The intercept follows the weights, which takes the weighted mean out of each row.
            slopes = slopes - curvatures * slopes.sum(-1, True) / (curvatures.sum(-1, True) + _INTERCEPT_PENALTY)
            gradients.append(slopes @ self._design)
            held_out = held_out.where(self.vectors.folds != fit, self._lift @ outputs)
        losses = self.task.summed_losses(held_out.mT, self._targets)
        return Derivatives(torch.stack(gradients), torch.stack(list(map(self._hessian, curvatures.mean(0)))), losses)

    def model(self, weights: Tensor, fit: int) -> Additive:
        """Of the site's own inputs, from one fit's weights."""
        bias = self._intercepts(weights @ self._design.T, fit)[:, 0] - weights @ self._centre
        return Additive(self.terms, *(self._lift @ part / self.vectors.target_scale for part in (weights, bias)))

    def member(self, weights: Tensor) -> Member:
        """The fit on all rows, and each row's outputs from the fold that held it out."""
        outputs = weights[:FOLDS] @ self._design.T
        outputs = torch.stack([own + self._intercepts(own, fit) for fit, own in enumerate(outputs)])
        held_out = (self._lift @ outputs)[self.vectors.folds, :, torch.arange(len(self._design))]
        return Member(self.model(weights[FOLDS], FOLDS), held_out=held_out / self.vectors.target_scale)

    def _tuned(self, start: Tensor | float, penalties: Tensor, odds: Tensor, steps: int) -> Tensor:
        """Each fit's move from `start`, as the candidates' posterior mean."""
        moves = torch.zeros(FOLDS + 1, len(penalties), self._lift.shape[1], penalties.shape[1])
        for _ in range(steps):
            gradient, hessian, losses = self.derivatives(start + moves)
            moves = Quadratic.at(moves, gradient, hessian).minimum(penalties)
        posterior = (self.task.evidence(losses, len(self._design)) + odds).softmax(0).float()
        return torch.einsum("fcop,c->fop", moves, posterior)

    def _local(self, outputs: Tensor, fit: int) -> tuple[Tensor, Tensor]:
        """Each row's first and second derivative in the free outputs, and 0 for a row that this fit leaves out."""
        used = self._used[fit]
        if type(self.task) is Classification and self.task.outputs == 2:  # as below, at a quarter of the cost
            chances = outputs.sigmoid()
            slopes, curvatures = (chances - self._targets) * used, chances * (1 - chances) * used
        else:
            outputs = self._lift @ outputs
            slopes = self._lift.T @ self.task.slope(outputs, self._targets, used)
            curvatures = self.task.weight(outputs, self._targets, used)[..., -slopes.shape[-2] :, :]
        if not self.task.scaled:  # a row that is badly missed has almost no curvature, and a step would overshoot
            curvatures = curvatures.maximum(slopes.abs() / _LONGEST_STEP)
        # A softmax's classes move one another, which the Hessian's blocks leave out.
        return slopes, curvatures * (1.5 if self.task.exclusive and self.task.outputs > 2 else 1)

    def _intercepts(self, outputs: Tensor, fit: int) -> Tensor:
        moved = prior = self._priors[fit]
        penalty = 1e-6 if self.task.scaled else _INTERCEPT_PENALTY
        for _ in range(_INTERCEPT_STEPS):
            slope, curvature = (part.sum(-1, True) for part in self._local(outputs + moved, fit))
            moved = moved - (slope + penalty * (moved - prior)) / (curvature + penalty)
        return moved

    def _hessian(self, curvatures: Tensor) -> Tensor:
        varies = self._design.any(0).nonzero()[:, 0]
        design, hessian = self._design[:, varies], torch.zeros(len(self._centre), len(self._centre))
        rows = (design - curvatures @ design / (curvatures.sum() + _INTERCEPT_PENALTY)) * curvatures.sqrt()[:, None]
        hessian[varies[:, None], varies] = rows.T @ rows
        return hessian

    @property
    def _curvature(self) -> float:
        return self.task.curvature if self.task.scaled else 0.25

    @cached_property
    def _lift(self) -> Tensor:
        return free_outputs(self.task)

    @cached_property
    def _used(self) -> Tensor:
        return (self.vectors.folds != torch.arange(FOLDS + 1)[:, None]).float()

    @cached_property
    def _priors(self) -> Tensor:
        priors = torch.stack([self.task.prior(self._targets[used > 0], self.task.outputs) for used in self._used])
        return (priors @ self._lift / self._lift.square().sum(0))[..., None]

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        rows = self.terms(self.vectors.inputs)
        centre = rows.mean(0).where((rows != rows[0]).any(0), rows[0])
        return rows.sub_(centre), centre

    @property
    def _design(self) -> Tensor:
        """Centred, so that the intercept stays near the site's prior."""
        return self._rows[0]

    @property
    def _centre(self) -> Tensor:
        return self._rows[1]

    @cached_property
    def _targets(self) -> Tensor:
        return self.vectors.targets * self.vectors.target_scale if self.task.scaled else self.vectors.targets
