"""The table proxy: Newton steps on summed Hessians, curves, and columns that only some sites hold."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from test_steps import begin

from fedekd_app.config.holdings import Holdings
from fedekd_app.config.loading import expand, load_settings
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.newton import NewtonMethod
from fedekd_app.methods.registry import method_for
from fedekd_app.training.additive_fits import FOLDS
from fedekd_app.training.vectors import Vectors

NAMES = ("a", "b", "c")
REGRESSION = {"task.kind": "regression", "task.classes": []}


def line(x):
    return x @ np.array([1.0, -0.7, 0.4])


def valley(x):
    return 2 * np.abs(x[:, 0]) - 1.6


def rows(count, seed, signal=line, shift=0.0, regression=False, **holdings):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    y = torch.tensor(signal(x) + shift + rng.logistic(size=count))
    inputs = torch.cat([torch.tensor(x).float(), torch.zeros(count, 3)], 1)
    vectors = Vectors(
        inputs,
        y.float() if regression else (y > 0).long(),
        torch.arange(count) % FOLDS,
        torch.tensor([[0.0, 1.0]] * 3).double(),
        holdings=Holdings(NAMES * 2, **holdings),
    )
    return replace(vectors, inputs=inputs * vectors.held)


class Federation:
    def __init__(self, sites, changes=None, exposed=False):
        task = {"task.target": "y", "task.numeric": NAMES, "task.classes": ["no", "yes"], "sites.one": {}}
        settings = load_settings(None, expand(task | (changes or {})))
        self.method, self.server = method_for(settings), {}
        self.method.__dict__["_taught"] = lambda state, *_: state
        _, state, site = begin({}, [[0.0, 0.0]], [0])
        self.sites = [replace(site, task=settings.task, vectors=lambda v=v: v, exposed=exposed) for v in sites]
        self.states, self.broadcast = [state] * len(sites), self.method.first_broadcast({})

    def run(self, rounds, absent=()):
        for _ in range(rounds):
            self.sent = []
            for place in set(range(len(self.sites))) - set(absent):
                self.states[place], sent = self.method.client_update(
                    self.states[place], self.broadcast, self.sites[place]
                )
                self.sent.append(sent)
            payloads = Payloads(self.broadcast, self.sent, [], len(self.sites), False)
            self.server, self.broadcast = self.method.aggregate(self.server, payloads)
        return self

    def final(self, place=0):
        return self.method.finalize(self.states[place], self.broadcast, self.sites[place])["proxy"]

    @property
    def straight(self):
        """The slopes of the fit on all rows, with no curves and λ = 4, per unit of each column."""
        return (self.broadcast["weights"][FOLDS, 7, 0, :3] / self.broadcast["scale"][:3]).numpy()


def pooled(sites, model):
    inputs = torch.cat([site.inputs[:, :3] for site in sites]).numpy()
    flags = np.repeat(100 * np.eye(len(sites)), [len(site.inputs) for site in sites], 0)
    model.fit(np.hstack([inputs / inputs.std(0), flags]), torch.cat([site.targets for site in sites]))
    return model.coef_.ravel()[:3] / inputs.std(0)


@pytest.mark.parametrize(("regression", "exposed"), [(False, False), (True, False), (False, True)])
def test_eight_rounds_reach_the_pooled_fit_with_an_intercept_for_each_site(regression, exposed):
    sites = [rows(200, seed, shift=seed - 1, regression=regression) for seed in range(3)]
    found = Federation(sites, REGRESSION if regression else {}, exposed).run(8)
    assert isinstance(found.method, NewtonMethod)
    expected = pooled(sites, Ridge(2) if regression else LogisticRegression(C=1 / 4, solver="newton-cholesky"))
    assert found.straight == pytest.approx(expected, abs=3e-3)


def test_a_rare_outcome_with_a_strong_predictor_does_not_overshoot():
    sites = [rows(1500, seed, lambda x: 3 * x[:, 0], shift=-7) for seed in range(2)]
    expected = pooled(sites, LogisticRegression(C=1 / 4, solver="newton-cholesky"))
    assert Federation(sites).run(8).straight == pytest.approx(expected, abs=0.1)


def test_a_site_that_misses_rounds_counts_as_it_last_stood():
    sites = [rows(200, 0), rows(200, 1, lambda x: -line(x))]
    together = Federation(sites).run(6)
    expected = together.straight
    assert together.run(3, absent=[1]).straight == pytest.approx(expected, abs=0.01)


def test_a_valley_is_found_and_a_line_stays_a_line():
    def heights(signal):
        found = Federation([rows(400, seed, signal) for seed in range(3)]).run(6)
        grid = torch.zeros(3, 6)
        grid[:, 0] = torch.tensor([-1.3, 0, 1.3])
        left, middle, right = found.final().model(grid).diff()[:, 0].tolist()
        return (left + right) / 2 - middle

    assert heights(valley) == pytest.approx(2.6, abs=0.6)
    assert abs(heights(line)) < 0.1


def test_a_column_is_fitted_by_its_holders_and_a_site_adds_its_own():
    sites = [rows(500, 0), rows(500, 1), rows(3000, 2, lacks=frozenset("b"))]
    assert Federation(sites).run(6).straight[1] == pytest.approx(-0.7, abs=0.15)
    both = Federation([rows(600, 0, own=frozenset("c"))], {"task.numeric": ["a", "b"]}).run(6)
    assert both.sent[0]["moments"].shape == (3, 4)
    with_c, without = both.final().model(torch.stack([torch.eye(6)[2], torch.zeros(6)])).diff()[:, 0].tolist()
    assert with_c - without > 0.2


def test_no_cross_term_is_summed_over_fewer_than_three_sites():
    peers = tuple(map(frozenset, ("", "a", "a", "b", "b")))
    found = Federation([rows(200, seed, lacks=lacks, peers=peers) for seed, lacks in enumerate(peers)]).run(2)
    a_with = found.sent[0]["hessian"][0]
    assert a_with[1] == 0 and a_with[2] != 0


def test_an_unmasked_hessian_does_not_show_one_patients_pair_of_values():
    own = rows(200, 0)
    nudged = own.inputs.clone()
    nudged[0, 1] += 0.05
    first = Federation([own], exposed=True).run(1)
    sent = [
        first.method.client_update(first.states[0], first.broadcast, replace(first.sites[0], vectors=lambda v=v: v))[1]
        for v in (own, replace(own, inputs=nudged))
    ]
    assert torch.equal(sent[0]["hessian"], sent[1]["hessian"]) and not torch.equal(sent[0]["right"], sent[1]["right"])


def test_the_published_proxy_comes_back_as_the_same_model():
    found = Federation([rows(300, seed, valley) for seed in range(2)]).run(5)
    published = found.method.published(found.broadcast)
    again = found.method.published(found.method.as_broadcast(published))
    assert published["curves"].abs().max() > 0.2
    assert all(torch.allclose(again[key], value, atol=1e-4) for key, value in published.items())
