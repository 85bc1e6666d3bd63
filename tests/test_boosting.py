"""Boosting finds what a line cannot, says truly how well it does on unseen rows, and costs a line nothing."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from support import run, scores

from fedekd_app import predict
from fedekd_app.config.defaults import migrated
from fedekd_app.config.identity import first_difference
from fedekd_app.config.loading import expand, load_settings, written
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.personalize.boosting import boost
from fedekd_app.personalize.stacking import _simplex
from fedekd_app.reporting.display import describe_predictor
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.multi_label import MultiLabel
from fedekd_app.tasks.regression import Regression
from fedekd_app.tasks.survival import Survival
from fedekd_app.training.vectors import Vectors

pytestmark = pytest.mark.usefixtures("no_pages")
TWO = Classification(classes=("no", "yes"))
TABLE = {"task.target": "y", "task.numeric": "a,b,c", "task.classes": "no,yes", "task.metric": "log-loss"}


def rows(count, seed=0):
    """Inputs, a signal that no sum of curves can follow, and logistic noise."""
    rng = np.random.default_rng(seed)
    inputs = torch.tensor(rng.normal(size=(count, 3))).float()
    return inputs, 3 * (inputs[:, 0] * inputs[:, 1]).sign(), torch.tensor(rng.logistic(size=count)).float()


def vectors(inputs, targets):
    return Vectors(inputs, targets, torch.arange(len(inputs)) % 4, torch.zeros(0, 2))


def hospitals(folder, changes=None, sites=2):
    given = TABLE | {"rounds": 4, "train.epochs": 1, "model.private": "mlp-small"}
    for seed in range(sites):
        inputs, signal, noise = rows(400, seed)
        frame = pd.DataFrame(inputs.numpy(), columns=list("abc")).round(3)
        frame.assign(y=np.where(signal + 2 * inputs[:, 2] + noise > 0, "yes", "no")).to_csv(
            folder / f"h{seed}.csv", index=False
        )
        given[f"sites.h{seed}.data"] = str(folder / f"h{seed}.csv")
    return load_settings(None, expand(given | (changes or {})))


@pytest.mark.parametrize(
    ("task", "label"),
    [
        (TWO, lambda value: (value > 0).long()),
        (Regression(), lambda value: value / 3),
        (Survival(time="t", event="e", horizons=[1]), lambda value: torch.stack([(-value).exp(), value > -5], 1)),
        (MultiLabel(classes=("x", "y")), lambda value: torch.stack([value > 0, value < -1], 1).float()),
    ],
    ids=lambda given: getattr(given, "kind", ""),
)
def test_every_kind_learns_an_interaction_and_held_out_rows_tell_how_well(task, label):
    (inputs, signal, noise), (fresh, *parts) = rows(600), rows(2000, seed=1)
    targets, unseen = label(signal + noise), label(sum(parts))
    trees, held_out = boost(vectors(inputs, targets), task)

    def gain(outputs, targets):
        prior = task.prior(targets, task.outputs).expand(len(targets), -1)
        return float((task.loss(prior, targets) - task.loss(outputs, targets)).mean())

    assert gain(trees(fresh), unseen) > 0.3
    assert gain(held_out, targets) == pytest.approx(gain(trees(fresh), unseen), rel=0.25)
    assert gain(trees(inputs), targets) > 1.05 * gain(held_out, targets)


def test_trees_leave_a_true_model_nearly_as_it_is():
    inputs, signal, noise = rows(200)
    start = torch.stack([torch.zeros(200), signal], 1)
    trees, held_out = boost(vectors(inputs, (signal + noise > 0).long()), TWO, start)
    assert trees(inputs).abs().mean() < 0.05 and (held_out - start).abs().mean() < 0.05


def test_a_site_too_small_to_split_gets_its_prior():
    targets = torch.tensor([0, 0, 0, 0, 0, 0])
    trees, held_out = boost(vectors(torch.randn(6, 3), targets), TWO)
    outputs = trees(torch.randn(5, 3))
    assert held_out.isfinite().all() and (outputs == outputs[0]).all() and 0.85 < outputs[0].softmax(0)[0] < 1


@pytest.mark.parametrize(("members", "points"), [(1, 1), (2, 11), (4, 286), (6, 252)])
def test_more_members_do_not_make_the_grid_large(members, points):
    grid = _simplex(members)[0]
    assert len(grid.unique(dim=0)) == points and grid.sum(1).tolist() == pytest.approx([1] * points)


def test_a_run_from_before_boosting_resumes_without_it():
    given = expand(TABLE | {"sites.a.data": "a"})
    today = load_settings(None, given)
    stored = today.model_dump(mode="json")
    assert stored["personalize"].pop("boosting")
    then = {key: value for key, value in today.identity().items() if key != "personalize.boosting"}
    assert settings_to_run(written(None, given), migrated(stored)).identity() == then
    assert "personalize.boosting" in first_difference(then, today.identity())


@pytest.mark.slow
def test_both_arms_gain_from_boosting_and_the_export_is_what_was_scored(tmp_path):
    boosted = run(tmp_path / "on", hospitals(tmp_path))
    plain = run(tmp_path / "off", hospitals(tmp_path, {"personalize.boosting": False}))
    for key in ("score", "local_score"):
        assert all(value < scores(plain, key)[site] - 0.1 for site, value in scores(boosted, key).items())
    home = tmp_path / "on/sites/h0"
    weights = {one["role"]: one["weight"] for one in json.loads((home / "model/model.json").read_text())["members"]}
    chosen = boosted["sites"]["h0"]["predictor"]
    assert chosen["boosted"] > 0.1 and weights["proxy"] == pytest.approx(chosen["proxy"] + chosen["boosted"])
    tested = pd.read_csv(home / "test.csv")
    found = predict(home / "model", tmp_path / "h0.csv").probabilities[tested["id"], 1]
    np.testing.assert_allclose(found, tested["p_yes"], atol=1e-5)


@pytest.mark.slow
def test_a_lone_site_gains_exactly_nothing(tmp_path):
    assert run(tmp_path / "out", hospitals(tmp_path, sites=1))["sites"]["h0"]["delta"] == 0


def test_a_report_names_every_member_of_the_blend():
    site = SiteResult(predictor={"proxy": 0.18, "linear": 0.001, "boosting": 0.62, "boosted": 0.2})
    assert describe_predictor(site) == "62% boosting, 20% boosted, 18% proxy"
