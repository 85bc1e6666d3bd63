"""What a site learns of the proxy and of its labels from held-out rows, and what training does with it."""

import json
from dataclasses import replace

import pytest
import torch
from support import run, tiny
from test_steps import REGRESSION, begin, close, samples, weights

from fedekd_app import distill
from fedekd_app.distill.opinion_pool import Trust, learn_trust
from fedekd_app.methods import backward
from fedekd_app.tasks.survival import Survival

SURVIVAL = Survival(time="days", event="died", horizons=(1,))
LEARNED = {"gate.trust": "learned"}


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def drawn(task, truth):
    if task is distill.CLASSIFICATION:
        return truth.softmax(1).multinomial(1)[:, 0]
    if task is distill.MULTI_LABEL:
        return truth.sigmoid().bernoulli()
    if task is distill.REGRESSION:
        return truth + torch.randn_like(truth)
    return torch.cat([torch.empty_like(truth).exponential_() / truth.exp(), torch.ones_like(truth)], 1)


@pytest.mark.parametrize(
    ("task", "outputs"), [(distill.CLASSIFICATION, 5), (distill.MULTI_LABEL, 3), (distill.REGRESSION, 1), (SURVIVAL, 1)]
)
def test_the_level_goes_from_nothing_for_a_useless_proxy_to_two_for_a_perfect_one(task, outputs):
    truth, useless = 2 * torch.randn(2, 600, outputs)
    targets = drawn(task, truth)
    assert learn_trust(task, truth, useless, targets).level < 0.05
    assert learn_trust(task, useless, truth, targets).level > 1.95


def test_a_row_that_says_nothing_leaves_about_the_published_gate():
    trust = learn_trust(distill.CLASSIFICATION, torch.zeros(1, 3), torch.zeros(1, 3), torch.tensor([1]))
    assert (trust.level, trust.noise) == pytest.approx((0.96, 0), abs=0.001)


@pytest.mark.parametrize("noise", [0, 0.2, 0.5])
def test_the_share_of_random_labels_is_found(noise):
    truth = 4 * torch.randn(3000, 6)
    targets = torch.randint(6, (3000,)).where(torch.rand(3000) < noise, drawn(distill.CLASSIFICATION, truth))
    assert learn_trust(distill.CLASSIFICATION, truth, truth, targets).noise == pytest.approx(noise)


def test_a_rare_outcome_that_both_models_miss_is_not_taken_for_noise():
    sure = torch.tensor([[9.0, -9.0]]).repeat(400, 1)
    assert learn_trust(distill.CLASSIFICATION, sure, sure, (torch.arange(400) < 20).long()).noise == 0


def test_where_labels_are_noisy_they_count_for_less_and_the_gate_is_flat():
    # Halving the mean of two squared errors gives each a pull of ½ its miss, and so does a weight of ½.
    method, state, site = begin(REGRESSION | LEARNED, [[0.0], [0.0]], [1.0, 1.0])
    state, _ = method.client_update(state, weights([[1.0], [5.0]]), replace(site, trusts=[Trust(noise=0.5)]))
    close(state, [[0.5 + 0.5], [0.5 + 2.5]])


@pytest.mark.parametrize(
    ("settings", "trusts", "weight"),
    [
        (LEARNED, [], 0.5),
        (LEARNED, [Trust(0.5), Trust(2)], 1.25 * 0.5),
        (LEARNED | {"gate.constant": 0.25}, [Trust(2)], 0.25),
        ({}, [Trust(2)], 0.5),
    ],
)
def test_without_validation_rows_a_fit_goes_by_its_folds_or_else_by_the_gate(settings, trusts, weight):
    method, state, site = begin(REGRESSION | settings, [[0.0]], [0.0])
    close(method.client_update(state, weights([[1.0]]), replace(site, trusts=trusts))[0], [[2 * weight]])


@pytest.mark.parametrize(("held_out", "weight"), [(0.0, 0), (1.0, 1)])
def test_the_validation_rows_decide_how_far_the_proxy_pulls(held_out, weight):
    method, state, site = begin(REGRESSION | LEARNED, [[0.0]] * 4, [0.0], validation=samples([held_out] * 3, first=1))
    close(method.client_update(state, weights([[1.0]] * 4), site)[0], [[2 * weight], [0], [0], [0]])


@pytest.mark.slow
def test_each_arms_last_fit_takes_the_mean_of_its_own_folds(tmp_path, monkeypatch):
    found, learn = [], backward._trust
    monkeypatch.setattr(backward, "_trust", lambda *given: found.append(learn(*given)) or found[-1])
    run(tmp_path, tiny(LEARNED | {"folds": 2, "rounds": 1, "data.sites": 2, "data.samples": 100}))
    levels = torch.tensor([trust.level for trust in found]).view(2, 3, 2)  # sites, fits, arms
    assert len(levels.unique()) == 12
    torch.testing.assert_close(levels[:, 2], levels[:, :2].mean(1))


@pytest.mark.slow
def test_a_site_with_wrong_labels_is_told_so_and_the_coordinator_is_not(tmp_path):
    settings = {"method": "fedekd-plus", "twin": False, "rounds": 4, "data.samples": 1500, "train.epochs": 2}
    run(tmp_path, tiny(settings | {"stress.noisy-labels": {"site-0": 0.4}}))
    noisy, sound = (tmp_path / "sites" / name for name in ("site-0", "site-1"))
    assert json.loads((noisy / "verdict.json").read_text())["metrics"]["wrong-labels"] == pytest.approx(0.4, abs=0.1)
    assert "labels look wrong" in (noisy / "report.html").read_text()
    assert "labels look wrong" not in (sound / "report.html").read_text()
    assert "Trust in the proxy" in (sound / "report.html").read_text()
    assert "wrong" not in (tmp_path / "result.json").read_text()
