"""Whether a network is worth training on, beside a linear proxy that the blend will trust more."""

from dataclasses import replace

import torch
from torch import nn

from fedekd_app.methods.interface import SiteRound, State
from fedekd_app.training.samples import outputs_on

#: The network's share of a blend with its teacher.
_SHARES = torch.tensor([0, 0.125, 0.25, 0.5, 1])[:, None, None]
#: In log-likelihood. The blend's odds against the networks are longer than this can overturn.
_LEAST_GAIN = 2.0


def reviewed(state: State, teacher: nn.Module | None, site: SiteRound) -> State:
    """This turn was the network's last if it would earn no place in the blend even by improving as fast to the end."""
    network = site.engine.frozen(state.private.model)
    proxy = network if teacher is None else site.engine.frozen(teacher)
    outputs, targets = outputs_on(site.validation, lambda inputs: torch.stack([proxy(inputs), network(inputs)], 1))
    taught, own = outputs.float().cpu().unbind(1)
    blends = torch.lerp(taught, own, _SHARES)
    evidence = site.task.evidence(site.task.summed_losses(blends, targets.cpu()), len(targets)).tolist()
    if teacher is not None and state.evidence is not None:
        to_come = (site.rounds + 1 - site.round) * max(evidence[-1] - state.evidence, 0)
        if max(evidence) - evidence[0] + to_come < _LEAST_GAIN:
            state = replace(state, last_turn=site.round)
    return replace(state, evidence=evidence[-1])
