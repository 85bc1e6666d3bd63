"""Federated Mutual Learning (Shen et al., 2020): both models learn from the labels and from each other."""

from torch import Tensor

from fedekd_app.config.settings import Plan
from fedekd_app.methods.averaging import Round, average
from fedekd_app.methods.base import Method, Turn
from fedekd_app.tensorfile import Tensors
from fedekd_app.training.loop import fit
from fedekd_app.training.samples import Batch


class MutualLearning(Method):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.proxy = turn.received_proxy()

    def learn(self) -> None:
        turn, baseline = self.turn, self.plan.baseline

        def loss(batch: Batch) -> Tensor:
            def one_way(own: Tensor, other: Tensor, labels: float) -> Tensor:
                return (
                    labels * turn.label_loss(own, batch.targets) + (1 - labels) * turn.task.distance(other, own).mean()
                )

            private, proxy = turn.private(batch.inputs), self.proxy(batch.inputs)
            return one_way(private, proxy, baseline.fml_private) + one_way(proxy, private, baseline.fml_proxy)

        turn.metrics["train-loss"] = fit([turn.private, self.proxy], turn.train, loss, turn.spell())

    def share(self) -> Tensors:
        return self.proxy.model.state_dict()

    @classmethod
    def combine(cls, plan: Plan, round: Round) -> Tensors:
        """The authors' mean is unweighted."""
        rule = plan.federation.aggregation
        return average(round, "uniform" if rule == "mean" else rule, plan.federation.trim)
