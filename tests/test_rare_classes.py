"""A rare class is called, and its probability still means what it says."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, log_loss
from support import cli, run
from test_personalize import scorer

from fedekd_app import predict
from fedekd_app.config.loading import expand, load_settings

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")


def patients(path, count, seed):
    """About 3% are ill."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "b"])
    table["y"] = np.where(table.a + 0.7 * table.b + rng.logistic(size=count) > 4.1, "ill", "well")
    table.to_csv(path, index=False)
    return table


def study(folder, changes):
    given = {"rounds": 3, "twin": False, "train.batch-size": 128, "train.lr": 0.03, "model.private": "linear"}
    given |= {"task.target": "y", "task.classes": ["well", "ill"], "task.numeric": ["a", "b"]}
    for seed, name in enumerate(("north", "south")):
        patients(folder / f"{name}.csv", 1500, seed)
        given[f"sites.{name}.data"] = str(folder / f"{name}.csv")
    return run(folder / "out", load_settings(None, expand(given | changes)))["sites"]["north"]


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """Gives the folder and north's result, from one run for each set of changes."""

    @functools.cache
    def once(*changes):
        return (folder := tmp_path_factory.mktemp("study")), study(folder, dict(changes))

    return lambda changes: once(*changes.items())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task.metric": "balanced-accuracy"},
        *(pytest.param(more, marks=pytest.mark.slow) for more in ({"task.metric": "kappa"}, {"folds": 3})),
        pytest.param({"task.metric": "auroc"}, marks=pytest.mark.slow),
        pytest.param({"task.metric": "balanced-accuracy", "method": "fedekd", "train.lr": 0.2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_only_the_call_moves(changes, tmp_path, studied):
    model = studied(changes)[0] / "out/sites/north/model"
    ill = patients(tmp_path / "new.csv", 5000, 9).y == "ill"
    found = predict(model, tmp_path / "new.csv")
    called = np.array(found.predictions) == "ill"
    assert found.probabilities[:, 1].mean() == pytest.approx(ill.mean(), abs=0.015)
    assert called[ill].mean() > (0.1 if "kappa" in changes.values() else 0.5) and called[~ill].mean() < 0.45
    point = json.loads((model / "model.json").read_text())["operating_point"]
    assert np.array_equal(called, found.probabilities[:, 1] > point["thresholds"]["ill"]["probability"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "score"), [("balanced-accuracy", balanced_accuracy_score), ("kappa", cohen_kappa_score)]
)
def test_a_metric_of_calls_scores_the_calls_and_the_others_the_probabilities(metric, score, tmp_path, studied):
    folder, site = studied({"task.metric": metric})
    home = folder / "out/sites/north"
    tested = pd.read_csv(home / "test.csv")
    assert site["score"] == pytest.approx(score(tested.label, tested.prediction))
    assert site["log_loss"] == pytest.approx(log_loss(tested.label == "ill", tested.p_ill))
    pd.read_csv(folder / "north.csv").iloc[tested.id].to_csv(tmp_path / "tested.csv", index=False)
    cli("evaluate", home / "model", tmp_path / "tested.csv", "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again/result.json").read_text())["score"] == pytest.approx(site["score"])
    cli("export", home / "model", "--out", tmp_path / "model.onnx")  # which compares its calls with predict's


def test_what_is_rare_and_how_far_a_call_can_move():
    assert scorer("accuracy", [0] * 88 + [1] * 10).adjustment(3).tolist() == pytest.approx([0, np.log(89 / 11), 0])
    rare = [scorer("accuracy", [0] * (100 - count) + [1] * count).has_rare_class(2) for count in (0, 3, 14, 15, 97)]
    assert rare == [False, True, True, False, True]
