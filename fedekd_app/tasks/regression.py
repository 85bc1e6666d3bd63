"""A number for each sample."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import model_validator

from fedekd_app.storage.records import Findings
from fedekd_app.tasks.outcome_models import LeastSquares, OutcomeModel
from fedekd_app.tasks.task import Examples, Task, squared_difference

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.evaluation.scored import Scored

_MOST_POINTS = 1000


class Regression(Task):
    kind: str = "regression"

    metrics = ("rmse", "mae", "kappa")
    curvature = 2.0
    scaled = True
    defaults = {"any": {"train": {"lr": 1e-3}}, "fedekd-plus": {"proxy": {"lr": 0.01}}}

    @model_validator(mode="after")
    def _classless(self) -> Self:
        if self.classes:
            raise ValueError("a regression task has no classes")
        return self

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return squared_difference(outputs, targets)

    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        return 2 * (outputs - targets.reshape(len(targets), -1).T) * used

    def examples(self, targets: np.ndarray, teacher: Tensor, weights: np.ndarray) -> Examples:
        return np.arange(len(targets)), (targets + weights * teacher[:, 0].numpy()) / (1 + weights), 1 + weights

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        return targets.float().reshape(-1, outputs).mean(0)

    def evidence(self, losses: Tensor, rows: float) -> Tensor:
        """Of normal errors whose variance is unknown."""
        return (-0.5 * rows * losses.double().clamp(min=1e-300).log()).to(losses.dtype)

    @property
    def outcome_models(self) -> tuple[OutcomeModel, ...]:
        return (LeastSquares(self, self.target_name, f"The predicted {self.target_name} is LP itself."),)

    def findings(self, test: Scored, calls: dict[str, np.ndarray], sought: list[int]) -> Findings:
        truth = test.labels.targets.reshape(len(test), -1)[:, 0]
        residuals = np.stack([truth, calls["final"] - truth], 1)
        return {"residuals": residuals[:: len(test) // _MOST_POINTS + 1].tolist()}
