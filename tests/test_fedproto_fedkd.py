"""FedProto and FedKD against values worked by hand.

A model is a table of features with a row for each sample, and a head. The optimiser is plain SGD at a rate of 1,
so one step changes each weight by minus the loss's gradient.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import run, tiny, weights_in
from test_steps import SGD, samples
from torch import nn

from fedekd_app.config.loading import expand, validate
from fedekd_app.config.plan import Plan
from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.baselines.fedkd import factors
from fedekd_app.methods.interface import SiteRound
from fedekd_app.methods.registry import method_for
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner

PROTO = {"method": "fedproto", "task.classes": ["a", "b"], "baseline.proto-width": 2}


class Net(nn.Module):
    def __init__(self, rows, head):
        super().__init__()
        self.rows, self.head = nn.Parameter(tensor(rows)), nn.Linear(len(head[0]), len(head), bias=False)
        self.head.weight.data = tensor(head)

    def forward(self, inputs):
        return self.head(self.rows[inputs[:, 0].long()])


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def tensors(**values):
    return {key: tensor(value) for key, value in values.items()}


def close(actual, expected):
    np.testing.assert_allclose(actual.detach(), expected, atol=2e-5)


def method_of(settings):
    return method_for(validate(Plan, expand({"rounds": 3, "train": SGD, "proxy": SGD} | settings)))


def begin(settings, private, targets, proxy=None):
    plan = validate(Plan, expand({"rounds": 3, "train": SGD, "proxy": SGD} | settings))
    task, method = plan.task, method_for(plan)
    site = SiteRound(
        name="north", round=2, rounds=3, seed=0, task=task, training=plan.train, engine=Engine(),
        samples={"train": samples(targets)}, label_loss=lambda outputs, labels: task.loss(outputs, labels).mean(),
        new_proxy=lambda: proxy, score=lambda model: 0.25, mean_samples=len(targets),
    )  # fmt: skip
    return method, method.init(Learner.fresh(private, plan.train, Engine()), site), site


@pytest.mark.parametrize("width", [2, 6])
def test_fedproto_pulls_features_to_the_prototypes_that_are_known(width):
    """A head of zeros passes no gradient. The first sample's is λ · 2 (f − p) / (2 features · 2 samples)."""
    settings = PROTO | {"baseline.proto-lambda": 0.5, "baseline.proto-width": width}
    method, state, site = begin(settings, Net([[1, 2], [3, 4]], [[0, 0], [0, 0]]), [0, 1])
    prototypes = tensor([[5, 0], [9, 9]]).repeat_interleave(width // 2, 1)
    model = method.finalize(state, {"prototypes": prototypes, "known": tensor([1, 0])}, site)["private"].model
    close(model.rows, [[2, 1.5], [3, 4]])
    assert site.metrics == pytest.approx({"train-loss": math.log(2) + 0.5 * (16 + 4) / 4, "val-score": 0.25})


def test_fedproto_sends_each_classs_mean_and_withholds_a_class_of_four(monkeypatch):
    monkeypatch.setattr("fedekd_app.training.samples.ArraySamples._chunk", lambda self, batch: max(batch, 2))
    rows = [[index, 1] for index in range(9)]
    method, state, site = begin(PROTO, Net(rows, [[0, 0], [0, 0]]), [0] * 5 + [1] * 4)
    _, update = method.client_update(state, method.first_broadcast({}), site)
    close(update["means"], [[2, 1], [0, 0]])
    close(update["held"], [1, 0])
    assert update.keys() == method.update_like(method.first_broadcast({})).keys()


def test_fedprotos_server_averages_over_the_sites_that_hold_a_class():
    sent = tensors(prototypes=[[0], [0], [7], [0]], known=[0, 0, 1, 0])
    updates = [
        tensors(means=[[1], [4], [0], [0]], held=[1, 1, 0, 0]),
        tensors(means=[[3], [0], [0], [0]], held=[1, 0, 0, 0]),
        *[tensors(means=[[0]] * 4, held=[0] * 4)] * 4,
    ]
    _, broadcast = method_of(PROTO).aggregate({}, Payloads(sent, updates, [10, 90, 5, 5, 5, 5], 6, False))
    close(broadcast["prototypes"], [[2], [4], [7], [0]])
    close(broadcast["known"], [1, 1, 1, 0])


def test_fedproto_needs_classes():
    with pytest.raises(SettingsError, match="prototypes are of classes, and the task is regression"):
        tiny({"method": "fedproto", "data.name": "diabetes"})


def test_fedproto_refuses_a_proxy_in_place_of_prototypes():
    with pytest.raises(SettingsError, match="fedproto sends no proxy"):
        method_of(PROTO).update_like(nn.Linear(2, 2).state_dict())


@pytest.mark.slow
def test_fedproto_joins_different_architectures_and_a_secure_sum_changes_nothing(tmp_path, no_pages):
    settings = {"method": "fedproto", "model.private": "mlp,cnn-small,linear", "data.samples": 450}
    plain = run(tmp_path / "plain", tiny(settings))
    masked = run(tmp_path / "masked", tiny(settings | {"privacy.secure-sum": True}))
    run(tmp_path / "off", tiny(settings | {"baseline.proto-lambda": 0}))
    assert weights_in(tmp_path / "plain")[1:] != weights_in(tmp_path / "off")[1:]
    assert masked["summary"]["mean_score"] == plain["summary"]["mean_score"]
    assert plain["rounds"][0]["bytes_up"] < 3 * 8000


def test_fedkds_step():
    """With outputs f = 2 and g = 1, a target of 0 and a bridge W = 3, the task losses sum to 5.

    The loss is f² + g² + λ/5 · [(f − g)² + (g − f)² + (f − W g)²], each distance moving only its student.
    """
    proxy = Net([[1]], [[1]])
    settings = {"method": "fedkd", "task.kind": "regression", "baseline.kd-lambda": 0.5}
    method, state, site = begin(settings, Net([[2]], [[1]]), [0.0], proxy)
    sent = {key: value.clone() for key, value in proxy.state_dict().items()}
    state, update = method.client_update(replace(state, tensors=tensors(bridge=[[3]])), sent, site)
    close(state.private.model.rows, [[2 - 4 - 0.1 * (2 - 2)]])
    close(state.private.model.head.weight, [[1 - 8 - 0.1 * 4]])
    close(update["rows"], [[-2 - 0.1 * (-2 + 6)]])
    close(update["head.weight"], [[-2 - 0.1 * -2]])
    close(state.tensors["bridge"], [[3 - 0.1 * 2]])
    assert site.metrics["train-loss"] == pytest.approx(5 + 0.1 * 3)


def spectrum(*values):
    """32 × 32, which leaves room for factors of rank 8."""
    return torch.diag(tensor([*values, *[0] * (32 - len(values))]))


@pytest.mark.parametrize(("energy", "kept"), [(0.5, 1), (0.7, 2), (0.95, 3), (0.98, 4)])
def test_fedkd_keeps_the_fewest_directions_that_hold_the_energy(energy, kept):
    """The squares are 16, 9, 4 and 1, so the first hold 53%, 83%, 97% and all."""
    left, right = factors(spectrum(4, 3, 2, 1), energy)
    assert (left.shape, right.shape) == ((32, 8), (8, 32)) and not right[kept:].any()
    close(left @ right, spectrum(*(4, 3, 2, 1)[:kept]))


def test_fedkds_factors_take_at_most_half_the_room():
    broadcast = {"conv": torch.zeros(32, 16, 3, 3), "head": torch.zeros(10, 32), "count": torch.tensor(3)}
    like = method_of({"method": "fedkd"}).update_like(broadcast)
    shapes = {"conv.left": (32, 13), "conv.right": (13, 144), "head": (10, 32), "count": ()}
    assert {key: value.shape for key, value in like.items()} == shapes
    close(torch.mm(*factors(spectrum(*range(20, 0, -1)), 0.99)), spectrum(*range(20, 12, -1)))


def test_fedkds_server_adds_the_plain_mean_and_keeps_more_of_it_each_round():
    """The energy is 96% and then 97%, and three directions hold 96.7%."""
    method, state, sent = method_of({"method": "fedkd"}), {}, {"w": torch.ones(32, 32), "b": tensor([1])}
    updates = [
        dict(zip(("w.left", "w.right", "b"), (*factors(spectrum(*values), 1), tensor([bias])), strict=True))
        for values, bias in (((8, 0, 4, 0), 2), ((0, 6, 0, 2), 4))
    ]
    for kept in (3, 4):
        state, broadcast = method.aggregate(state, Payloads(sent, updates, [10, 90], 2, False))
        close(broadcast["w"], 1 + spectrum(*(4, 3, 2, 1)[:kept]))
        close(broadcast["b"], [4])


@pytest.mark.parametrize(("round", "kept"), [(1, 3), (2, 4)])
def test_a_fedkd_site_sends_the_factors_of_its_change(round, kept, monkeypatch):
    proxy = Net([[0] * 32] * 32, [[0] * 32] * 2)
    method, state, site = begin({"method": "fedkd"}, Net([[1]], [[1], [1]]), [0], proxy)
    assert state.tensors["bridge"].shape == (1, 32)
    monkeypatch.setattr(type(method), "train", lambda *_: (proxy.rows.data.add_(spectrum(4, 3, 2, 1)), state)[1])
    sent = {"rows": torch.ones(32, 32), "head.weight": torch.ones(2, 32), "count": torch.tensor(3)}
    proxy.register_buffer("count", torch.tensor(0))
    _, update = method.client_update(state, sent, replace(site, round=round))
    close(update["rows.left"] @ update["rows.right"], spectrum(*(4, 3, 2, 1)[:kept]))
    assert not update["head.weight"].any() and update["count"] == 3
