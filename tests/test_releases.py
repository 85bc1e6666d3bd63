"""The budget, the noise, and the one update that a site gives for a round."""

import math
import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import kstest, norm
from support import tiny

from fedekd_app.config.policy import Policy
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.privacy import fixedpoint, noise
from fedekd_app.privacy.accountant import cost_of, delta_of, epsilon_of
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import WEIGHT, Releases
from fedekd_app.storage import tensorfile

SECURE = {"privacy.secure-sum": True}
NAMES = ["a", "b", "c", "d"]
UPDATE = {"w": torch.tensor([1.5, -2.0])}
# One Gaussian at ε = 1 and δ = 1e-5 needs σ = 3.7306 (Balle and Wang, 2018), and these runs have two rounds.
DEVIATION = 3.7306 * 2**0.5


@pytest.mark.parametrize(("epsilon", "mu"), [(0, 1), (1, 1), (1, 0.25), (8, 1.7), (100, 10)])
def test_delta_is_the_mass_by_which_one_gaussian_exceeds_the_other(epsilon, mu):
    def excess(x):
        return (math.exp(-((x - mu) ** 2) / 2) - math.exp(epsilon - x**2 / 2)) / math.sqrt(2 * math.pi)

    crossing = epsilon / mu + mu / 2
    assert delta_of(epsilon, mu) == pytest.approx(quad(excess, crossing, crossing + 20, epsabs=0)[0], rel=1e-8)


def test_the_budget_agrees_with_the_analytic_gaussian_mechanism():
    assert cost_of(1, 1e-5) ** -0.5 == pytest.approx(3.7306, abs=1e-4)
    for epsilon in (0.01, 1, 8, 100):
        assert epsilon_of(cost_of(epsilon, 1e-5), 1e-5) == pytest.approx(epsilon)
    assert epsilon_of(1, 1e-5) == pytest.approx(4.3772, abs=1e-4)
    assert epsilon_of(0, 1e-5) == epsilon_of(1e-14, 1e-5) == 0 and epsilon_of(1e4, 1e-5) == float("inf")


def test_no_seed_reproduces_the_noise():
    drawn = []
    for _ in range(2):
        torch.manual_seed(0)
        drawn.append(noise.with_noise({"w": torch.ones(50_000)}, 2.0)["w"])
    assert abs(torch.corrcoef(torch.stack(drawn))[0, 1]) < 0.03
    assert drawn[0].mean() == pytest.approx(1, abs=0.06) and drawn[0].std() == pytest.approx(2, rel=0.02)


def test_the_noise_is_normal_to_its_ends_and_leaves_counters_and_types_alone(monkeypatch):
    update = {"w": torch.zeros(100, 200, dtype=torch.float64), "steps": torch.tensor(7)}
    monkeypatch.setattr(noise, "urandom", np.random.default_rng(0).bytes)
    noised = noise.with_noise(update, 3.0)
    assert kstest(noised["w"].flatten(), norm(0, 3).cdf).pvalue > 0.01 and noised["steps"] == 7
    assert noised["w"].dtype == torch.float64 and torch.equal(noised["w"], noised["w"].float().double())
    for byte, sign in ((b"\x00", -1), (b"\xff", 1)):
        monkeypatch.setattr(noise, "urandom", byte.__mul__)
        assert noise.with_noise({"w": torch.zeros(())}, 1.0)["w"] == pytest.approx(sign * norm.isf(2.0**-53))


def offered(folder, round=1, changes=None, policy=None, plan="plan"):
    settings = tiny(SECURE | (changes or {}))
    sites = {name: Releases(folder / name, name, plan, settings, policy or Policy(), False) for name in NAMES}
    for site in sites.values():
        site.begin(UPDATE)
    return sites, {
        name: site.offer(site.admit(round, 0, UPDATE, 1.0), UPDATE, 1, Keyring.simulated(name, NAMES))
        for name, site in sites.items()
    }


def test_a_site_gives_one_masked_vector_for_a_round_and_an_update_joins_one_set_of_peers(tmp_path):
    (sites, offers), keyring = offered(tmp_path), Keyring.simulated("a", NAMES)
    first = sites["a"].masked(1, offers, keyring)
    assert "secret" not in tensorfile.load(sites["a"].path)[1]["key"]
    restarted, again = offered(tmp_path)
    assert again == offers and (restarted["a"].masked(1, offers, keyring) == first).all()
    with pytest.raises(RefusedError, match="another cohort") as refused:
        sites["a"].masked(1, {name: offers[name] for name in "abc"}, keyring)
    assert refused.value.code == "given"
    with pytest.raises(RefusedError, match="after making an update for round 1"):
        sites["a"].admit(1, 0, {"w": torch.zeros(2)}, 1.0)
    _, later = offered(tmp_path, 2)
    assert later["a"] != offers["a"]
    with pytest.raises(RefusedError, match="already in a sum with other sites") as refused:
        sites["a"].masked(2, {name: later[name] for name in "abc"}, keyring)
    assert refused.value.code == "given"


def test_sites_that_were_sent_different_weights_do_not_sum(tmp_path):
    sites, offers = offered(tmp_path)
    asked = {name: site.admit(2, 0, {"w": torch.ones(2) * (name == "a")}, 1.0) for name, site in sites.items()}
    offers = {name: sites[name].offer(asked[name], UPDATE, 1, Keyring.simulated(name, NAMES)) for name in NAMES}
    masked = [sites[name].masked(2, offers, Keyring.simulated(name, NAMES)) for name in NAMES]
    for words in (fixedpoint.total(masked), fixedpoint.total(masked[1:]), masked[0]):
        assert (abs(words.view(np.int64)) > 2**36).all()  # the true sums are under 2³⁵
    for other in (UPDATE | {"padding": torch.zeros(9)}, {"w": torch.zeros(3)}, {"w": UPDATE["w"].cfloat()}, {}):
        with pytest.raises(SettingsError, match="the plan's keys, shapes and types"):
            sites["a"].admit(3, 0, other, 1.0)


@pytest.mark.parametrize(("round", "accepted", "used"), [(2, 1, True), (2, 0, False), (3, 1, False)])
def test_a_key_offered_ahead_serves_only_the_next_round_from_this_rounds_state(round, accepted, used, tmp_path):
    sites, offers = offered(tmp_path, changes={"rounds": 3})
    for name, site in sites.items():
        site.masked(1, offers, Keyring.simulated(name, NAMES))
    ahead, site, keyring = (
        {name: sites[name].offer_ahead() for name in NAMES},
        sites["a"],
        Keyring.simulated("a", NAMES),
    )
    assert not {*ahead.values()} & {*offers.values()}
    assert (site.offer(site.admit(round, accepted, UPDATE, 1.0), UPDATE, 1, keyring) == ahead["a"]) == used
    with pytest.raises(RefusedError, match="no pinned key"):
        site.masked(round, ahead | {"b": offers["b"]}, keyring)
    if used:
        site.masked(round, ahead, keyring)
    with pytest.raises(RefusedError):
        site.masked(round, {name: ahead[name] for name in "abc"}, keyring)


@pytest.mark.parametrize("given", [False, True])
def test_a_round_that_release_0_2_left_open_goes_on_unless_its_vector_has_left(given, tmp_path):
    (sites, offers), keyring = offered(tmp_path), Keyring.simulated("a", NAMES)
    if given:
        sites["a"].masked(1, offers, keyring)
    tensors, note = tensorfile.load(sites["a"].path)
    tensorfile.save(sites["a"].path, tensors, note.pop("key") | {key: note[key] for key in note.keys() - {"ahead"}})
    with pytest.raises(RefusedError, match="an earlier release") if given else nullcontext():
        sites["a"].masked(1, offered(tmp_path)[1], keyring)


def test_too_small_a_cohort_is_refused(tmp_path):
    (sites, offers), keyring = offered(tmp_path, policy=Policy(min_peers=3)), Keyring.simulated("a", NAMES)
    for names, code, said in (("ab", "peers", "a sum of 2 site"), ("abc", "policy-min-peers", "has 2 other sites")):
        with pytest.raises(RefusedError, match=said) as refused:
            sites["a"].masked(1, {name: offers[name] for name in names}, keyring)
        assert refused.value.code == code


def test_a_plan_that_changes_between_the_two_exchanges_gets_nothing(tmp_path):
    _, offers = offered(tmp_path, changes={"privacy.epsilon": 1})
    without_noise, _ = offered(tmp_path, plan="another plan")
    with pytest.raises(RefusedError, match="no pinned key"):
        without_noise["a"].masked(1, offers, Keyring.simulated("a", NAMES))


@pytest.mark.parametrize(("whole", "folds", "variance"), [(False, 1, 1), (True, 1, 4), (False, 2, 2)])
def test_a_sum_holds_the_noise_that_epsilon_needs(whole, folds, variance, tmp_path, monkeypatch):
    monkeypatch.setitem(UPDATE, "w", torch.ones(20_000))
    sites, offers = offered(tmp_path, 1, {"privacy.epsilon": 1, "folds": folds}, Policy(whole_noise=whole))
    masked = [site.masked(1, offers, Keyring.simulated(name, NAMES)) for name, site in sites.items()]
    total = fixedpoint.decode(fixedpoint.total(masked), UPDATE | {WEIGHT: torch.ones(())}, 4)
    assert float((total["w"] - 4).square().mean().sqrt()) == pytest.approx(DEVIATION * variance**0.5, rel=0.03)
    assert total[WEIGHT] == 4 and sites["a"].epsilon() == epsilon_of(cost_of(1, 1e-5) / 2, 1e-5)


def alone(folder, changes=None):
    return Releases(folder / "a", "a", "plan", tiny({"privacy.epsilon": 1} | (changes or {})), Policy(), False)


@pytest.mark.parametrize(("folds", "begun_by_0_2", "variance"), [(1, False, 1), (5, False, 5), (5, True, 6)])
def test_with_no_secure_sum_a_site_adds_the_whole_noise(folds, begun_by_0_2, variance, tmp_path):
    site, update = alone(tmp_path, {"folds": folds}), {"w": torch.full((20_000,), 50.0)}
    site.begin(update)
    if begun_by_0_2:
        note = tensorfile.load(site.path)[1]
        tensorfile.save(site.path, {}, {key: note[key] for key in note.keys() - {"fits"}})
    sent = site.noised(site.admit(1, 0, update, 1.0), update)["w"]
    assert float((sent - 50).square().mean().sqrt()) == pytest.approx(DEVIATION * variance**0.5, rel=0.03)


def test_each_round_is_noised_and_paid_for_once(tmp_path):
    site, sent = alone(tmp_path), []
    assert site.rounds_left() == 2 and site.cost == cost_of(1, 1e-5) / 2
    site.begin(UPDATE)
    assert site.rounds_left() == 2 and site.epsilon() == 0
    for round in (1, 1, 2, 2):
        site.begin(UPDATE)
        sent.append(site.noised(site.admit(round, round - 1, UPDATE, 1.0), UPDATE)["w"].tolist())
        assert site.rounds_left() == 2 - round
    assert sent[0] == sent[1] != sent[2] == sent[3] and site.epsilon() == 1
    for round, accepted, mean_samples in ((1, 0, 1.0), (2, 0, 1.0), (2, 1, 2.0)):
        with pytest.raises(RefusedError) as refused:
            site.admit(round, accepted, UPDATE, mean_samples)
        assert refused.value.code == "given"
    paid = [site.payment(1), site.payment(2)]
    site.path.unlink()
    site.begin(UPDATE)
    assert len({*paid, site.payment(1)}) == 3


def test_a_release_reaches_the_disk_before_it_is_given(tmp_path, monkeypatch):
    site, synced = replace(alone(tmp_path), durable=True), []
    site.begin(UPDATE)
    monkeypatch.setattr(os, "fsync", synced.append)
    site.noised(site.admit(1, 0, UPDATE, 1.0), UPDATE)
    assert synced


def test_a_secure_sum_without_epsilon_is_the_exact_weighted_sum(tmp_path):
    sites = {name: Releases(tmp_path / name, name, "plan", tiny(SECURE), Policy(min_peers=2), False) for name in "abc"}
    offers = {}
    for weight, (name, site) in enumerate(sites.items(), 1):
        site.begin(UPDATE)
        offers[name] = site.offer(site.admit(1, 0, UPDATE, 1.0), UPDATE, weight, Keyring.simulated(name, NAMES))
    assert sites["a"].rounds_left() == 2
    with pytest.raises(RefusedError, match="round 2 has no update"):
        sites["a"].masked(2, offers, Keyring.simulated("a", NAMES))
    masked = [site.masked(1, offers, Keyring.simulated(name, NAMES)) for name, site in sites.items()]
    total = fixedpoint.decode(fixedpoint.total(masked), UPDATE | {WEIGHT: torch.ones(())}, 3)
    assert total["w"].tolist() == [9, -12] and total[WEIGHT] == 6
    assert sites["a"].rounds_left() == 1 and sites["a"].cost == 0
