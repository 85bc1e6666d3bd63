"""How strongly a site's validation samples speak for some outputs, in the terms of the task's metric."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedekd_app.distill.tasks import EPSILON, REGRESSION, Objective
from fedekd_app.evaluation.metrics import Labels, Metric
from fedekd_app.training.samples import Samples


class Calibration(NamedTuple):
    """Logits become logits / temperature − tilt · the prior: log class shares, or each label's log odds."""

    temperature: float = 1.0
    tilt: float = 0.0


_TEMPERATURES = [Calibration(t) for t in (0.5, 0.7, 1.0, 1.4, 2.0, 2.8)]
_TILTS = [Calibration(tilt=step / 4) for step in range(6)]
#: The calibrations that change each metric.
_CALIBRATIONS = {
    "log-loss": [*_TEMPERATURES, *map(Calibration, (4.0, 5.6, 8.0))],
    "balanced-accuracy": _TILTS,
    "kappa": _TILTS,
}
#: These are judged by the training loss. For accuracy it is a steadier guide than a few dozen rights and wrongs.
JUDGED_BY_LOSS = ("accuracy", "log-loss", "rmse")


@dataclass(frozen=True)
class Judge:
    task: Objective
    metric: Metric
    train: Samples
    #: The centre and scale that turn a regression output into the target's units.
    units: tuple[float, float] = (0.0, 1.0)
    #: False where the predictor rests on models whose penalty was tuned by log loss: a temperature only adds noise.
    tempers: bool = True

    @property
    def calibrations(self) -> list[Calibration]:
        options = [] if self.task is REGRESSION else _CALIBRATIONS.get(self.metric.name, [])
        return options if self.tempers or options is _TILTS else []

    def prior(self, outputs: int) -> Tensor:
        return self.task.prior(self.train.targets, outputs).cpu()

    def evidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A log-likelihood. Where the metric implies none, it is the score times the number of samples."""
        count, regression = len(targets), self.task is REGRESSION
        if self.metric.name in JUDGED_BY_LOSS:
            losses = self.task.loss(outputs, targets)
            return -0.5 * count * (losses.mean() + EPSILON).log() if regression else -losses.sum()
        outputs, targets = (x.numpy() * self.units[1] + self.units[0] for x in (outputs.double(), targets.double()))
        score = torch.tensor(self.metric.of(Labels(self.task.kind, targets), outputs) or 0.0)
        return count * (score if self.metric.sign > 0 else -(score + EPSILON).log())

    def by_calibration(self, options: list[Calibration], outputs: Tensor, targets: Tensor) -> Tensor:
        prior = self.prior(outputs.shape[1]) if any(option.tilt for option in options) else 0.0
        return torch.stack([self.evidence(outputs / t - tilt * prior, targets) for t, tilt in options])

    def marginal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The evidence, whatever the calibration turns out to be. Accuracy, for one, is the same at any temperature."""
        options = _TEMPERATURES if self.metric.name == "accuracy" else self.calibrations
        return self.by_calibration(options or [Calibration()], outputs, targets).logsumexp(0)
