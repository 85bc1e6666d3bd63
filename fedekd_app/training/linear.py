"""Ridge-penalised linear models, tuned by cross-validation. Every fold and penalty is fitted in one batch."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.tasks.task import Task
from fedekd_app.training.vectors import Standard, Vectors

FOLDS = 4
#: λ in Σ loss + λ/2 · ‖w‖².
PENALTIES = 4.0 ** torch.arange(-1, 7)
#: The input that the bias multiplies. It is large, so that the penalty leaves the bias nearly free.
BIAS_INPUT = 10.0
_INTERCEPT_PENALTY = 0.25
_INTERCEPT_STEPS = 6
_STEPS_ALONE, _STEPS_OF_A_REFIT = 120, 30
#: No other site has fitted an input that stays at home, so a refit stretches it, which weakens its pull towards 0.
_STRETCH_AT_HOME = 3.0
#: Finding the axes would be most of a round, and every round has the same rows. The latest used come last.
_axes_seen: dict[tuple[bytes, torch.Size], Tensor] = {}
_BYTES_OF_AXES = 2**28


class Tuned(NamedTuple):
    """On the site's own inputs: the fit on all rows, and each row's outputs from the fold that held it out."""

    state_dict: dict[str, Tensor]
    held_out: Tensor


def no_weights(outputs: int, inputs: int) -> Tensor:
    """Fits × penalties × outputs × inputs and the bias. Each fit leaves one fold out, and the last leaves none."""
    return torch.zeros(FOLDS + 1, len(PENALTIES), outputs, inputs + 1)


def blend_of_penalties(task: Task, losses: Tensor, rows: float) -> Tensor:
    """Each penalty's posterior, from its summed held-out loss."""
    return task.evidence(losses, rows).softmax(0).float()


@dataclass(frozen=True)
class LinearFits:
    """One site's rows on some scale. A regression target is in its own units, less the site's centre."""

    vectors: Vectors
    standard: Standard
    task: Task
    outputs: int

    @classmethod
    def at_site(cls, vectors: Vectors, agreed: Standard, task: Task, outputs: int) -> "LinearFits":
        """On the federation's scale, with the inputs that stay at home beside its own."""
        centre, scale = vectors.standard(agreed)
        return cls(vectors, Standard(centre, scale.where(~vectors.home, scale / _STRETCH_AT_HOME)), task, outputs)

    def widened(self, weights: Tensor) -> Tensor:
        """The federation's, for the site's inputs."""
        return torch.cat([self.vectors.widened(weights[..., :-1]), weights[..., -1:]], -1)

    def tuned_alone(self) -> Tuned:
        start, penalties = no_weights(self.outputs, self.vectors.inputs.shape[1]), PENALTIES.reshape(-1, 1, 1)
        intercepts = self._priors.expand(-1, len(PENALTIES), -1, -1)
        weights = self.minimise(start, start, penalties, intercepts, _STEPS_ALONE)
        losses = self.held_out_losses(weights, intercepts)
        return self.tuned(weights, intercepts, blend_of_penalties(self.task, losses, len(self._inputs)))

    def refitted(self, start: Tensor, pulls: Tensor) -> Tuned:
        """On all the site's inputs, from each of these fits and pulled towards it so hard, as held-out rows favour."""
        intercepts = self.intercepts(start, self.intercepts(start, None))
        weights = self.minimise(start, start, pulls.reshape(-1, 1, 1), intercepts, _STEPS_OF_A_REFIT)
        losses = self.held_out_losses(weights, intercepts)
        return self.tuned(weights, intercepts, blend_of_penalties(self.task, losses, len(self._inputs)))

    def minimise(self, start: Tensor, centre: Tensor, pull: Tensor, intercepts: Tensor, steps: int) -> Tensor:
        """Towards the least Σ loss + pull/2 · ‖w − centre‖².

        Along the rows' principal axes the loss's curvature has a known bound (Böhning, 1992), so Nesterov's method
        needs no learning rate and no line search.
        """
        axes, rows = self._principal
        base, bound = centre @ self._inputs.T + intercepts, self.task.curvature * rows.square().sum(0) + pull
        ahead = moved = (start - centre) @ axes
        for step in range(steps):
            gradient = self._slopes(base + ahead @ rows.T) @ rows + pull * ahead
            moved, before = ahead - gradient / bound, moved
            ahead = before.lerp(moved, 1 + step / (step + 3))
        return centre + moved @ axes.T

    def intercepts(self, weights: Tensor, start: Tensor | None) -> Tensor:
        """What this site adds to these models' outputs: its prior, moved as far as its labels ask."""
        outputs, bound = weights @ self._inputs.T, self.task.curvature * self._used.sum(-1, True) + _INTERCEPT_PENALTY
        ahead = moved = self._priors if start is None else start
        for step in range(_INTERCEPT_STEPS):
            gradient = self._slopes(outputs + ahead).sum(-1, True) + _INTERCEPT_PENALTY * (ahead - self._priors)
            moved, before = ahead - gradient / bound, moved
            ahead = before.lerp(moved, 1 + step / (step + 3))
        return moved

    def held_out_losses(self, weights: Tensor, intercepts: Tensor) -> Tensor:
        held_out = self._held_out(weights, intercepts).unbind(1)
        return torch.stack([self.task.loss(outputs, self._targets).double().sum() for outputs in held_out])

    def tuned(self, weights: Tensor, intercepts: Tensor, blend: Tensor, fit: int = FOLDS) -> Tuned:
        weights, intercepts = (torch.einsum("fp...,p->f...", x, blend)[:, None] for x in (weights, intercepts))
        bias = BIAS_INPUT * weights[fit, 0, :, -1] + intercepts[fit, 0, :, 0]
        weight, bias = self.vectors.as_own(self.standard, weights[fit, 0, :, :-1], bias)
        held_out = self._held_out(weights, intercepts)[:, 0] / self.vectors.target_scale
        return Tuned({"1.weight": weight, "1.bias": bias}, held_out)

    def _held_out(self, weights: Tensor, intercepts: Tensor) -> Tensor:
        """Rows × penalties × outputs."""
        folds = self.vectors.folds
        return (weights[:FOLDS] @ self._inputs.T + intercepts[:FOLDS])[folds, :, :, torch.arange(len(folds))]

    def _slopes(self, outputs: Tensor) -> Tensor:
        return self.task.slope(outputs, self._targets, self._used)

    @cached_property
    def _inputs(self) -> Tensor:
        return functional.pad(self.vectors.on(self.standard, self.vectors.inputs), (0, 1), value=BIAS_INPUT)

    @cached_property
    def _targets(self) -> Tensor:
        return self.vectors.targets * self.vectors.target_scale if self.task.scaled else self.vectors.targets

    @cached_property
    def _used(self) -> Tensor:
        return (self.vectors.folds != torch.arange(FOLDS + 1)[:, None])[:, None, None].float()

    @cached_property
    def _priors(self) -> Tensor:
        priors = [self.task.prior(self._targets[used.flatten() > 0], self.outputs) for used in self._used]
        return torch.stack(priors)[:, None, :, None]

    @cached_property
    def _principal(self) -> tuple[Tensor, Tensor]:
        """Orthonormal axes that span the rows, and the rows along them."""
        key = (hashlib.sha256(self._inputs.contiguous().numpy().data).digest(), self._inputs.shape)
        axes = _axes_seen[key] = _axes_seen.pop(key) if key in _axes_seen else _axes(self._inputs.double())
        while sum(one.nbytes for one in _axes_seen.values()) > _BYTES_OF_AXES:
            del _axes_seen[next(iter(_axes_seen))]
        return axes, self._inputs @ axes


def _axes(inputs: Tensor) -> Tensor:
    if len(inputs) >= inputs.shape[1]:
        return torch.as_tensor(torch.linalg.eigh(inputs.T @ inputs).eigenvectors).float()
    squares, vectors = torch.linalg.eigh(inputs @ inputs.T)
    spanned = squares > 1e-12 * squares[-1]
    return torch.as_tensor(inputs.T @ vectors[:, spanned] / squares[spanned].sqrt()).float()
