"""FedAvg (McMahan et al., 2017). The whole model travels."""

from torch import Tensor

from fedekd_app.methods.base import Method
from fedekd_app.tensorfile import Tensors
from fedekd_app.training.loop import Learner, fit
from fedekd_app.training.samples import Batch


class FedAvg(Method):
    shares = "model"
    keeps_private = False

    def learn(self) -> None:
        self.turn.private.model.load_state_dict(self.turn.received)
        # Nothing trains after the last average, so round 1 takes two of the R + 1 spells.
        if self.turn.round == 1:
            self.train(0)

    def share(self) -> Tensors:
        self.train(self.turn.round)
        return self.turn.private.model.state_dict()

    def penalty(self) -> Tensor | float:
        return 0.0

    def train(self, spell: int) -> None:
        turn, training = self.turn, self.plan.train
        training = training.model_copy(update={"lr": self.plan.baseline.lr or training.lr})
        learner = Learner.fresh(turn.private.model, training, turn.private.engine)

        def loss(batch: Batch) -> Tensor:
            return turn.label_loss(learner(batch.inputs), batch.targets) + self.penalty()

        turn.metrics["train-loss"] = fit([learner], turn.train, loss, turn.spell(spell))
