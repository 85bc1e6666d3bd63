"""Energies: one number a sample, high where the proxy should not be trusted."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from fedekd_app.tasks import classes
from fedekd_app.tasks.task import Task


class View(NamedTuple):
    """One model's view of a batch. `features` is set for an energy marked `uses_features`."""

    outputs: Tensor
    features: Tensor | None = None


Energy = Callable[[Task, View, View], Tensor]


def uses_features(energy: Energy) -> Energy:
    vars(energy)["uses_features"] = True
    return energy


def disagreement(task: Task, private: View, proxy: View) -> Tensor:
    """The paper's energy: symmetric KL over total entropy, or the squared difference."""
    return task.energy(private.outputs, proxy.outputs)


def entropy(task: classes.ClassTask, private: View, proxy: View) -> Tensor:
    return classes.entropy(task.log_chances(proxy.outputs)).sum(-1)


def margin(task: classes.ClassTask, private: View, proxy: View) -> Tensor:
    first, second = task.log_chances(proxy.outputs).exp().topk(2).values.unbind(-1)
    return (second - first).mean(-1)


@uses_features
def feature_distance(task: Task, private: View, proxy: View) -> Tensor:
    """Compares in-batch cosine similarities, so the two models' widths may differ."""

    def similarities(features: Tensor | None) -> Tensor:
        assert features is not None
        unit = functional.normalize(features.float(), dim=-1)
        return unit @ unit.T

    return (similarities(private.features) - similarities(proxy.features)).square().mean(-1)
