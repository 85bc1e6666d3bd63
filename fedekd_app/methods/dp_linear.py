"""FedeKD under ε, on a table or an encoder's features. Each round, a site sends one clipped sum over its patients.

The first sums settle the scale and the centre, and the rest are a linear proxy's gradients. A broadcast holds what
has been agreed so far, and an update holds the sum that bears on it, under the same key.
"""

import logging
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedekd_app.config.plan import TaskTable
from fedekd_app.config.sections import Personalize
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.backward import backward
from fedekd_app.methods.dp_network import DPConfig, summed, unfailing
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.methods.statistics.statistic import Statistic
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task
from fedekd_app.training.linear import BIAS_INPUT, FOLDS, PENALTIES, LinearFits, Tuned
from fedekd_app.training.vectors import Standard

#: A number of undeclared scale is counted under the nearest of these, which are √2 apart.
_POWERS = 2 ** (torch.arange(-24, 57, dtype=torch.float64) / 2)
_BINS = torch.cat([-_POWERS.flip(0), torch.zeros(1), _POWERS])
_BELIEVED = 4.5  # a count, in deviations of the noise
#: A column is narrow if its deviation is under this share of its size, as it is when it fills only one or two bins.
_NARROW = 0.21
_NARROW_ROUNDS, _FEWEST_ROUNDS_FOR_NARROW = 2, 10
_REACH = 2.0  # in the first deviations: about half a bin
_MEDIAN_OF_NOISE = 0.6745
_DEVIATION_A_DISTANCE = math.sqrt(math.pi / 2)  # of a normal distribution, to its mean distance from the centre
_ROUNDS_A_CENTRING = 15
_COUNT = 0.3  # a patient's count and length, beside a centred row whose length is about 1
_BIAS = 0.5
_RATE, _MOMENTUM = 3.0, 0.8
_OUTPUT_NOISE = 0.5  # the most that all the rounds' noise should add to an output
#: A site's refit starts from this multiple of the noisy proxy, and is pulled towards it this hard.
_TRUST, _PULLS = torch.cartesian_prod(torch.tensor([0, 0.5, 1, 1.5]), PENALTIES[1::2]).T


class DPLinearConfig(DPConfig):
    task: Annotated[TaskTable, Key("task")]
    rounds: Annotated[int, Key("rounds")]

    @property
    def undeclared(self) -> dict[str, int]:
        """The place of each number that has no declared scale. The target comes after the inputs."""
        places = {name: place for place, name in enumerate(self.task.numeric)}
        places |= {self.task.target_name: -1} if self.task.scaled else {}
        return {name: place for name, place in places.items() if name not in self.task.scale}

    def stage(self, agreed: Tensors) -> str:
        if _narrow(agreed).any():
            return "narrow"
        done = int(agreed["sums"]) - bool(self.undeclared)
        return "scale" if done < 0 else "centre" if done < max(1, self.rounds // _ROUNDS_A_CENTRING) else "weights"


def _narrow(agreed: Tensors) -> Tensor:
    """Which columns await a closer look. In a broadcast, a histogram's first bin counts the rounds left of that."""
    return agreed["histograms"][:, 0] > 0


class DPLinearMethod(Method[DPLinearConfig]):
    Config = DPLinearConfig

    def payload(self) -> PayloadSpec:
        return PayloadSpec.summing(list(self._statistics(0).values()))

    def personalization(self) -> Personalize:
        return Personalize(blend=self.config.blend, linear=self.config.blend)

    def first_broadcast(self, weights: Tensors) -> Tensors:
        task, (outputs, inputs) = self.config.task, weights["1.weight"].shape
        centre, stretch = torch.zeros(inputs + 1), torch.ones(inputs + 1)
        for place, name in (*enumerate(task.numeric), (-1, task.target_name)):
            if name in task.scale:
                centre[place], stretch[place] = task.scale[name][0], 1 / task.scale[name][1]
        return {
            "sums": torch.zeros(()),
            "histograms": torch.zeros(max(1, len(self.config.undeclared)), len(_BINS)),
            "centre": centre,
            "stretch": stretch,
            "radius": torch.tensor(float(len(task.columns) or inputs)).sqrt(),
            "patients": torch.zeros(()),
            "weights": torch.zeros(outputs, inputs + task.pieces),
        }

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        noisy = _Noisy(self.config, broadcast, site)
        with unfailing(state, site):
            backward(self.config, state, noisy.teacher(), site)
        due = self._statistics(len(broadcast["centre"]) - 1)[self.config.stage(broadcast)]
        total = due.at(noisy, broadcast, exposed=site.exposed)
        update = {key: torch.zeros_like(value) for key, value in broadcast.items()}
        if due.name == "centre":
            update["radius"], update["patients"], total = total[-2], total[-1], functional.pad(total[:-2], (0, 1))
        return state, update | {due.name: total}

    def _statistics(self, inputs: int) -> dict[str, Statistic[Any]]:
        """By stage. Each patient's part is clipped, and the noise hides small cells."""
        clipped = partial(Statistic, bound=1.0, smallest_cell=0, dtype=torch.float32)
        task, bins = self.config.task, (max(1, len(self.config.undeclared)), len(_BINS))
        gradient = "then gradients. Each is a sum over its patients, with each one's part clipped, and noise"
        return {
            "scale": clipped("histograms", bins, "at first, histograms of unscaled numbers", _Noisy.histograms),
            "narrow": clipped("histograms", bins, "narrow numbers' distances from their centres", _Noisy.distances),
            "centre": clipped("centre", (inputs + 2,), "the inputs' offsets from their centres", _Noisy.offsets),
            "weights": clipped("weights", (task.outputs, inputs + task.pieces), gradient, _Noisy.gradient),
        }

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        agreed, total, stage = payloads.sent, summed(payloads), self.config.stage(payloads.sent)
        # Most bins are empty, and once the scales are settled all are. So they show the noise, whoever added it.
        noise = float(total["histograms"].abs().median()) / _MEDIAN_OF_NOISE
        if not agreed["sums"]:  # a run that release 0.2 began keeps its plain momentum
            state = {"restarts": torch.ones(())}
        if stage == "narrow":
            return state, agreed | self._narrowed(agreed, total["histograms"], noise)
        if stage == "scale":
            changed = self._scaled(agreed, total["histograms"], noise)
        elif stage == "centre":
            changed = _centred(agreed, total, noise)
        else:
            # The noisier the sums, the shorter the steps: stopping early is what keeps the noise out.
            most = _OUTPUT_NOISE * (1 - _MOMENTUM) / max(noise * self.config.rounds**0.5, 1e-9)
            rate = min(_RATE / self.config.task.curvature / float(agreed["patients"]), most)
            velocity = state.get("velocity", torch.zeros(()))
            # Momentum that runs uphill beyond doubt is dropped (O'Donoghue and Candès, 2015).
            if state.get("restarts") and (velocity * total["weights"]).sum() > _BELIEVED * noise * velocity.norm():
                velocity = torch.zeros(())
            state = state | {"velocity": _MOMENTUM * velocity - rate * total["weights"]}
            changed = {"weights": agreed["weights"] + state["velocity"]}
        return state, agreed | changed | {"sums": agreed["sums"] + 1}

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        noisy = _Noisy(self.config, broadcast, site)
        unsummed = site.vectors().holdings.shared().lacks
        hidden = [name for name, place in self.config.undeclared.items() if not broadcast["stretch"][place]]
        if hidden := [name for name in hidden if name not in unsummed]:
            logging.getLogger("fedekd.site").warning(
                "the noise hid the scale of %s, so the proxy went without: declare it in task.scale", ", ".join(hidden)
            )
        backward(self.config, state, noisy.teacher(), site)
        refitted = noisy.refitted()
        proxy = Member(noisy.model(refitted), 0.0, held_out=refitted.held_out)
        return {"private": Member(state.private.model), "proxy": proxy}

    def published(self, broadcast: Tensors) -> Tensors:
        weights = _on_the_standard(broadcast, self.config.task)
        linear = {"1.weight": weights[:, :-1].contiguous(), "1.bias": BIAS_INPUT * weights[:, -1]}
        return linear | _standard(broadcast)._asdict()

    def _scaled(self, agreed: Tensors, histograms: Tensor, noise: float) -> Tensors:
        counts = histograms.double().where(histograms > _BELIEVED * noise, 0)
        shares = functional.normalize(counts, 1, 1)
        means, squares = shares @ _BINS, shares @ _BINS**2
        deviations = (1.01 * squares - means**2).sqrt()  # the hundredth is the spread within a bin
        places = list(self.config.undeclared.values())
        centre, stretch = agreed["centre"].clone(), agreed["stretch"].clone()
        centre[places], stretch[places] = means.float(), (1 / deviations).where(deviations > 0, 0).float()
        left = torch.zeros_like(histograms)
        if self.config.rounds >= _FEWEST_ROUNDS_FOR_NARROW:
            left[deviations < _NARROW * means.abs(), 0] = _NARROW_ROUNDS
        return {"centre": centre, "stretch": stretch, "histograms": left}

    def _narrowed(self, agreed: Tensors, histograms: Tensor, noise: float) -> Tensors:
        """The centre first, and in the last round the spread about it, which is never put below the noise."""
        narrow, left = _narrow(agreed), (agreed["histograms"] - 1).clamp(min=0)
        places = torch.tensor(list(self.config.undeclared.values()))[narrow]
        offsets, distances, counts = histograms[narrow, :3].T
        counts = counts.clamp(min=max(_BELIEVED * noise, _COUNT))
        centre, stretch = agreed["centre"].clone(), agreed["stretch"].clone()
        centre[places] += (offsets / counts).clamp(-_REACH, _REACH) / stretch[places]
        if not left.any():
            stretch[places] /= (_DEVIATION_A_DISTANCE * distances.clamp(min=2 * noise) / counts).clamp(min=1e-3)
        return {"centre": centre, "stretch": stretch, "histograms": left}


def _centred(agreed: Tensors, total: Tensors, noise: float) -> Tensors:
    """The centre moves by as much of the mean offset as stands above the noise."""
    count = total["patients"].clamp(min=max(3 * noise, _COUNT))
    offset, length = _COUNT * total["centre"][:-1] / count, (total["radius"] / count).clamp(0, 1.5)
    signal = (offset.square().sum() - len(offset) * (_COUNT * noise / count) ** 2).clamp(min=0)
    step = agreed["radius"] * offset * signal / offset.square().sum().clamp(min=1e-12)
    stretch = agreed["stretch"][:-1]
    return {
        "centre": agreed["centre"] + functional.pad((step / stretch).where(stretch > 0, 0), (0, 1)),
        "radius": agreed["radius"] * (length**2 - signal).clamp(min=0.1).sqrt(),
        "patients": count / _COUNT,
    }


def _standard(agreed: Tensors) -> Standard:
    return Standard(agreed["centre"][:-1].double(), 1 / agreed["stretch"][:-1].double())


def _on_the_standard(agreed: Tensors, task: Task) -> Tensor:
    """The weights as `LinearFits` takes them."""
    weights, stretch = agreed["weights"], agreed["stretch"][-1]
    units = (1 / float(stretch) if stretch else 0) if task.scaled else 1
    bias = weights[:, -1:] * (0 if task.has_baseline else _BIAS)  # a site fits its own baseline, on its exact data
    return units * torch.cat([weights[:, : -task.pieces] / agreed["radius"], bias / BIAS_INPUT], 1)


@dataclass(frozen=True)
class _Noisy:
    """What has been agreed, at one site. The sums see only `Patients`, and the site's own fits see exact data."""

    config: DPLinearConfig
    agreed: Tensors
    site: SiteRound

    def histograms(self, _: Tensors) -> Tensor:
        patients, places = self.site.patients(), list(self.config.undeclared.values())

        def counted(rows: Tensor) -> Tensor:
            values = self._numbers(rows)
            bins = torch.bucketize(values[:, places].contiguous(), (_BINS[1:] + _BINS[:-1]) / 2)
            known = ~values[:, places, None].isnan()
            return (functional.one_hot(bins, len(_BINS)) * known).flatten(1) / math.sqrt(len(places))

        return patients.clipped_sum(counted).reshape(len(places), -1)

    def distances(self, _: Tensors) -> Tensor:
        """In each narrow column's first three bins: the offset from its centre, the distance from it, and the count."""
        agreed, narrow = self.agreed, _narrow(self.agreed)
        places = torch.tensor(list(self.config.undeclared.values()))[narrow]

        def measured(rows: Tensor) -> Tensor:
            offsets = ((self._numbers(rows) - agreed["centre"]) * agreed["stretch"])[:, places].clamp(-_REACH, _REACH)
            parts = torch.stack([offsets, offsets.abs(), offsets * 0 + 1], 2).nan_to_num()
            return parts.flatten(1) / _REACH / math.sqrt(len(places))

        histograms = torch.zeros_like(agreed["histograms"])
        histograms[narrow, :3] = self.site.patients().clipped_sum(measured).reshape(-1, 3).float()
        return histograms

    def offsets(self, _: Tensors) -> Tensor:
        def measured(rows: Tensor) -> Tensor:
            inputs = self._inputs(rows)
            return torch.cat([inputs, _COUNT * inputs.norm(dim=1, keepdim=True), inputs[:, :1] * 0 + _COUNT], 1)

        return self.site.patients().clipped_sum(measured)

    def gradient(self, _: Tensors) -> Tensor:
        patients, agreed = self.site.patients(), self.agreed

        def gradients(rows: Tensor) -> Tensor:
            inputs, targets = self._inputs(rows), patients.targets[rows]
            if self.config.task.scaled:
                targets = ((targets - agreed["centre"][-1]) * agreed["stretch"][-1]).float()
            weights, biases = agreed["weights"].tensor_split([inputs.shape[1]], dim=1)
            outputs = (weights @ inputs.T)[:, None] + _BIAS * biases[:, :, None]
            slopes = self.site.task.lone_slope(outputs, targets).permute(2, 0, 1)
            return torch.cat([slopes.sum(2, True) * inputs[:, None], _BIAS * slopes], 2).flatten(1)

        return patients.clipped_sum(gradients).reshape(agreed["weights"].shape)

    def teacher(self) -> nn.Module | None:
        return self.model(self.as_it_is()) if self.agreed["weights"].any() else None

    def as_it_is(self) -> Tuned:
        """With the site's own intercept."""
        weights = self._weights(torch.ones(1))
        return self._fits.tuned(weights, self._intercepts(weights), torch.ones(1), 0)

    def refitted(self) -> Tuned:
        return self._fits.refitted(self._weights(_TRUST), _PULLS)

    def model(self, tuned: Tuned) -> nn.Module:
        model = self.site.new_linear()
        model.load_state_dict(tuned.state_dict)
        return model

    def _numbers(self, rows: Tensor) -> Tensor:
        """In their own units: the inputs, and then a regression target or else 0."""
        patients = self.site.patients()
        values = functional.pad(patients.inputs(rows).double(), (0, 1))
        if self.config.task.scaled:
            values[:, -1] = patients.targets[rows]
        return values

    def _inputs(self, rows: Tensor) -> Tensor:
        """A missing number is at the centre."""
        values, agreed = self.site.patients().inputs(rows), self.agreed
        return (
            ((values - agreed["centre"][:-1]) * agreed["stretch"][:-1] / agreed["radius"])
            .where(~values.isnan(), 0)
            .float()
        )

    def _weights(self, multiples: Tensor) -> Tensor:
        weights = multiples[:, None, None] * self._fits.widened(_on_the_standard(self.agreed, self.config.task))
        return weights.expand(FOLDS + 1, -1, -1, -1)

    def _intercepts(self, weights: Tensor) -> Tensor:
        return self._fits.intercepts(weights, self._fits.intercepts(weights, None))

    @cached_property
    def _fits(self) -> LinearFits:
        return LinearFits.at_site(
            self.site.vectors(), _standard(self.agreed), self.site.task, len(self.agreed["weights"])
        )
