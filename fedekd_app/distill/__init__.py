"""Energies, the gate and its loss, as pure tensor functions."""

from fedekd_app.distill.gate import CLASSIFICATION, gate_weights, gated_loss
from fedekd_app.tasks.multi_label import MultiLabel
from fedekd_app.tasks.regression import Regression

MULTI_LABEL, REGRESSION = MultiLabel(), Regression()

__all__ = ["CLASSIFICATION", "MULTI_LABEL", "REGRESSION", "gate_weights", "gated_loss"]
