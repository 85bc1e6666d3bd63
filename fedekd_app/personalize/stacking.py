"""A blend's weights and its calibration.

Each is a posterior mean over a grid, not the best point. A few validation samples then move it a little,
and many move it a lot.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from fedekd_app.personalize.evidence import TEMPERATURES, Scorer

_MOST_STEPS = 10
_MOST_POINTS = 300
_OUTPUTS_AT_ONCE = 2**21
_LONG_ODDS = 9
_ROWS_FOR_EVEN_ODDS = 250
_TILTS = torch.arange(6) / 4

#: Which members may turn out to be the ones of use, and the odds.
Teams = list[tuple[Sequence[str], float]]


def blend_weights(
    scorer: Scorer, roles: Sequence[str], outputs: Tensor, targets: Tensor, teams: Teams | None = None
) -> list[float]:
    """Weights for samples × members × outputs."""
    grid, steps = _simplex(len(roles))
    parts = grid.split(1 + _OUTPUTS_AT_ONCE // outputs[:, 0].numel())
    evidence = torch.cat([scorer.marginal(torch.einsum("smo,gm->gso", outputs, part), targets) for part in parts])
    prior = _prior(roles, teams or _teams(roles), grid, steps)
    return ((prior.log() + evidence).softmax(0).float() @ grid).tolist()


@cache
def _simplex(members: int) -> tuple[Tensor, int]:
    """All ways to share out a whole in equal steps, and how many steps. More members get longer ones."""
    steps = max(n for n in range(1, _MOST_STEPS + 1) if n == 1 or math.comb(n + members - 1, n) <= _MOST_POINTS)
    takers = torch.tensor(list(itertools.combinations_with_replacement(range(members), steps)))
    return torch.eye(members)[takers].sum(1) / steps, steps


def _prior(roles: Sequence[str], teams: Teams, grid: Tensor, steps: int) -> Tensor:
    """A few dozen samples could never rid a blend of a harmful member, were it not given odds of being of no use."""
    # Within a team, a Dirichlet density that gives the proxy twice the weight of another member.
    densities = (grid + 0.5 / steps) ** torch.tensor([3 if role == "proxy" else 1 for role in roles])
    prior = torch.zeros(len(grid))
    for members, odds in {tuple(role in team for role in roles): odds for team, odds in teams}.items():
        if (team := torch.tensor(members)).any():
            density = densities[:, team].prod(1) * (grid[:, ~team].sum(1) == 0)
            prior += odds * density / density.sum()
    return prior


def _teams(roles: Sequence[str]) -> Teams:
    if "linear" not in roles:
        return [(roles, 1), (["private", "twin"], 1), (["twin"], 1)]
    return network_teams(roles, 1)


def cross_validated_teams(roles: Sequence[str], rows: int, doubt: float) -> Teams:
    """The proxy has seen this site's rows, and all the others. Trees and estimators need many rows to be of use."""
    flexible = [role for role in roles if role not in ("proxy", "linear")]
    teams = [roles, *([role] for role in flexible), *(["proxy", role] for role in flexible)]
    odds = min((rows / _ROWS_FOR_EVEN_ODDS) ** 2, _LONG_ODDS)
    return [
        *((team, odds) for team in teams),
        (["proxy", "linear"], 1),
        (["linear"], 1),
        (["proxy"], _LONG_ODDS * doubt),
    ]


def network_teams(roles: Sequence[str], doubt: float) -> Teams:
    """Only the cross-validated members, as "linear", are fitted again on all rows, so networks must earn a place."""
    return [(roles, 1), (["linear"], _LONG_ODDS * doubt)]


def fit_temperature(scorer: Scorer, outputs: Tensor, targets: Tensor) -> float:
    posterior = scorer.evidence(torch.stack([outputs / one for one in TEMPERATURES]), targets).softmax(0)
    return float((posterior @ torch.tensor(TEMPERATURES).log()).exp())


def fit_tilt(scorer: Scorer, outputs: Tensor, targets: Tensor) -> float:
    """With no rare sample to judge by, the whole adjustment is right for calibrated probabilities."""
    if len(targets.nan_to_num().unique()) < 2:
        return 1.0
    adjustment = scorer.adjustment(outputs.shape[1])
    evidence = torch.stack([scorer.by_metric(outputs + tilt * adjustment, targets) for tilt in _TILTS])
    return float(evidence.softmax(0).float() @ _TILTS)
