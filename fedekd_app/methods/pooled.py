"""A reference, not a federation: the first site trains one model on every site's data, and all score it."""

from fedekd_app.config.settings import Plan
from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Round
from fedekd_app.methods.base import Turn
from fedekd_app.methods.fedavg import FedAvg
from fedekd_app.models.wrappers import Member
from fedekd_app.tensorfile import Tensors


class Pooled(FedAvg):
    keeps_private = True

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        if turn.pooled is None:
            raise SettingsError("pooled reads every site's data, so it runs in simulation only")
        self.everyone, self.trains = turn.pooled()

    def train(self, spell: int) -> None:
        turn = self.turn
        if self.trains:
            turn.metrics["train-loss"] = turn.fit_labels(turn.private, turn.spell(spell), self.everyone)

    def predictor(self) -> dict[str, Member]:
        """For classes, the pooled prior is swapped for the site's own."""
        turn, task = self.turn, self.plan.task
        if task.regression:
            return super().predictor()
        own, pooled = (turn.task.prior(samples.targets, task.outputs) for samples in (turn.train, self.everyone))
        return {"private": Member(turn.private.model, offset=own - pooled)}

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        return round.updates[0]
