"""How strongly a site's validation samples speak for some outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedekd_app.evaluation.metrics import Labels, Metric
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.tasks.task import EPSILON, Task
from fedekd_app.training.samples import Samples


class Calibration(NamedTuple):
    """Probabilities come from logits / temperature, and calls from those plus tilt · `Scorer.adjustment`."""

    temperature: float = 1.0
    tilt: float = 0.0


TEMPERATURES = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0)
_FOR_ACCURACY = TEMPERATURES[:6]
_RARE = 0.3  # of an even share, so 15% for one of two classes


@dataclass(frozen=True)
class Scorer:
    """Classes are judged by the loss under every metric: it is the steadier guide, and keeps probabilities true."""

    task: Task
    metric: Metric
    train: Samples
    #: The centre and scale that turn a regression output into the target's units.
    units: tuple[float, float] = (0.0, 1.0)
    #: False where the predictor rests on models whose penalty was tuned by log loss: a temperature only adds noise.
    tempers: bool = True

    @property
    def by_loss(self) -> bool:
        return not self.task.scaled or self.metric.name == "rmse"

    def adjustment(self, outputs: int) -> Tensor:
        """What takes this site's mix of classes out of its logits. A class that it never saw gains nothing."""
        assert isinstance(self.task, ClassTask)
        return self.task.adjustment(self.train.targets, outputs)[0]

    def has_rare_class(self, outputs: int) -> bool:
        assert isinstance(self.task, ClassTask)
        adjustment, sizes = self.task.adjustment(self.train.targets, outputs)
        return bool((sizes[adjustment != 0] < _RARE).any())

    def evidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A log-likelihood for each of several models, from their outputs: models × samples × outputs."""
        if not self.by_loss:
            return torch.stack([self.by_metric(own, targets) for own in outputs])
        return self.task.evidence(self.task.summed_losses(outputs, targets).float(), len(targets))

    def by_metric(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Where the metric implies no likelihood, it is the score times the number of samples."""
        values, truth = (x.numpy() * self.units[1] + self.units[0] for x in (outputs.double(), targets.double()))
        score = torch.tensor(self.metric.of(Labels(self.task, truth), values) or 0.0)
        return len(targets) * (score if self.metric.sign > 0 else -(score + EPSILON).log())

    def marginal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The evidence, whatever the temperature turns out to be. Accuracy, for one, is the same at any."""
        free = TEMPERATURES if self.tempers and self.task.has_classes else (1.0,)
        temperatures = _FOR_ACCURACY if self.metric.name == "accuracy" else free
        return torch.stack([self.evidence(outputs / one, targets) for one in temperatures]).logsumexp(0)
