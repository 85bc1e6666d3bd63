"""A site's labelled rows as vectors, and the scale that sites agree on for them by sums."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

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

    @property
    def numeric(self) -> int:
        return len(self.units)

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
        stretch, shift = self._towards(standard)
        return inputs * stretch + shift * self._known(inputs)

    def as_own(self, standard: Standard, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give, on the site's own inputs, what these give on that scale."""
        stretch, shift = self._towards(standard)
        own, count = weight * stretch, self.numeric
        own[:, count : 2 * count] -= (weight * shift)[:, :count]
        return own / self.target_scale, (bias + weight @ shift) / self.target_scale

    def _own(self) -> Standard:
        centre, scale = torch.zeros(2, self.inputs.shape[1], dtype=torch.float64)
        centre[: self.numeric], scale[: self.numeric], scale[self.numeric :] = *self.units.T, 1.0
        return Standard(centre, scale.where(scale < _NO_SCALE, 0.0))

    def _towards(self, standard: Standard) -> tuple[Tensor, Tensor]:
        own = self._own()
        shift = (own.centre - standard.centre) / standard.scale * (own.scale > 0)
        return (own.scale / standard.scale).float(), shift.float()

    def _known(self, inputs: Tensor) -> Tensor:
        known = torch.ones_like(inputs, dtype=torch.bool)
        known[:, : self.numeric] = inputs[:, self.numeric : 2 * self.numeric] == 0
        return known
