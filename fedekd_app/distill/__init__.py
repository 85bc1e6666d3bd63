"""Tasks, losses, energies and the gate, as pure tensor functions. Only torch is imported."""

from fedekd_app.distill.gate import gate_weights, gated_loss
from fedekd_app.distill.tasks import CLASSIFICATION, MULTI_LABEL, REGRESSION

__all__ = ["CLASSIFICATION", "MULTI_LABEL", "REGRESSION", "gate_weights", "gated_loss"]
