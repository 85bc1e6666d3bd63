"""Under ε, the scale of a column that varies little for its size is found from the noisy sums."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_steps import begin

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.registry import method_for
from fedekd_app.privacy.accountant import cost_of
from fedekd_app.training.patient_sums import Patients

COLUMNS = {"pH": (7.4, 0.05), "sodium": (140, 4), "excess": (-30, 1), "lactate": (0, 2)}


@pytest.fixture(autouse=True)
def no_private_model(monkeypatch):
    monkeypatch.setattr("fedekd_app.methods.dp_linear.backward", lambda *_: None)
    monkeypatch.setattr("fedekd_app.methods.dp_linear._Noisy.teacher", lambda _: None)


def federation(values, rounds=15):
    """The method, its first broadcast, and a function from a broadcast to the sum over these patients."""
    given = {"task.target": "y", "task.numeric": list(COLUMNS), "task.classes": "no,yes", "sites.x": {}}
    method = method_for(load_settings(None, expand(given | {"privacy.epsilon": 8, "rounds": rounds})))
    inputs = torch.tensor(np.hstack([values, np.isnan(values)])).float()
    patients = Patients(torch.arange(len(values)), inputs.__getitem__, (inputs[:, 0] > 7.4).long())
    _, state, site = begin({}, [[0.0, 0.0]], [0])
    site = replace(site, patients=lambda: patients)
    first = method.first_broadcast({"1.weight": torch.zeros(2, inputs.shape[1])})
    return method, first, lambda agreed: method.client_update(state, agreed, site)[1]


def agreed_on(values, seed, rounds=15, after_the_first=lambda agreed: agreed):
    (method, agreed, summed), state, stages = federation(values, rounds), {}, []
    generator, deviation = torch.Generator().manual_seed(seed), (rounds / cost_of(8, 1e-5)) ** 0.5
    for _ in range(rounds):
        stages.append(method.config.stage(agreed))
        noisy = {key: x + deviation * torch.randn(x.shape, generator=generator) for key, x in summed(agreed).items()}
        state, agreed = method.aggregate(state, Payloads(agreed, [noisy], [1], 1, False))
        agreed = after_the_first(agreed) if len(stages) == 1 else agreed
    return method.published(agreed), stages


def drawn(seed, count=900):
    return np.random.default_rng(seed).normal(*zip(*COLUMNS.values(), strict=True), (count, len(COLUMNS)))


@pytest.mark.parametrize("seed", range(3))
def test_the_centre_is_found_first_and_then_the_spread(seed):
    values = drawn(seed)
    values[::4, 1] = np.nan
    proxy, stages = agreed_on(values, seed)
    assert stages == ["scale", "narrow", "narrow", "centre", *["weights"] * 11]
    centres, spreads = np.array(list(COLUMNS.values())).T
    assert np.abs((proxy["centre"][:4].numpy() - centres) / spreads).max() < 0.3
    assert proxy["scale"][:3].numpy() == pytest.approx(spreads[:3], rel=0.3)
    weights = proxy["1.weight"][1, :4]
    assert weights[0] > 5 * weights[1:].abs().max()


def test_wide_columns_cost_no_round():
    assert "narrow" not in agreed_on(np.random.default_rng(0).lognormal(3, 0.5, (900, 4)), 0)[1]


def test_a_constant_column_gets_a_scale_no_finer_than_the_noise():
    values = drawn(0)
    values[:, 0] = 7.4
    assert 0.005 < agreed_on(values, 0)[0]["scale"][0] < 0.04


def test_a_run_that_release_0_2_began_goes_on_with_its_stages_and_scales():
    proxy, stages = agreed_on(drawn(0), 0, 10, lambda agreed: agreed | {"histograms": agreed["histograms"] * 0})
    assert stages == ["scale", "centre", *["weights"] * 8] and proxy["scale"][0] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("begun_now", "uphill", "kept"), [(True, 4.0, 0.8), (True, 5.0, 0.0), (True, -5.0, 0.8), (False, 5.0, 0.8)]
)
def test_momentum_is_dropped_once_it_runs_uphill_beyond_the_noise(begun_now, uphill, kept):
    method, first, _ = federation(drawn(0, 5))
    total = {key: torch.zeros_like(value) for key, value in first.items()}
    total["histograms"] += 0.6745  # which shows noise of deviation 1
    state = method.aggregate({}, Payloads(first, [total], [1], 1, False))[0] if begun_now else {}
    velocity = torch.zeros_like(first["weights"]).index_fill(1, torch.tensor(0), 2**0.5)
    agreed = first | {"sums": torch.tensor(5.0), "patients": torch.tensor(1e9)}
    total["weights"] = uphill * velocity / 2
    _, moved = method.aggregate(state | {"velocity": velocity}, Payloads(agreed, [total], [1], 1, False))
    assert torch.allclose(moved["weights"], kept * velocity, atol=1e-6)


def test_one_wild_patient_moves_the_closer_look_by_at_most_one():
    sums = []
    for values in (drawn(0, 20), np.vstack([drawn(0, 20), [[9e30, -7e8, 1e5, 1e5]]])):
        _, first, summed = federation(values)
        sums.append(summed(first | {"histograms": torch.ones_like(first["histograms"])})["histograms"])
    assert float((sums[1] - sums[0]).norm()) == pytest.approx(1, abs=1e-4)
