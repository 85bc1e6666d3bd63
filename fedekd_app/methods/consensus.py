"""fedekd-plus on vectors: the sites agree on the one linear proxy that pooling their rows would give.

This is consensus ADMM (Boyd et al., 2011, section 7) in its Douglas–Rachford form. The server only keeps running
totals. A site sends the change in its own part of them, so one that misses a round still counts as it last stood.
Each weight is agreed among the sites that hold its input (section 7.2).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedekd_app.config.plan import TaskTable
from fedekd_app.config.sections import Personalize, Plus
from fedekd_app.config.settings import FOR_AN_AVERAGED_PROXY
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.backward import GateConfig, backward
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.methods.prospects import reviewed
from fedekd_app.methods.running_totals import added, changed
from fedekd_app.methods.statistics.statistic import Statistic, zeros
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors, group
from fedekd_app.tasks.task import Task
from fedekd_app.training.linear import BIAS_INPUT, FOLDS, PENALTIES, LinearFits, Tuned, blend_of_penalties, no_weights
from fedekd_app.training.vectors import Standard, Vectors

_PULL = 1.6
_RELAXATION = 1.7
_STEPS = 8
_REFIT_PULLS = PENALTIES[2:]


class ConsensusConfig(GateConfig):
    plus: Annotated[Plus, Key("plus")]
    task: Annotated[TaskTable, Key("task")]
    secure_sum: Annotated[bool | None, Key("privacy.secure-sum")]
    blend: Annotated[bool | None, Key("personalize.blend")]
    unused = FOR_AN_AVERAGED_PROXY


class ConsensusMethod(Method[ConsensusConfig]):
    Config = ConsensusConfig
    #: A fit has converged when a round moves its weights by less than this share of their length.
    tolerance = 0.005

    def payload(self) -> PayloadSpec:
        return self._summing([*_scale(0), *_step(0, 0)])

    def _summing(self, statistics: Sequence[Statistic[Any]]) -> PayloadSpec:
        return replace(PayloadSpec.summing(statistics), up="proxy" if self.config.plus.share else "nothing")

    def personalization(self) -> Personalize:
        return Personalize(blend=self.config.plus.blend, linear=self.config.plus.blend)

    def first_broadcast(self, weights: Tensors) -> Tensors:
        outputs, inputs = weights["1.weight"].shape
        return zeros(_scale(inputs)) | zeros(_step(outputs, inputs))

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        before = group(state.tensors, "own") or {key: torch.zeros_like(total) for key, total in broadcast.items()}
        totals = broadcast if self.config.plus.share else before
        outputs, inputs = totals["weights"].shape[2], totals["moments"].shape[1]
        if totals["pool"] > 0:
            agreed = _ADMMState(totals, state, site)
            state = self._taught(state, agreed.teacher, site)
            now = {one.name: one.at(agreed, before, exposed=site.exposed) for one in _step(outputs, inputs)}
            kept = {one.kept_as: one.intercepts for one in (agreed, agreed.shared)}
        else:  # the first round settles the scale
            state = self._taught(state, lambda: None, site)
            vectors, kept = site.vectors().shared(), {}
            now = {one.name: one.at(vectors, before, exposed=site.exposed) for one in _scale(inputs)}
        state, change = changed(state, before, now, site.round, masked=bool(self.config.secure_sum))
        return replace(state, tensors=state.tensors | kept), change if self.config.plus.share else {}

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        return state, added(payloads.sent, payloads.updates)

    def converged(self, sent: Tensors, broadcast: Tensors) -> bool:
        before, now = self._blended(sent), self._blended(broadcast)
        return bool((now - before).norm() < self.tolerance * now.norm())

    def local_update(self, state: State, broadcast: Tensors, site: SiteRound) -> State:
        return self._taught(state, self._at_site(state, broadcast, site).teacher, site)

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        agreed = self._at_site(state, broadcast, site)
        self._taught(state, agreed.teacher, site)
        vectors = site.vectors()
        tuned = agreed.refitted() if (vectors.home | ~vectors.held).any() else agreed.tuned(FOLDS)
        proxy = Member(agreed.model(tuned), 0.0, held_out=tuned.held_out)
        return {"private": Member(state.private.model), "proxy": proxy}

    def published(self, broadcast: Tensors) -> Tensors:
        weights = self._blended(broadcast)[FOLDS]
        linear = {"1.weight": weights[:, :-1].contiguous(), "1.bias": BIAS_INPUT * weights[:, -1]}
        return linear | {key: value.clone() for key, value in Standard.of(broadcast["moments"])._asdict().items()}

    def as_broadcast(self, published: Tensors) -> Tensors:
        return totals_for(self.config.task, published)

    def _blended(self, broadcast: Tensors) -> Tensor:
        """Each fit's weights, as the penalties' posterior mean."""
        task = self.config.task
        blend = blend_of_penalties(task, broadcast["losses"], float(broadcast["rows"]))
        return torch.stack([torch.einsum("poi,p->oi", fit, blend) for fit in agreed_weights(task, broadcast)])

    def _at_site(self, state: State, broadcast: Tensors, site: SiteRound) -> "_ADMMState":
        return _ADMMState(broadcast if self.config.plus.share else group(state.tensors, "own"), state, site)

    def _taught(self, state: State, teacher: Callable[[], nn.Module | None], site: SiteRound) -> State:
        """The backward step, while the private model may yet be of use."""
        if not state.trains_in(site.round):
            site.validate(state.private.model)
            return state
        backward(self.config, state, proxy := teacher(), site)
        blends = self.config.plus.blend if self.config.blend is None else self.config.blend
        judged = self.config.plus.early_stop and blends and "validation" in site.samples
        return reviewed(state, proxy, site) if judged else state


def _scale(inputs: int) -> list[Statistic[Vectors]]:
    return [
        Statistic("pool", (), "at first, its number of rows", lambda vectors, _: len(vectors.inputs)),
        Statistic("moments", (3, inputs), "each input's count, sum and sum of squares", lambda own, _: own.moments()),
    ]


def _step(outputs: int, inputs: int) -> list[Statistic["_ADMMState"]]:
    fits = tuple(no_weights(outputs, inputs).shape)
    return [
        Statistic("rows", (), "then in each round, its number of rows", lambda agreed, _: agreed.rows),
        Statistic("lacking", (inputs + 1,), "that number for each input that it lacks", _ADMMState.lacking),
        Statistic("losses", (fits[1],), f"{fits[1]} summed losses", _ADMMState.losses),
        Statistic("weights", fits, f"{fits[0] * fits[1]} linear models", _ADMMState.next_part, dtype=torch.float32),
    ]


def _pull(task: Task, totals: Tensors) -> Tensor:
    """ρ for the whole pool, of which a site has its share. ADMM is quickest near the geometric mean of λ and N."""
    return (_PULL * task.curvature * (PENALTIES * totals["pool"].clamp(min=1).float()).sqrt()).reshape(-1, 1, 1)


def agreed_weights(task: Task, totals: Tensors) -> Tensor:
    rows = totals["rows"] - totals.get("lacking", 0)  # a run that release 0.2 began has no such total
    pull, present = _pull(task, totals), (rows.clamp(min=0) / totals["pool"].clamp(min=1)).float()
    return pull * totals["weights"] / (PENALTIES.reshape(-1, 1, 1) + pull * present)


def totals_for(task: Task, published: Tensors) -> Tensors:
    """Totals that come to a published proxy, in every fit and at every penalty."""
    known = published["scale"].isfinite()  # under ε, the noise may have hidden a column's scale
    centre, scale, one = (
        published["centre"].double(),
        published["scale"].double().where(known, 1),
        torch.ones(()).double(),
    )
    moments = torch.stack([torch.ones_like(centre), centre, scale**2 + centre**2])
    totals = {"moments": moments, "pool": one, "rows": one, "losses": torch.ones(len(PENALTIES), dtype=torch.float64)}
    weights = torch.cat([published["1.weight"] * known, published["1.bias"][:, None] / BIAS_INPUT], 1)
    totals["lacking"] = torch.zeros(len(centre) + 1, dtype=torch.float64)
    ones = torch.ones_like(no_weights(len(weights), len(centre)))
    return totals | {"weights": weights / agreed_weights(task, totals | {"weights": ones})}


@dataclass(frozen=True)
class _ADMMState:
    """What the totals come to at one site."""

    totals: Tensors
    state: State
    site: SiteRound
    #: The key of its intercepts in the state.
    kept_as: str = "intercepts"

    @property
    def shared(self) -> "_ADMMState":
        """As far as the site lets its rows into its update. Were `self` cached, the cycle would keep those rows."""
        return self._exposed if self.site.exposed else self

    @cached_property
    def _exposed(self) -> "_ADMMState":
        site = replace(self.site, vectors=self.site.vectors().without_small_cells, exposed=False)
        return replace(self, site=site, kept_as="shared-intercepts")

    def without_small_cells(self, smallest: int) -> "_ADMMState":
        return self.shared

    @cached_property
    def fits(self) -> LinearFits:
        return LinearFits(self.site.vectors().shared(), self.standard, self.site.task, self.weights.shape[2])

    @cached_property
    def standard(self) -> Standard:
        return Standard.of(self.totals["moments"])

    @cached_property
    def blend(self) -> Tensor:
        return blend_of_penalties(self.site.task, self.totals["losses"], float(self.totals["rows"]))

    @cached_property
    def weights(self) -> Tensor:
        return agreed_weights(self.site.task, self.totals)

    @cached_property
    def intercepts(self) -> Tensor:
        return self.fits.intercepts(self.weights, self.state.tensors.get(self.kept_as))

    @property
    def rows(self) -> int:
        return len(self.fits.vectors.inputs)

    @property
    def held(self) -> Tensor:
        return functional.pad(self.fits.vectors.held, (0, 1), value=True)

    def lacking(self, _: Tensors) -> Tensor:
        return self.rows * ~self.held

    def losses(self, _: Tensors) -> Tensor:
        """For classes only their differences count, and their level tells the classes' sizes."""
        losses = self.fits.held_out_losses(self.weights, self.intercepts)
        return losses - losses[-1] if self.site.task.has_classes else losses

    def next_part(self, before: Tensors) -> Tensor:
        """One step of ADMM. The site's part of the totals' weights is (w + u) times its share of the pool."""
        weights, share = self.weights, self.rows / float(self.totals["pool"].clamp(min=1))
        last = before["weights"] / share if "intercepts" in self.state.tensors else weights
        pull = share * _pull(self.site.task, self.totals)
        fitted = self.fits.minimise(weights, 2 * weights - last, pull, self.intercepts, _STEPS)
        return (share * (last + _RELAXATION * (fitted - weights))).where(self.held, 0)

    def teacher(self) -> nn.Module | None:
        """The fit that left the validation rows out, so that they still judge its pupil fairly."""
        return self.model(self.tuned(0)) if self.totals["rows"] else None

    def tuned(self, fit: int) -> Tuned:
        """That fit as a model of the site's inputs."""
        tuned = self.fits.tuned(self.weights, self.intercepts, self.blend, fit)
        weight = self.site.vectors().widened(tuned.state_dict["1.weight"])
        return tuned._replace(state_dict=tuned.state_dict | {"1.weight": weight})

    def refitted(self) -> Tuned:
        """With the columns that stay at home, and with the others making up for those that the site lacks."""
        fits = LinearFits.at_site(self.site.vectors(), self.standard, self.site.task, self.weights.shape[2])
        start = fits.widened(torch.einsum("fpoi,p->foi", self.weights, self.blend))[:, None]
        return fits.refitted(start.expand(-1, len(_REFIT_PULLS), -1, -1), _REFIT_PULLS)

    def model(self, tuned: Tuned) -> nn.Module:
        model = self.site.new_linear()
        model.load_state_dict(tuned.state_dict)
        return model
