"""Which counts of a table by site may be shown, given that its totals are known both ways (Cox, 1980)."""

import torch
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL


def hidden_totals(counts: Tensor) -> Tensor:
    """Each small count, and then the next smallest until those hidden are several and add up to no small count."""
    hidden = (counts > 0) & (counts < SMALLEST_CELL)
    for cell in counts.argsort(stable=True):
        if hidden.any() and counts[cell] and (hidden.sum() < 2 or counts[hidden].sum() < SMALLEST_CELL):
            hidden[cell] = True
    return hidden


def hidden_sizes(sizes: Tensor, small: Tensor) -> Tensor:
    """Each small site, and the smallest of the others, so that the total less the rest does not count them."""
    hidden = small.clone()
    if small.any():
        hidden[sizes.where(~small, torch.inf).argmin()] = True
    return hidden


def hidden_cells(risky: Tensor, ample: Tensor, counts: Tensor, sizes: Tensor, sites: Tensor) -> Tensor:
    """Sites × cells: a rectangle around all that are `risky`, since no sum of its sides singles one of them out.

    It takes in these `sites`, and an `ample` cell for each of its rows and columns where there is one, so that what a
    total leaves over is not small. `counts` are the cells' totals, and `sizes` the sites'.
    """
    sites, cells = sites | risky.any(1), risky.any(0)
    while _widened(sites, ample[:, cells], sizes) or _widened(cells, ample[sites].T, counts):
        pass
    return sites[:, None] & cells


def _widened(chosen: Tensor, cover: Tensor, cost: Tensor) -> bool:
    """Chooses one more row of `cover`, if some column has none that covers it and could have."""
    useful = cover[:, ~cover[chosen].any(0)].sum(1)
    if not useful.any():
        return False
    chosen[cost.where(useful == useful.max(), torch.inf).argmin()] = True
    return True
