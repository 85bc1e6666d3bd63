"""fedekd-plus on a table: Newton steps on summed Hessians reach the additive model that pooling the rows would give.

A site's part of the totals is its loss near the last weights, as a quadratic. The server broadcasts the least of their
sum, for every inner fold and penalty. A column's terms are 0 at a site that lacks it, so its holders alone fit it.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.consensus import ConsensusMethod
from fedekd_app.methods.interface import Candidates, PayloadSpec, SiteRound, State
from fedekd_app.methods.running_totals import added, changed
from fedekd_app.methods.statistics.statistic import Statistic, zeros
from fedekd_app.models.additive import Terms
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors, group
from fedekd_app.tasks.task import Task
from fedekd_app.training.additive_fits import (
    AdditiveFits,
    Derivatives,
    Quadratic,
    free_outputs,
    knots_for,
    knots_of,
    penalties,
    slices,
    terms_at,
)
from fedekd_app.training.linear import FOLDS
from fedekd_app.training.vectors import Standard, Vectors


class NewtonMethod(ConsensusMethod):
    tolerance = 0.01  # its steps shrink faster, so less is left to go

    def payload(self) -> PayloadSpec:
        return self._summing(self._statistics)

    def first_broadcast(self, weights: Tensors) -> Tensors:
        return self._agreed(zeros(self._statistics))

    def update_like(self, broadcast: Tensors) -> Tensors:
        return zeros(self._statistics)

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        before = group(state.tensors, "own") or zeros(self._statistics)
        agreed = broadcast if self.config.plus.share else self._agreed(before)
        state = self.local_update(state, agreed, site)
        part, due = _Part(site.vectors().shared(), agreed, site.task), self._steps if agreed["scaled"] else self._scale
        now = {one.name: one.at(part, agreed, exposed=site.exposed) for one in due}
        state, change = changed(state, before, now, site.round, masked=bool(self.config.secure_sum))
        return state, change if self.config.plus.share else {}

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        if not self.config.plus.share:
            return state, payloads.sent
        totals = added(state or zeros(self._statistics), payloads.updates)
        return totals, self._agreed(totals)

    def local_update(self, state: State, broadcast: Tensors, site: SiteRound) -> State:
        return self._taught(state, partial(_teacher, site, broadcast), site)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        agreed = broadcast if self.config.plus.share else self._agreed(group(state.tensors, "own"))
        self.local_update(state, agreed, site)
        fits, weights, home = _at_home(site, agreed)
        proxy = fits.refitted(weights, home)
        return {
            "private": Member(state.private.model),
            "proxy": replace(proxy, model=proxy.model.to(site.engine.device), weight=0.0),
        }

    def published(self, broadcast: Tensors) -> Tensors:
        """A curve is given by its heights at the knots."""
        weights, knots = free_outputs(self.config.task) @ _blended(broadcast)[FOLDS], broadcast["knots"]
        inputs, widths = len(broadcast["scale"]), knots.diff()
        line = {"1.weight": weights[:, :inputs].contiguous(), "1.bias": torch.zeros(len(weights))}
        heights = weights.new_zeros(len(weights), *knots.shape)
        if knots.numel():
            terms = Terms(torch.ones(0), torch.ones(0), knots, (1 / widths).where(widths > 1e-4, 0)).curves(knots.T)
            heights = torch.einsum("knt,ont->onk", terms, weights[:, inputs:].unflatten(1, knots.shape)).contiguous()
        return line | {"curves": heights} | {key: broadcast[key].clone() for key in ("centre", "scale", "knots")}

    def as_broadcast(self, published: Tensors) -> Tensors:
        blank, lift = self.first_broadcast({}), free_outputs(self.config.task)
        ramps = functional.pad(published["curves"].diff(), (0, 1))[..., : published["knots"].shape[1]]
        weights = torch.linalg.pinv(lift) @ torch.cat([published["1.weight"], ramps.flatten(1)], 1)
        scale = {key: published[key] for key in ("centre", "scale", "knots")}
        return blank | scale | {"scaled": torch.ones(()), "weights": weights.expand_as(blank["weights"]).clone()}

    def _blended(self, broadcast: Tensors) -> Tensor:
        return _blended(broadcast)

    def _agreed(self, totals: Tensors) -> Tensors:
        standard, (penalty, odds) = Standard.of(totals["moments"]), self._penalties
        hessian = torch.zeros(len(totals["hessian"]), *[penalty.shape[1]] * 2)
        rows, columns = torch.triu_indices(*hessian.shape[1:])
        hessian[:, rows, columns] = hessian[:, columns, rows] = totals["hessian"]
        evidence = self.config.task.evidence(totals["losses"], float(totals["rows"]))
        return standard._asdict() | {
            "scaled": (totals["pool"] > 0).float(),
            "knots": knots_of(totals["slices"], standard),
            "weights": Quadratic(hessian, totals["right"]).minimum(penalty),
            "posterior": (evidence + odds).softmax(0).float(),
        }

    @cached_property
    def _penalties(self) -> tuple[Tensor, Tensor]:
        task = self.config.task
        return penalties(task.input_shape[0], len(task.numeric), knots_for(len(task.numeric)))

    @property
    def _statistics(self) -> list[Statistic["_Part"]]:
        return self._scale + self._steps

    @property
    def _scale(self) -> list[Statistic["_Part"]]:
        inputs, numbers = self.config.task.input_shape[0], len(self.config.task.numeric)
        knots = knots_for(numbers)
        return [
            Statistic("pool", (), "at first, its number of rows", lambda part, _: len(part.vectors.inputs)),
            Statistic("moments", (3, inputs), "each input's count, sum and sum of squares", _Part.moments),
            Statistic(
                "slices",
                (numbers, 1 + knots),
                "the mean of each fifth of a number's values",
                lambda part, _: slices(part.vectors, knots),
            ),
        ]

    @property
    def _steps(self) -> list[Statistic["_Part"]]:
        (candidates, terms), outputs = self._penalties[0].shape, free_outputs(self.config.task).shape[1]
        fits, triangle = (FOLDS + 1, candidates, outputs, terms), (outputs, terms * (terms + 1) // 2)
        return [
            Statistic("rows", (), "then in each round, its number of rows", lambda part, _: len(part.vectors.inputs)),
            Statistic("hessian", triangle, "its loss's Hessian", _Part.triangle, dtype=torch.float32),
            Statistic("right", fits, f"{fits[0] * candidates} models' gradients", _Part.right, dtype=torch.float32),
            Statistic("losses", (candidates,), f"{candidates} summed losses", _Part.losses),
        ]


def _blended(agreed: Tensors) -> Tensor:
    return torch.einsum("fcop,c->fop", agreed["weights"], agreed["posterior"])


def _teacher(site: SiteRound, agreed: Tensors) -> nn.Module | None:
    """The fit that left the validation rows out, so that they still judge its pupil fairly."""
    if not agreed["weights"].any():
        return None
    fits, weights, _ = _at_home(site, agreed)
    return fits.model(weights[0], 0).to(site.engine.device)


def _at_home(site: SiteRound, agreed: Tensors) -> tuple[AdditiveFits, Tensor, Tensor]:
    """On all the site's inputs: its rows, the federation's weights, and which terms go into no sum."""
    vectors, inputs, knots = site.vectors(), len(agreed["scale"]), agreed["knots"]
    standard, home = vectors.standard(Standard(agreed["centre"], agreed["scale"])), vectors.home

    def by_number(values: Tensor) -> Tensor:
        """From the federation's numbers, along the last axis but one, to the site's."""
        padded = functional.pad(values.transpose(-1, -2), (0, inputs - len(knots)))
        return vectors.widened(padded)[..., : vectors.numeric].transpose(-1, -2)

    line, curves = _blended(agreed).tensor_split([inputs], -1)
    weights = torch.cat([vectors.widened(line), by_number(curves.unflatten(-1, knots.shape)).flatten(-2)], -1)
    own, numbers = by_number(knots), home[: vectors.numeric]
    if numbers.any():
        own[numbers] = knots_of(slices(vectors, knots.shape[1]), standard)[numbers]
    fits = AdditiveFits(vectors, terms_at(vectors, standard, own), site.task)
    return fits, weights, torch.cat([home, numbers.repeat_interleave(knots.shape[1])])


@dataclass(frozen=True)
class _Part:
    """A site's rows as they go into the sums."""

    vectors: Vectors
    agreed: Tensors
    task: Task
    exposed: bool = False

    def without_small_cells(self, smallest: int) -> "_Part":
        return self._exposed

    def moments(self, _: Tensors) -> Tensor:
        return self.vectors.moments()

    def triangle(self, _: Tensors) -> Tensor:
        return self._hessian[:, *torch.triu_indices(*self._hessian.shape[1:])]

    def right(self, _: Tensors) -> Tensor:
        return Quadratic.at(self.agreed["weights"], self._derivatives.gradient, self._hessian).right

    def losses(self, _: Tensors) -> Tensor:
        """For classes only their differences count, and their level tells the classes' sizes."""
        losses = self._derivatives.losses
        return losses - losses[-1] if self.task.has_classes else losses

    @cached_property
    def _exposed(self) -> "_Part":
        return replace(self, vectors=self.vectors.without_small_cells(), exposed=True)

    @cached_property
    def _derivatives(self) -> Derivatives:
        vectors, agreed = self.vectors, self.agreed
        terms = terms_at(vectors, Standard(agreed["centre"], agreed["scale"]), agreed["knots"])
        if self.exposed and terms.knots.numel():  # a ramp that only a few rows are on would single them out
            ramps = terms(vectors.inputs)[:, len(agreed["scale"]) :].unflatten(1, terms.knots.shape)[..., :-1]
            known = vectors.inputs[:, vectors.numeric : 2 * vectors.numeric, None] == 0
            usual = ramps.where(known, torch.nan).nanmedian(0).values
            terms.steepness *= ((ramps != usual) & known).sum(0) >= SMALLEST_CELL
        return AdditiveFits(vectors, terms, self.task).derivatives(agreed["weights"])

    @cached_property
    def _hessian(self) -> Tensor:
        """It sets only the steps' length, and not where they end, so it need tell no more than is safe."""
        hessian, holdings = self._derivatives.hessian, self.vectors.holdings
        if any(holdings.peers):
            # Too few sites hold these pairs to hide one's part. Moved to the diagonal, they only shorten the steps.
            names = holdings.columns
            apart = torch.tensor([[not holdings.summable(first, second) for second in names] for first in names])
            curves = torch.arange(self.vectors.numeric).repeat_interleave(self.agreed["knots"].shape[1])
            column = torch.cat([torch.tensor([names.index(name) for name in holdings.inputs]), curves])
            hidden = hessian * apart[column[:, None], column]
            hessian = hessian - hidden + hidden.abs().sum(-1).diag_embed()
        if not self.exposed:
            return hessian
        # It is a cross-table of the inputs, so it is rounded to about five patients, and made positive again.
        step, varies = SMALLEST_CELL * self.task.curvature, hessian.diagonal(0, 1, 2) > 0
        values, axes = torch.linalg.eigh((hessian.double() / step).round() * step)
        rounded = (axes * values.abs()[:, None]) @ axes.mT * (varies[:, None] & varies[:, :, None])
        return torch.diag_embed(step * varies).add((rounded + rounded.mT) / 2).float()
