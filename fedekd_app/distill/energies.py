"""Energies: one number a sample, high where the proxy should not be trusted."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from fedekd_app.distill import tasks
from fedekd_app.distill.multilabel import two_classes


class View(NamedTuple):
    """One model's view of a batch. `features` is set for an energy marked `uses_features`."""

    outputs: Tensor
    features: Tensor | None = None


Energy = Callable[[tasks.Objective, View, View], Tensor]


def uses_features(energy: Energy) -> Energy:
    vars(energy)["uses_features"] = True
    return energy


def disagreement(task: tasks.Objective, private: View, proxy: View) -> Tensor:
    """The paper's energy: symmetric KL over total entropy, or the squared difference."""
    return task.energy(private.outputs, proxy.outputs)


def entropy(task: tasks.Objective, private: View, proxy: View) -> Tensor:
    if task is tasks.MULTI_LABEL:
        return tasks.entropy(two_classes(proxy.outputs)).sum(-1)
    return tasks.entropy(proxy.outputs.log_softmax(-1))


def margin(task: tasks.Objective, private: View, proxy: View) -> Tensor:
    if task is tasks.MULTI_LABEL:
        return -(2 * proxy.outputs.sigmoid() - 1).abs().mean(-1)
    first, second = proxy.outputs.softmax(-1).topk(2).values.unbind(-1)
    return second - first


@uses_features
def feature_distance(task: tasks.Objective, private: View, proxy: View) -> Tensor:
    """Compares in-batch cosine similarities, so the two models' widths may differ."""

    def similarities(features: Tensor | None) -> Tensor:
        assert features is not None
        unit = functional.normalize(features.float(), dim=-1)
        return unit @ unit.T

    return (similarities(private.features) - similarities(proxy.features)).square().mean(-1)
