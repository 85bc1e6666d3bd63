"""Which of a site's inputs go into the federation's sums."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from test_consensus import features, federate

from fedekd_app.config.holdings import Holdings, exposed_sites
from fedekd_app.distill import REGRESSION
from fedekd_app.methods.consensus import agreed_weights
from fedekd_app.training.linear import PENALTIES
from fedekd_app.training.vectors import Standard, Vectors

INPUTS = ("age", "dose", "crp", "age", "dose", "crp", "ward", "ward", "ward", "arm", "arm")
ROWS = torch.tensor([[1.0, 0, 3, 0, 1, 0, 1, 0, 0, 1, 0], [-1, 0, 5, 0, 1, 0, 0, 1, 0, 0, 1]]).repeat(5, 1)


def vectors(peers=()):
    holdings = Holdings(INPUTS, frozenset({"crp", "arm"}), frozenset({"dose"}), tuple(map(frozenset, peers)))
    units = torch.tensor([[60.0, 10], [2, 1], [0, 1]]).double()
    return Vectors(ROWS, torch.zeros(10), torch.zeros(10), units, levels=(3, 2), holdings=holdings)


def test_a_lacked_column_and_its_flag_add_nothing_and_own_columns_have_no_place():
    shared = vectors().shared()
    assert shared.inputs[0].tolist() == [1, 0, 0, 0, 1, 0, 0] and shared.levels == (3,)
    assert shared.held.tolist() == [True, False, True, False, True, True, True]
    assert shared.moments()[:2].tolist() == [[10, 0, 10, 0, 10, 10, 10], [600, 0, 0, 0, 5, 5, 0]]
    elsewhere = Standard(torch.ones(7).double(), torch.ones(7).double())
    assert not shared.without_small_cells().on(elsewhere, shared.inputs)[:, [1, 3]].any()


def test_a_column_that_two_sites_hold_stays_at_home():
    own = vectors([["dose"], ["ward"], []])
    assert own.holdings.home == {"crp", "arm", "ward"}
    assert not own.shared().inputs[:, 4:].any() and not own.shared().moments()[:, 4:].any()
    assert own.holdings.alone().summed == {"age", "crp", "ward", "arm"}


def test_the_federations_values_take_their_places_among_the_sites():
    assert vectors().widened(torch.arange(1.0, 8)).tolist() == [1, 0, 0, 3, 0, 0, 5, 6, 7, 0, 0]
    standard = vectors().standard(Standard(torch.full((7,), 50.0).double(), torch.full((7,), 9.0).double()))
    assert standard.centre[[0, 2]].tolist() == [50, 4] and standard.scale[[0, 2]].tolist() == [9, 1]


def test_a_cohort_exposes_the_last_holders_of_a_column_or_of_a_pair():
    peers = {"a": set(), "b": set(), "c": set(), "d": {"dose"}, "e": {"ward"}, "f": {"dose", "ward"}}
    assert exposed_sites(peers, "abcdef") == exposed_sites(peers, "abc") == {}
    assert exposed_sites(peers, "abdef") == dict.fromkeys("ab", "'dose' and 'ward'")
    assert exposed_sites(peers, "def") == {"e": "'dose'", "d": "'ward'"}
    assert exposed_sites({"a": set(), "b": set(), "c": {"dose"}, "d": {"dose"}}, "acd") == {}  # it stays at home


def test_admm_fits_each_input_from_the_sites_that_hold_it():
    sites = [features(rows, seed, REGRESSION) for seed, rows in enumerate((60, 150, 300))]
    sites[2] = replace(sites[2], holdings=Holdings(tuple("abcdef"), lacks=frozenset("b")))
    totals = federate(sites, REGRESSION, 30)
    assert totals["lacking"].tolist() == [0, 300, 0, 0, 0, 0, 0]
    rows = np.hstack(
        [torch.cat([own.inputs * own.held for own in sites]), np.repeat(30 * np.eye(3), (60, 150, 300), 0)]
    )
    expected = Ridge(float(PENALTIES[3]) / 2).fit(rows, torch.cat([own.targets for own in sites])).coef_[:6]
    assert agreed_weights(REGRESSION, totals)[-1, 3, 0, :-1].numpy() == pytest.approx(expected, abs=0.01)
