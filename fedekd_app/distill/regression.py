"""A number for each sample."""

from torch import Tensor

from fedekd_app.distill.objective import Objective


class Regression(Objective):
    kind = "regression"
    curvature = 2.0

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Flat targets against a column of outputs would otherwise broadcast to a square.
        rows = len(outputs)
        outputs = outputs.float().reshape(rows, -1)
        return (outputs - targets.float().reshape(outputs.shape)).square().mean(-1)

    def slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * (outputs - targets.reshape(len(targets), -1).T)

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        return self.loss(student, teacher.detach())

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        return self.loss(private, proxy)

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        return targets.float().reshape(-1, outputs).mean(0)
