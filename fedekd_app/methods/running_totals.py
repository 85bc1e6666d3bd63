"""The server keeps totals, and a site sends the change in its part. One that misses a round counts as it last stood."""

from collections.abc import Sequence
from dataclasses import replace
from random import SystemRandom

import torch

from fedekd_app.methods.interface import State
from fedekd_app.storage.tensorfile import Tensors, nest

_SECRET_SHARE = (0.25, 0.75)


def changed(state: State, before: Tensors, now: Tensors, round: int, *, masked: bool) -> tuple[State, Tensors]:
    """The state with the site's new part under "own", and the change to send."""
    own, kept = {key: now.get(key, part) for key, part in before.items()}, {}
    if masked:
        kept["round"] = torch.tensor(round)
        if state.tensors.get("round", 0) < round - 1:
            # After a lost round it would send the same change again, and the two sums could be subtracted.
            share = SystemRandom().uniform(*_SECRET_SHARE)
            own = {key: before[key].lerp(own[key], share) for key in own}
    return replace(state, tensors=nest({"own": own}) | kept), {key: own[key] - before[key] for key in own}


def added(totals: Tensors, changes: Sequence[Tensors]) -> Tensors:
    return {key: total + sum(change[key] for change in changes) for key, total in totals.items()}
