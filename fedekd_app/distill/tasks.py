"""The kinds of task."""

from fedekd_app.distill.classification import Classification
from fedekd_app.distill.multilabel import MultiLabel
from fedekd_app.distill.objective import EPSILON, Objective, entropy, kl
from fedekd_app.distill.regression import Regression

__all__ = [
    "CLASSIFICATION", "EPSILON", "MULTI_LABEL", "OBJECTIVES", "REGRESSION",
    "Classification", "MultiLabel", "Objective", "Regression", "entropy", "kl",
]  # fmt: skip

CLASSIFICATION = Classification()
REGRESSION = Regression()
MULTI_LABEL = MultiLabel()
OBJECTIVES: dict[str, Objective] = {task.kind: task for task in (CLASSIFICATION, REGRESSION, MULTI_LABEL)}
