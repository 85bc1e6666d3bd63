"""How often, of two patients, the one whose event came first was given the higher risk. No pair is ever listed."""

import numpy as np


def pairs(targets: np.ndarray, risk: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, the weight of its pairs that are in the right order, and of all that can be judged.

    A pair weighs `first` of the row whose event came first, times `second` of the other. A tie in risk counts half.
    """
    levels = 2 * np.unique(targets[:, 0], return_inverse=True)[1] + (targets[:, 1] == 0)
    first = first * targets[:, 1]
    as_first = first * _lower(levels.max() - levels, risk, second)
    return np.asarray(as_first + second * _lower(levels, -risk, first))


def _lower(levels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the rows at a lower level than each: the weight of those that score lower, and of them all."""
    ranks, sums = np.unique(scores, return_inverse=True)[1], np.bincount(levels, weights)
    total = (sums.cumsum() - sums)[levels]
    below, above = (_dominated(levels, own, weights) for own in (ranks, ranks.max() - ranks))
    return np.stack([(total + below - above) / 2, total])


def _dominated(levels: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight of the rows that are lower than each in both level and rank, in n log n.

    A lower rank first differs at a bit where it has 0. Each pass counts those for one bit, among the earlier rows that
    agree on the higher bits, and then sorts by that bit, which keeps such rows together and in order.
    """
    order, found = np.lexsort((-ranks, levels)), np.zeros(len(ranks))
    for bit in reversed(range(int(ranks.max()).bit_length())):
        higher, ones = np.divmod(ranks[order] >> bit, 2)
        zeros = np.append(0, (weights[order] * (1 - ones)).cumsum())[:-1]
        starts = np.maximum.accumulate(np.arange(len(order)) * (np.diff(higher, prepend=-1) != 0))
        found[order] += ones * (zeros - zeros[starts])
        order = np.concatenate([order[ones == 0], order[ones == 1]])
    return found
