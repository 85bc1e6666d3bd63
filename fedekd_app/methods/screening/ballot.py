"""A site's coarse votes on what its data are like. Every site counts alike, so that no few can bend their sum far."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Task

#: An image is seen as a grey thumbnail of this side, and an encoder's features are averaged down to this many.
SIDE, FEATURES = 8, 256
#: A number's size is told in steps of a quarter of a doubling, from 2⁻¹⁴ to 2²⁶.
STEPS, STEPS_A_DOUBLING, STEP_OF_ONE = 160, 4, 56
FEWEST_VALUES = 10
IN_WORDS = (
    "coarse votes: each number's size and spread to within a fifth, each level's share in tenths, whether each "
    "input rises or falls with the outcome, and which parts of a thumbnail are light"
)
_MOST_CONTRASTS, _MOST_CLASSES = 300, 100
_WIDEST = 32  # steps
#: An input gets a vote beyond this z, and so by chance alone this often.
_VOTING_Z, VOTES_BY_CHANCE = 1.5, 0.134
_MOST_IMAGES = 0.75
_PLAIN, _GREY = 0.02, 0.15  # nearer than these, a cell is as light as its image, and an image is neither light nor dark


class Contrast(NamedTuple):
    """Two levels of an outcome. What tells them apart does not depend on a site's mix of labels."""

    place: int
    outcome: str
    #: Their codes, or for a measurement 0 under the site's mean and 1 above it.
    low: int
    high: int


def contrasts_of(task: Task) -> list[Contrast]:
    """A survival time is in none: follow-up differs among sound sites, and no model rests on its unit."""
    found = [
        Contrast(place, name, *pair)
        for place, (name, levels) in enumerate(task.outcomes.items())
        for pair in combinations(range(len(levels) or 2 * task.scaled), 2)
    ]
    return sorted(found, key=lambda one: one.high - one.low)[:_MOST_CONTRASTS]


def numbers_of(task: Task) -> tuple[str, ...]:
    return (*task.numeric, *[task.target_name] * task.scaled)


def blank_ballot(task: Task, *, encoded: bool) -> Tensors:
    levels, numbers = sum(map(len, task.categorical.values())), len(numbers_of(task))
    inputs = FEATURES if encoded else SIDE**2 if task.image else len(task.numeric) + levels
    shapes = {
        "sites": (),
        "sizes": (numbers, STEPS),
        "spreads": (numbers,),
        "shares": (2, levels),
        "labels": (len(task.classes) * task.exclusive,),
        "events": (2 * task.has_baseline,),
        "contrasts": (len(contrasts_of(task)),),
        "signs": (len(contrasts_of(task)), inputs),
        "light": (bool(task.image) * (1 + _classes(task)), SIDE**2 + 1),
    }
    return {key: torch.zeros(shape) for key, shape in shapes.items() if all(shape)}


def _classes(task: Task) -> int:
    return min(len(task.classes), _MOST_CLASSES) * task.exclusive


@dataclass(frozen=True)
class Portrait:
    """One row for each of a site's training and validation patients, so that its rows are independent."""

    task: Task
    #: An image's inputs are its encoder's features, or else its thumbnail.
    cohort: Cohort
    #: From 0 to 1, with one row for each image.
    thumbnails: Tensor | None = None

    @property
    def is_raw(self) -> bool:
        return bool(self.task.image) and self.cohort.numeric != FEATURES

    def ballot(self) -> Tensors:
        own = replace(self, cohort=self.cohort.without_small_cells()) if self.cohort.exposed else self
        blank = blank_ballot(self.task, encoded=bool(self.task.image) and not self.is_raw)
        if not len(own.cohort):
            return blank
        return {key: torch.as_tensor(getattr(own, f"_{key}")()).float() for key in blank}

    @cached_property
    def numbers(self) -> Tensor:
        """For each number, the steps of the tenth, the middle and the ninth tenth of its sizes, and their count.

        Zeros are left out, since they are the same in any unit. With too few values the steps are NaN.
        """
        values = self.cohort.inputs[:, : len(self.task.numeric)]
        values = torch.column_stack([values, self.cohort.targets.double()]) if self.task.scaled else values
        steps = (values.abs().where(values != 0, torch.nan).log2() * STEPS_A_DOUBLING + STEP_OF_ONE).clamp(0, STEPS - 1)
        counts, points = steps.isfinite().sum(0), steps.new_tensor([0.1, 0.5, 0.9])
        enough = counts >= max(FEWEST_VALUES, self.cohort.smallest_cell)
        return torch.column_stack([steps.nanquantile(points, 0).where(enough, torch.nan).T, counts])

    @cached_property
    def categories(self) -> list[Tensor]:
        """For each categorical column, rows × levels, with NaN where it is missing."""
        columns = zip(self.cohort.inputs.T[self.cohort.numeric :], self.task.categorical.values(), strict=True)
        return [(codes[:, None] == torch.arange(len(levels))) + 0 * codes[:, None] for codes, levels in columns]

    @cached_property
    def design(self) -> Tensor:
        """The inputs on the site's own scale, so that no unit matters, and no outlier much."""
        inputs = torch.column_stack([self.cohort.inputs[:, : self.cohort.numeric], *self.categories])
        centred = inputs - inputs.nanmean(0)
        spread = centred.square().nanmean(0).sqrt()
        varies = spread > 1e-9 * inputs.abs().nanmean(0)
        return (centred / spread * varies).nan_to_num(0, 0, 0).clamp(-3, 3).float()

    def sides(self, contrast: Contrast) -> tuple[Tensor, Tensor] | None:
        """The contrast's rows of the design, and which are at its high level. None if a level has only a few."""
        values = self.cohort.targets.reshape(len(self.cohort), -1)[:, contrast.place]
        values = values > values.mean() if self.task.scaled else values
        low, high = values == contrast.low, values == contrast.high
        if min(int(low.sum()), int(high.sum())) < self.cohort.smallest_cell:
            return None
        return self.design[low | high], high[low | high]

    @cached_property
    def light(self) -> Tensor:
        """For each image, whether each cell is lighter (1) or darker (−1) than the whole, and the whole than grey."""
        assert self.thumbnails is not None
        whole = self.thumbnails.mean(1, keepdim=True)
        parts = functional.hardshrink(self.thumbnails - whole, _PLAIN), functional.hardshrink(whole - 0.5, _GREY)
        return torch.cat(parts, 1).sign().float()

    @cached_property
    def labels(self) -> Tensor:
        return torch.bincount(self.cohort.targets.long(), minlength=len(self.task.classes)) / len(self.cohort)

    @property
    def events(self) -> Tensor:
        return self.cohort.targets[:, -1].mean()

    def _sites(self) -> int:
        return 1

    def _sizes(self) -> Tensor:
        return self.numbers[:, 1:2].round() == torch.arange(STEPS)

    def _spreads(self) -> Tensor:
        return (self.numbers[:, 2] - self.numbers[:, 0]).round().clamp(max=_WIDEST).nan_to_num()

    def _shares(self) -> Tensor:
        """In tenths, and below them 1 for each level of a column that has enough values to vote."""
        levels = torch.cat(self.categories, 1)
        enough = levels.isfinite().sum(0) >= max(FEWEST_VALUES, self.cohort.smallest_cell)
        return torch.stack([(10 * levels.nanmean(0)).round().where(enough, 0), enough])

    def _labels(self) -> Tensor:
        return (10 * self.labels).round()

    def _events(self) -> Tensor:
        """Whether clearly fewer than half the patients had the event, and whether clearly more."""
        return torch.stack([self.events < 0.4, self.events > 0.6]) & (len(self.cohort) >= FEWEST_VALUES)

    def _contrasts(self) -> list[bool]:
        return [bool(self.sides(contrast)) for contrast in contrasts_of(self.task)]

    def _signs(self) -> Tensor:
        signs = torch.zeros(len(contrasts := contrasts_of(self.task)), self.design.shape[1])
        for row, contrast in zip(signs, contrasts, strict=True):
            if sides := self.sides(contrast):
                row[:] = functional.hardshrink(correlations(*sides) * len(sides[1]) ** 0.5, _VOTING_Z).sign()
        return signs

    def _light(self) -> Tensor:
        """What most images agree on: all the site's, and then each class's."""
        groups = [self.light, *(self.light[self.cohort.targets == code] for code in range(_classes(self.task)))]
        return torch.stack(
            [
                sum(sign * ((own == sign).float().mean(0) >= _MOST_IMAGES) for sign in (1, -1))
                * torch.tensor(len(own) >= self.cohort.smallest_cell)
                for own in groups
            ]
        )


def correlations(design: Tensor, high: Tensor) -> Tensor:
    """Of each input with the outcome, and 0 for an input that does not vary."""
    centred, outcome = design - design.mean(0), high.float() - high.float().mean()
    return torch.div(outcome @ centred, outcome.norm() * centred.norm(dim=0).clamp(min=1e-2))
