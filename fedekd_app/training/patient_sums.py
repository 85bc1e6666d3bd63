"""A site's training and validation rows by patient, with nothing in a row that depends on any other patient."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_VALUES_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Patients:
    #: Each row's patient, numbered from 0.
    of_row: Tensor
    #: Some rows' inputs: images, features, or a table's as `Vectors` has them but with the numbers in their own units.
    inputs: Callable[[Tensor], Tensor]
    #: A regression target is in its own units for a linear proxy, and on its declared scale for a network.
    targets: Tensor

    def clipped_sum(self, of_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Each patient's mean of the rows' vectors, cut to a length of at most 1, and summed."""
        order, counts = self.of_row.argsort(stable=True), self.of_row.bincount()
        total = torch.zeros(of_rows(order[:1]).shape[1], dtype=torch.float64)
        step = max(1, _VALUES_AT_ONCE // len(total))
        for sums in self._sums(order, step, of_rows):
            means, counts = sums / counts[: len(sums), None], counts[len(sums) :]
            # A patient whose vector is not finite counts as none, since a failure would give them away.
            lengths = means.norm(dim=1, keepdim=True)
            total += (means / lengths.clamp(min=1)).where(lengths.isfinite(), 0).sum(0)
        return total

    def _sums(self, order: Tensor, step: int, of_rows: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """Of whole patients, in their order, a few at a time."""
        unfinished, patient = torch.zeros(0), -1
        for rows in order.split(step):
            vectors, own = of_rows(rows).double().cpu(), self.of_row[rows]
            sums = vectors.new_zeros(int(own[-1] - own[0]) + 1, vectors.shape[1]).index_add_(0, own - own[0], vectors)
            if own[0] == patient:
                sums[:1] += unfinished
            elif len(unfinished):
                yield unfinished
            yield sums[:-1]
            unfinished, patient = sums[-1:], int(own[-1])
        yield unfinished
