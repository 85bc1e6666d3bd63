"""FedDyn (Acar et al., 2021), with its official code's weighting for sites of unequal size.

A site's drift d is part of its state, so it counts only once the server has accepted the round.
"""

from functools import cached_property

from torch import Tensor

from fedekd_app.config.settings import Plan
from fedekd_app.methods.averaging import Round, average
from fedekd_app.methods.fedavg import FedAvg
from fedekd_app.methods.fedprox import laid_out_like, squared_distance
from fedekd_app.tensorfile import Tensors


class FedDyn(FedAvg):
    @cached_property
    def anchor(self) -> Tensors:
        """α⟨d, w⟩ + (α/2) ‖w − θ‖² has the gradient of (α/2) ‖w − (θ − d)‖²."""
        turn = self.turn
        return laid_out_like(
            turn.private.model,
            {key: sent - turn.memory.get(key, 0) for key, sent in turn.received.items() if sent.is_floating_point()},
        )

    def penalty(self) -> Tensor:
        alpha = self.plan.baseline.dyn_alpha * self.turn.mean_samples / len(self.turn.train)
        return alpha / 2 * squared_distance(self.turn.private.model, self.anchor)

    def share(self) -> Tensors:
        turn, trained = self.turn, super().share()
        for key, _ in turn.private.model.named_parameters():
            turn.memory[key] = turn.memory.get(key, 0) + (trained[key].cpu() - turn.received[key])
        return trained

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        """H ← H + Σ (θ_k − θ) / K, and θ ← θ̄ + H. The model that is scored, after the last round, is θ̄."""
        mean, replied = average(round, "uniform"), len(round.updates) / round.sites
        for key in round.parameters:
            round.memory[key] = round.memory.get(key, 0) + replied * (mean[key] - round.sent[key])
        return mean if round.last else mean | {key: mean[key] + round.memory[key] for key in round.parameters}
