"""FedAvg, after which each site fine-tunes its own copy and keeps the best epoch on validation data."""

import copy

from torch import nn

from fedekd_app.methods.fedavg import FedAvg
from fedekd_app.models.wrappers import Member
from fedekd_app.seeds import derive
from fedekd_app.training.loop import Learner, LocalEpochs
from fedekd_app.training.samples import outputs_on


class FineTunedFedAvg(FedAvg):
    def finish(self, twin: nn.Module | None) -> dict[str, Member]:
        turn, baseline = self.turn, self.plan.baseline
        training = self.plan.train.model_copy(update={"lr": baseline.ft_lr})
        learner = Learner.fresh(turn.private.model, training, turn.private.engine)
        spell = LocalEpochs(derive(self.plan.seed, turn.site, "fine-tune"), 0, 1, baseline.ft_epochs)

        def validation_loss() -> float:
            return float(turn.label_loss(*outputs_on(turn.validation, learner.frozen())))

        least, best = validation_loss(), copy.deepcopy(learner.model.state_dict())
        for epoch in range(baseline.ft_epochs):
            turn.fit_labels(learner, spell.epoch(epoch))
            if (loss := validation_loss()) < least:
                least, best = loss, copy.deepcopy(learner.model.state_dict())
        learner.model.load_state_dict(best)
        return self.predictor()
