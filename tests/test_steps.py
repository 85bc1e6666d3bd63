"""One real training step of each method, through the code that training runs, against values worked by hand.

The models are tables with a row for each sample, and the optimiser is plain SGD at a rate of 1. So a model's
weights are its outputs, and one step changes them by minus the loss's gradient.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedekd_app.config.loading import expand, validate
from fedekd_app.config.plan import Plan
from fedekd_app.errors import ModelError
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.interface import SiteRound
from fedekd_app.methods.registry import method_for
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner
from fedekd_app.training.samples import ArraySamples

CASES = json.loads(Path(__file__).with_name("gate_vectors.json").read_text())
SGD = {"optimizer": "sgd", "lr": 1, "momentum": 0, "schedule": "constant", "epochs": 1, "batch-size": 64, "clip": 0}
REGRESSION = {"task.kind": "regression"}
LN3 = math.log(3)


class Table(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32))

    def forward(self, inputs):
        return self.rows[inputs[:, 0].long()]


def samples(targets, first=0):
    rows = np.arange(first, first + len(targets))
    inputs = np.arange(first + len(targets), dtype=np.float32)[:, None]
    return ArraySamples(inputs, rows, torch.tensor(targets), torch.device("cpu"))


def weights(rows):
    return {"rows": torch.tensor(rows, dtype=torch.float32)}


def begin(settings, private, targets, round=2, mean_samples=None, pooled=None, **others):
    """The method, its state in mid-run, and a site."""
    plan = validate(Plan, expand({"method": "fedekd", "rounds": 3, "train": SGD, "proxy": SGD} | settings))
    task, method = plan.task, method_for(plan)
    site = SiteRound(
        name="north", round=round, rounds=3, seed=0, task=task, training=plan.train, engine=Engine(),
        samples={"train": samples(targets), **others},
        label_loss=lambda outputs, labels: task.loss(outputs, labels).mean(),
        new_proxy=lambda: Table(private),
        score=lambda model: float(model(torch.zeros(1, 1))[0, 0].detach()),
        mean_samples=mean_samples or len(targets), pooled=pooled,
    )  # fmt: skip
    state = method.init(Learner.fresh(Table(private), plan.train, Engine()), site)
    return method, replace(state, fresh=False), site


def close(actual, expected):
    actual = actual["rows"] if isinstance(actual, dict) else actual.private.model.rows
    np.testing.assert_allclose(actual.detach(), expected, atol=2e-5)


def payloads(*rows, sent=0.0, sizes=None, sites=None, last=False):
    updates = [weights(row) for row in rows]
    return Payloads(weights(sent), updates, sizes or [1] * len(rows), sites or len(rows), last)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_fedekds_backward_step_follows_the_worked_gradient(case):
    gate = {key.replace("_", "-"): case[key] for key in ("beta", "lambda_kd", "temperature")}
    method, state, site = begin({"task.kind": case["task"], "gate": gate}, case["private"], case["target"])
    state, _ = method.client_update(state, weights(case["proxy"]), site)
    close(state, np.subtract(case["private"], case["gradient"]))
    assert site.metrics["train-loss"] == pytest.approx(case["loss"], abs=1e-5)
    assert [site.metrics[f"gate-{part}"] for part in ("low", "mean", "high")] == pytest.approx(
        [min(case["weight"]), np.mean(case["weight"]), max(case["weight"])], abs=1e-5
    )


def test_fedekd_starts_on_labels_alone_and_its_proxy_imitates_the_private_model():
    method, state, site = begin(REGRESSION, [[1.0], [1.0]], [2.0, 0.0], round=1)
    state, proxy = method.client_update(replace(state, fresh=True), weights([[5.0], [7.0]]), site)
    close(state, [[2], [0]])  # f − 2 (f − y) / 2
    close(proxy, [[2], [0]])
    assert site.metrics == pytest.approx({"train-loss": 1, "val-score": 2, "proxy-loss": (9 + 49) / 2})


def test_unlabelled_samples_add_their_own_gated_term():
    settings = REGRESSION | {"gate.lambda-kd": 0.5}
    method, state, site = begin(settings, [[0.0], [1.0]], [0.0], unlabelled=samples([0.0], first=1))
    close(method.client_update(state, weights([[0.0], [3.0]]), site)[0], [[0], [1 + 0.5 * 0.5 * 2 * 2]])


def test_plus_trains_its_proxy_behind_the_sites_prior_and_blends_with_it():
    # The private model stays at (1, 5). The proxy gives 0 + 3, and aims at ¾ of the label and ¼ of that.
    settings = REGRESSION | {"method": "fedekd-plus", "gate.lambda-kd": 0, "train.lr": 1e-9, "plus.drift": 0}
    method, state, site = begin(settings, [[1.0], [5.0]], [2.0, 4.0])
    close(method.client_update(state, weights([[0.0], [0.0]]), site)[1], [[1.75 - 3], [4.25 - 3]])
    proxy = method.finalize(state, weights([[0.5], [0.0]]), replace(site, round=4))["proxy"]
    assert (proxy.weight, proxy.outputs(torch.zeros(1, 1)).item()) == (0, 3.5)


def test_plus_takes_the_average_sites_number_of_proxy_steps():
    settings = REGRESSION | {"plus.equal-steps": True, "plus.label-weight": 1, "proxy.lr": 0.25, "proxy.batch-size": 1}
    method, state, site = begin(settings, [[0.0]], [8.0], mean_samples=3)
    close(method.client_update(state, weights([[0.0]]), site)[1], [[8 - 8 / 2**3]])


def test_a_stored_run_of_plus_limits_updates_and_then_adds_momentum():
    method = begin({"method": "fedekd-plus", "plus.server-momentum": 0.6}, [[0.0, 0.0]], [0])[0]
    velocity, broadcast = method.aggregate(weights(1.0), payloads(1.0, 1.0, 100.0, sizes=[1, 1, 2]))
    close(velocity, 0.6 + (1 + 1 + 2 * 2) / 4)
    close(broadcast, 2.1)


def test_an_energy_of_the_wrong_shape_is_refused(monkeypatch):
    monkeypatch.setattr("fedekd_app.distill.energies.entropy", lambda task, private, proxy: proxy.outputs[:, :1])
    method, state, site = begin({"gate.energy": "entropy"}, [[0.0, 0.0]] * 2, [0, 1])
    with pytest.raises(ModelError, match=r"shape \(2, 1\) where the batch needs \(2,\)"):
        method.client_update(state, weights([[0.0, 0.0]] * 2), site)


def test_local_descends_the_cross_entropy():
    method, state, site = begin({"method": "local"}, [[LN3, 0.0]], [1])
    state, payload = method.client_update(state, {}, site)
    close(state, [[LN3 - 0.75, 0.75]])
    assert payload == {}


# From θ = 1 to y = 5 at a rate of ¼, each step halves the distance: to 3, and then 4. A penalty acts on the second.
TWO_STEPS = REGRESSION | {"train.epochs": 2, "baseline.lr": 0.25}


@pytest.mark.parametrize(("method", "round", "trained"), [("fedavg", 2, 4), ("fedavg", 1, 4.75), ("fedprox", 2, 3.75)])
def test_fedavg_and_fedprox(method, round, trained):
    method, state, site = begin(TWO_STEPS | {"method": method, "baseline.mu": 0.5}, [[9.0]], [5.0], round)
    close(method.client_update(state, weights([[1.0]]), site)[1], [[trained]])  # FedProx: 4 − ¼ · μ · (3 − 1)
    assert site.metrics["val-score"] == (1 if round == 2 else 4)
    close(method.aggregate({}, payloads(0.0, 4.0, sizes=[10, 30]))[1], 3)
    assert method.finalize(state, weights([[7.0]]), site)["private"].model.rows.item() == 7


def test_feddyn_at_a_site_half_the_average_size():
    # α_k = 0.25 · 2. With d = 2: w = 1 − ¼ (−8 + ½ · 2) = 2.75, and then 2.75 − ¼ (−4.5 + ½ · 3.75).
    method, state, site = begin(
        TWO_STEPS | {"method": "feddyn", "baseline.dyn-alpha": 0.25}, [[9.0]], [5.0], mean_samples=2
    )
    state, trained = method.client_update(replace(state, tensors=weights([[2.0]])), weights([[1.0]]), site)
    close(trained, [[3.40625]])
    close(state.tensors, [[2 + 2.40625]])


@pytest.mark.parametrize(("last", "broadcast"), [(False, 4.5), (True, 3)])
def test_feddyns_server_divides_by_all_sites(last, broadcast):
    method = begin({"method": "feddyn"}, [[0.0]], [0])[0]
    state, sent = method.aggregate(weights(0.5), payloads(2.0, 4.0, sent=1.0, sizes=[1, 100], sites=4, last=last))
    close(state, 1.5)
    close(sent, broadcast)


def test_fml_teaches_both_ways():
    # p = (¾, ¼), q = (½, ½) and y = (0, 1). Private: ¼ (p − y) + ¾ (p − q). Proxy: ½ (q − y) + ½ (q − p).
    method, state, site = begin({"method": "fml", "baseline.fml-private": 0.25}, [[LN3, 0.0]], [1])
    state, proxy = method.client_update(state, weights([[0.0, 0.0]]), site)
    close(state, [[LN3 - 0.375, 0.375]])
    close(proxy, [[-0.125, 0.125]])
    close(method.aggregate({}, payloads(0.0, 4.0, sizes=[10, 30]))[1], 2)
    assert method.finalize(state, weights([[7.0, 0.0]]), site)["proxy"].model.rows[0, 0] == 7


def test_fedtype_raises_the_classes_in_the_proxys_set():
    # Both models are right and sure on every validation sample, so their sets hold one class.
    sure = [[20.0, 0.0, 0.0]] * 9
    method, state, site = begin(
        {"method": "fedtype"}, [[math.log(2), 0.0, 0.0], *sure], [2], validation=samples([0] * 9, 1)
    )
    state, proxy = method.client_update(state, weights([[LN3, 0.0, 0.0], *sure]), site)
    # p = (½, ¼, ¼), S = L = {0} and η = 1: the gradient is (p − y) + (p − e₀).
    stepped = np.array([math.log(2), -0.5, 0.5])
    close(state, [stepped, *sure])
    q, p = np.array([0.6, 0.2, 0.2]), np.exp(stepped) / np.exp(stepped).sum()
    close(proxy, [[LN3, 0, 0] - (q - [0, 0, 1]) - (q - p), *sure])
    assert state.tensors["accuracy"] == 1


@pytest.mark.parametrize(("validation", "eta"), [(9, 1 / 5), (8, 0)])
def test_fedtypes_regression_weighs_by_the_overlap_of_two_intervals(validation, eta):
    # The radii are 1 and 2, so L = [−1, 1] and S = [0, 4]. Eight samples are too few to calibrate.
    settings = REGRESSION | {"method": "fedtype", "train.lr": 0.25}
    method, state, site = begin(settings, [[0.0]] + [[1.0]] * 9, [1.0], validation=samples([0.0] * validation, 1))
    state, _ = method.client_update(state, weights([[2.0]] * 10), site)
    close(state, [[0.25 * (2 + eta * 4)]] + [[1]] * 9)


@pytest.mark.parametrize("first", [True, False])
def test_pooled_trains_at_one_site_and_swaps_in_each_sites_prior(first):
    everyone = samples([0, 1, 1, 1])
    method, state, site = begin({"method": "pooled"}, [[9.0, 9.0]] * 4, [0, 0], pooled=lambda: (everyone, first))
    _, trained = method.client_update(state, weights([[0.0, 0.0]] * 4), site)
    close(trained, first * np.array([[1, -1], [-1, 1], [-1, 1], [-1, 1]]) / 8)
    close(method.aggregate({}, payloads(2.0, 4.0))[1], 2)
    offset = method.finalize(state, trained, site)["private"].offset
    assert offset.exp().tolist() == pytest.approx([(3 / 4) / (2 / 6), (1 / 4) / (4 / 6)])
