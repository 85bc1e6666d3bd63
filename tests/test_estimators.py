"""A private model that is no network: it learns through the gate, joins the blend, and is exported with no code."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support import class_folders, cli, run
from test_boosting import TWO, hospitals, rows, vectors
from test_steps import begin

from fedekd_app import FedeKDError, predict
from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.inference.export import Exported
from fedekd_app.models.build import Recipe
from fedekd_app.models.wrappers import Member
from fedekd_app.personalize.pupil import Pupil
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.tasks.regression import Regression

pytestmark = pytest.mark.usefixtures("no_pages")

CODE = """
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

def patches(shape):
    from torch import nn
    return nn.Sequential(nn.AvgPool2d(3), nn.Flatten())
def blind(shape):
    from torch import nn
    return nn.Sequential(nn.Threshold(9, 1), nn.Flatten(), nn.Linear(shape[1] * shape[2], 3))
def forest(shape, outputs):
    return RandomForestClassifier(10, min_samples_leaf=5)
def neighbours():
    return make_pipeline(StandardScaler(), KNeighborsClassifier(15))
def regressor():
    return HistGradientBoostingRegressor(max_iter=15)
class Homemade(ClassifierMixin, BaseEstimator):
    def fit(self, rows, labels):
        self.classes_ = sorted(set(labels))
        return self
    def predict_proba(self, rows): ...
"""
REGRESSION = {"task.kind": "regression", "task.classes": [], "task.target": "c", "task.numeric": "a,b"}
REGRESSION["task.metric"] = "rmse"


def with_model(folder, model, changes=None):
    (folder / "own_estimators.py").write_text(CODE)
    own = {"sites.h0.model": model, "sites.h0.code-dir": str(folder)} if model else {}
    return hospitals(folder, own | {"rounds": 3} | (changes or {}))


def as_scored(folder):
    """The members, once `predict` has given the test rows' own figures with no code and no trust."""
    home = folder / "out/sites/h0"
    tested, found = pd.read_csv(home / "test.csv"), predict(home / "model", folder / "h0.csv")
    values = np.array(found.predictions) if found.probabilities is None else found.probabilities[:, 1]
    np.testing.assert_allclose(values[tested["id"]], tested.get("p_yes", tested["prediction"]), atol=1e-4)
    return {one["role"]: one for one in json.loads((home / "model/model.json").read_text())["members"]}


def test_weighted_examples_have_the_slope_of_the_gated_loss():
    for task, targets in ((TWO, torch.tensor([0, 1, 1])), (Regression(), torch.tensor([1.0, -2, 0]))):
        outputs, teacher = torch.randn(3, task.outputs, requires_grad=True), torch.randn(3, task.outputs)
        gate = torch.tensor([0.0, 0.3, 0.9])
        places, labels, weights = map(torch.tensor, task.examples(targets.numpy(), teacher, gate.numpy()))
        gated = task.loss(outputs, targets) + gate * task.distance(teacher, outputs)
        losses = (gated.sum(), (weights * task.loss(outputs[places], labels)).sum())
        assert torch.allclose(*(torch.autograd.grad(loss, outputs)[0] for loss in losses), atol=1e-5)


@pytest.mark.parametrize("model", [None, pytest.param("forest", marks=pytest.mark.slow)])
def test_it_learns_from_the_proxy_as_far_as_the_gate_is_open(model):
    if model:
        from sklearn.ensemble import RandomForestClassifier

        model = RandomForestClassifier(20, min_samples_leaf=3)
    inputs, fresh, noise = rows(150)[0], rows(1000, seed=1)[0], 2 * rows(150)[2]

    def truth(inputs):
        return torch.stack([torch.zeros(len(inputs)), inputs.sum(1)], 1)

    def error(gate, teacher=truth):
        method, _, site = begin({"gate.lambda-kd": 3, **gate}, [[0.0, 0.0]], [0])
        own = vectors(inputs, (2 * inputs.sum(1) + noise > 0).long())
        pupil = Pupil(replace(site, task=TWO, vectors=lambda: own), Recipe(model))
        taught = pupil.in_place({"proxy": Member(None, held_out=teacher(inputs))}, method)["private"]
        return float(TWO.distance(truth(fresh), taught.model(fresh)).mean())

    shut = error({"gate.constant": 0})
    assert error({}) < 0.8 * shut < error({}, lambda inputs: truth(inputs.roll(1, 0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes", "summary"),
    [
        ("boosting", {"method": "fedekd"}, "gradient-boosted trees"),
        ("own_estimators:forest", {"folds": 2}, "scikit-learn's RandomForestClassifier"),
        ("own_estimators:neighbours", {"method": "local"}, "scikit-learn's Pipeline"),
        ("own_estimators:regressor", REGRESSION, "scikit-learn's HistGradientBoostingRegressor"),
    ],
    ids=["boosting", "forest", "neighbours", "regressor"],
)
def test_a_sites_own_model_is_exported_as_it_was_scored(model, changes, summary, tmp_path):
    result = run(tmp_path / "out", with_model(tmp_path, model, changes))
    (tmp_path / "own_estimators.py").unlink()
    if "folds" in changes:  # the exported fit has seen every row
        assert len(predict(tmp_path / "out/sites/h0/model", tmp_path / "h0.csv").ids) == 400
        assert result["sites"]["h0"]["twin_score"] < result["sites"]["h1"]["twin_score"] - 0.05
        cli("export", tmp_path / "out/sites/h0/model", "--out", tmp_path / "m.onnx")
    else:
        assert as_scored(tmp_path)["private"]["summary"] == summary


@pytest.mark.slow
@pytest.mark.parametrize(("rival", "changes"), [("Boosting", {}), ("PooledLinear", {}), ("PooledLinear", REGRESSION)])
def test_a_yardstick_is_exported_as_it_was_scored(rival, changes, tmp_path):
    method = {"method": f"fedekd_app.methods.rivals:{rival}", "rounds": 1, "twin": False}
    run(tmp_path / "out", with_model(tmp_path, None, method | changes))
    assert as_scored(tmp_path)["private"]["kind"] == "estimator"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("own_estimators:Homemade", {}, "skl2onnx cannot convert Homemade"),
        ("sklearn.svm:LinearSVC", {}, "needs a classifier that has predict_proba"),
        ("own_estimators:forest", REGRESSION, "needs a regressor"),
        ("boosting", {"method": "fml"}, "fml trains only networks"),
        ("boosting", {"gate.energy": "feature"}, "this site's model is no network"),
        ("frozen/own_estimators:patches", {}, "needs images"),
        (None, {"method": "fedekd", "model.proxy": "boosting"}, "can only be a private model"),
    ],
)
def test_what_cannot_work_is_refused_before_training(model, changes, cause, tmp_path):
    settings = with_model(tmp_path, model, changes)
    with pytest.raises(FedeKDError, match=cause):
        ConfiguredSite("h0", "trial", settings, settings.sites["h0"], tmp_path, cache_dir()).join(0, {})


@pytest.mark.slow
@pytest.mark.parametrize("shared", [{"model.encoder": "own_estimators:blind"}, {}], ids=["another encoder", "pixels"])
def test_a_sites_own_encoder_sees_what_the_federations_cannot_and_is_not_loaded_unasked(shared, tmp_path):
    (tmp_path / "own_estimators.py").write_text(CODE)
    given = {"rounds": 2, "task.classes": "a,b", "task.image": [1, 12, 12], "task.metric": "accuracy", **shared}
    given |= {"model.code-dir": str(tmp_path), "train.epochs": 1, "sites.h0.model": "frozen/own_estimators:patches"}
    for seed in range(2):
        given[f"sites.h{seed}.data"] = str(class_folders(tmp_path / f"h{seed}", "ab", 25, seed))
    own, other = run(tmp_path / "out", load_settings(None, expand(given)))["sites"].values()
    assert own["score"] == own["local_score"] == 1 and (other["score"] < 0.7 or not shared)
    home = tmp_path / "out/sites/h0"
    with pytest.raises(FedeKDError, match="needs the code 'own_estimators:patches'"):
        Exported.open(home / "model").heads()
    found, tested = predict(home / "model", tmp_path / "h0", code_dir=tmp_path), pd.read_csv(home / "test.csv")
    np.testing.assert_allclose(
        found.probabilities[list(map(found.ids.index, tested["id"])), 1], tested["p_b"], atol=1e-4
    )
