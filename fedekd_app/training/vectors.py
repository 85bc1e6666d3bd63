"""A site's labelled rows as vectors, and the scale that sites agree on for them by sums."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.config.holdings import Holdings
from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.training.small_cells import merged, merged_if_few

_NO_SCALE = 1e200  # a column that the site's training rows lack has a larger one
_ROUNDING = 1e-15  # of a mean square


class Standard(NamedTuple):
    """Each column's centre and scale, in its own units."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, moments: Tensor) -> "Standard":
        mean, square = moments[1:] / moments[0].clamp(min=1)
        variance = square - mean**2
        return cls(mean, variance.where(variance > _ROUNDING * square.abs(), 1.0).sqrt())


@dataclass(frozen=True)
class Vectors:
    """The training rows, and then the validation rows."""

    #: As models see them: an encoder's features, or a table's numbers, their missing flags, and its categories.
    inputs: Tensor
    targets: Tensor
    #: The inner fold that holds each row out. The validation rows are fold 0.
    folds: Tensor
    #: The centre and scale that this site gave each of the numbers, and the scale that it gave a regression target.
    units: Tensor
    target_scale: float = 1.0
    #: How many one-hot columns each categorical column has.
    levels: tuple[int, ...] = ()
    holdings: Holdings = field(default_factory=Holdings)

    @property
    def numeric(self) -> int:
        return len(self.units)

    def of(self, columns: Collection[str]) -> Tensor:
        """Whether each input belongs to one of these columns."""
        chosen = torch.zeros(self.inputs.shape[1], dtype=torch.bool)
        chosen[self.holdings.places(columns)] = True
        return chosen

    @property
    def held(self) -> Tensor:
        """Whether the site has each input. One that it lacks, a missing flag too, is 0 on every scale."""
        return ~self.of(self.holdings.lacks)

    @property
    def home(self) -> Tensor:
        """Whether each input is one that the site has, and that goes into no sum."""
        return self.of(self.holdings.home)

    def shared(self) -> "Vectors":
        """In the federation's layout, with 0 for all that the site lacks or keeps at home. Every sum starts here."""
        holdings = self.holdings
        if len(holdings.summed) == len(holdings.columns):
            return self
        kept = [name not in holdings.own for name in holdings.columns]
        return replace(
            self,
            inputs=self.inputs.where(self.of(holdings.summed), 0)[:, holdings.federation_places],
            units=self.units[kept[: self.numeric]],
            levels=tuple(compress(self.levels, kept[self.numeric :])),
            holdings=holdings.shared(),
        )

    def alone(self) -> "Vectors":
        return replace(self, holdings=self.holdings.alone())

    def widened(self, values: Tensor, rest: Tensor | float = 0.0) -> Tensor:
        """From the federation's layout to the site's, along the last axis, with `rest` where the site sums nothing."""
        summed = self.held & ~self.home
        wide = values.new_zeros(*values.shape[:-1], len(summed))
        wide[..., ~self.of(self.holdings.own)] = values
        return wide.where(summed, rest)

    def standard(self, agreed: Standard) -> Standard:
        """For all the site's inputs: the federation's scale, and its own for what stays at home."""
        return Standard(*map(self.widened, agreed, Standard.of(self.moments())))

    def moments(self) -> Tensor:
        """Each column's count, sum and sum of squares, over its known values and in its own units."""
        own, known = self._own(), self._known(self.inputs).double()
        counts, sums, squares = known.sum(0), self.inputs.double().sum(0), self.inputs.double().square().sum(0)
        sums, squares = own.scale * sums, own.scale**2 * squares
        moments = torch.stack(
            [counts, sums + counts * own.centre, squares + 2 * own.centre * sums + counts * own.centre**2]
        )
        moments[2, self.numeric :] = 0  # an encoder's features, and ones and zeros, already share a scale
        return moments * (counts >= SMALLEST_CELL) * (own.scale > 0)

    def without_small_cells(self, smallest: int = SMALLEST_CELL) -> "Vectors":
        """Where only a few rows have a class, category or value, or lack a number, they take the commonest instead."""
        inputs, numeric, first_category = self.inputs.clone(), self.numeric, self.inputs.shape[1] - sum(self.levels)
        for values, missing in zip(inputs.T[:numeric], inputs.T[numeric : 2 * numeric], strict=True):
            known = missing == 0
            missing[:] = merged(missing, smallest)
            values[:] = values.where(known, values[known].median()).where(missing == 0, 0)
            values[missing == 0] = merged_if_few(values[missing == 0], smallest)
        for feature in inputs.T[2 * numeric : first_category]:
            feature[:] = merged_if_few(feature, smallest)
        for column in inputs[:, first_category:].split(list(self.levels), 1):
            column[:] = functional.one_hot(merged(column.argmax(1), smallest), column.shape[1]) * column.any(1, True)
        columns = self.targets.reshape(len(inputs), -1).T
        merge = merged_if_few if columns.is_floating_point() else merged
        targets = torch.stack([merge(one, smallest) for one in columns], 1)
        return replace(self, inputs=inputs, targets=targets.reshape(self.targets.shape))

    def on(self, standard: Standard, inputs: Tensor) -> Tensor:
        """Some of this site's inputs on that scale, with a missing number at its centre."""
        stretch, shift = self.towards(standard)
        return inputs * stretch + shift * self._known(inputs)

    def as_own(self, standard: Standard, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give, on the site's own inputs, what these give on that scale."""
        stretch, shift = self.towards(standard)
        own, count = weight * stretch, self.numeric
        own[:, count : 2 * count] -= (weight * shift)[:, :count]
        return own / self.target_scale, (bias + weight @ shift) / self.target_scale

    def _own(self) -> Standard:
        centre, scale = torch.zeros(2, self.inputs.shape[1], dtype=torch.float64)
        centre[: self.numeric], scale[: self.numeric], scale[self.numeric :] = *self.units.T, 1.0
        return Standard(centre, scale.where((scale < _NO_SCALE) & self.held, 0.0))

    def towards(self, standard: Standard) -> tuple[Tensor, Tensor]:
        """What stretches and then shifts each known input onto that scale."""
        own = self._own()
        shift = (own.centre - standard.centre) / standard.scale * (own.scale > 0)
        return (own.scale / standard.scale).float(), shift.float()

    def _known(self, inputs: Tensor) -> Tensor:
        known = torch.ones_like(inputs, dtype=torch.bool)
        known[:, : self.numeric] = inputs[:, self.numeric : 2 * self.numeric] == 0
        return known
