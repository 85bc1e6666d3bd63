"""A goal's threshold, the clinical figures, and what leaves a site of them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from support import class_folders, cli, result_in, run, table, table_experiment

from fedekd_app import FedeKDError, predict
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import load_settings
from fedekd_app.distill import CLASSIFICATION, MULTI_LABEL
from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.evaluation.scored import Scored
from fedekd_app.inference.external_validation import evaluate
from fedekd_app.reporting.pages.clinical_section import groups_left_behind
from fedekd_app.tasks.classification import Classification

pytestmark = pytest.mark.usefixtures("few_trees")
TWO = Classification(classes=("well", "ill"))


def logits(scores):
    return np.stack([np.zeros(len(scores)), scores], 1)


def labelled(targets, patients=None):
    return Labels(CLASSIFICATION, np.array(targets, int), None, patients)


@pytest.mark.parametrize(
    "goal, threshold",
    [
        (Goal(sensitivity=0.8), 2.5),  # of ten gaps two may go, so it lies under the second positive
        (Goal(sensitivity=0.9), 0.5),
        (Goal(specificity=0.8), 2.5),  # of five gaps one may go, so it lies over the highest negative
        (Goal(balance=True), 2.5),
    ],
)
def test_worked_thresholds(goal, threshold):
    scores = np.array([-2, -1, 0, 2, 1, 3, 4, 5, 6, 7, 8, 9, 10.0])
    point = OperatingPoint.meeting(goal, TWO, labelled([0] * 4 + [1] * 9), logits(scores))
    assert point.thresholds == {1: threshold} and not point.cautions
    assert OperatingPoint.restore(json.loads(json.dumps(point.stored(TWO))), TWO.classes) == point


def test_a_goal_is_met_on_new_patients_on_average():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        targets = np.repeat([0, 1], [40, 25])
        point = OperatingPoint.meeting(Goal(sensitivity=0.9), TWO, labelled(targets), logits(rng.normal(targets - 4)))
        found.append(CLASSIFICATION.calls(logits(rng.normal(-3, 1, 200)), point).mean())
    assert 0.9 < np.mean(found) < 0.94


def test_too_few_to_choose_by_is_said():
    few = OperatingPoint.meeting(Goal(sensitivity=0.95), TWO, labelled([0, 1, 1]), logits([0.0, 1, 2]))
    assert few.thresholds == {1: 0.5} and "takes 19 samples with 'ill'" in few.cautions[0]
    none = OperatingPoint.meeting(Goal(balance=True), TWO, labelled([0, 0]), logits([0.0, 1]))
    assert not none.thresholds and "no sample with 'ill'" in none.cautions[0]


def test_one_of_several_classes_and_each_label():
    outputs = np.array([[2.0, 1, 0], [0, 1, 3], [9, 0, 0]])
    assert CLASSIFICATION.calls(outputs, OperatingPoint(None, {2: -3.0})).tolist() == [2, 2, 0]
    assert CLASSIFICATION.calls(outputs, OperatingPoint(None, {2: 5.0})).tolist() == [0, 1, 0]
    assert MULTI_LABEL.calls(outputs, OperatingPoint(None, {0: 3.0}))[0].tolist() == [False, True, False]
    with pytest.raises(ValueError, match="say which of the 3 classes"):
        Classification(classes=list("abc")).sought(Goal(balance=True))


def test_the_figures_of_a_worked_table():
    targets, calls = np.repeat([1, 1, 0, 0], [8, 2, 12, 78]), np.repeat([1, 0, 1, 0], [8, 2, 12, 78])
    scores = calls + np.random.default_rng(0).uniform(0, 0.5, 100)
    found = diagnostics(labelled(targets), logits(scores), calls, 1)
    for name, (hits, trials) in {
        "sensitivity": (8, 10),
        "specificity": (78, 90),
        "ppv": (8, 20),
        "npv": (78, 80),
    }.items():
        assert found[name] == pytest.approx(hits / trials)
        assert found["intervals"][name] == pytest.approx(tuple(binomtest(hits, trials).proportion_ci()))
    assert found["auroc"] == pytest.approx(roc_auc_score(targets, scores))
    copied = np.tile(np.arange(100), 5)
    again = diagnostics(labelled(targets[copied], copied), logits(scores[copied]), calls[copied], 1)
    assert np.allclose(list(again["intervals"].values()), list(found["intervals"].values()))


@pytest.mark.parametrize("shift, area", [(1, 0.7602), (3, 0.9831)])
def test_the_auroc_interval_covers_the_truth_with_ten_positives(shift, area):
    rng, targets = np.random.default_rng(1), np.repeat([0, 1], [90, 10])
    found = (diagnostics(labelled(targets), logits(rng.normal(shift * targets)), targets, 1) for _ in range(300))
    ends = np.array([entry["intervals"]["auroc"] for entry in found])
    assert np.mean((ends[:, 0] <= area) & (area <= ends[:, 1])) > 0.93 and np.mean(ends[:, 1] - ends[:, 0]) < 0.4


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_balanced_loss_weighs_classes_alike_and_is_least_at_the_true_odds(multi_label):
    targets, shares = torch.tensor([0] * 19 + [1]), torch.tensor([0.95, 0.05])
    prior = shares[1:].logit() if multi_label else shares.log()
    outputs = prior.expand(20, -1).clone().requires_grad_()
    (MULTI_LABEL if multi_label else CLASSIFICATION).balanced_loss(
        prior, outputs, targets[:, None].float() if multi_label else targets
    ).backward()
    assert outputs.grad[:19, -1].sum() == pytest.approx(0.25) and outputs.grad[19, -1] == pytest.approx(-0.25)


def test_a_fold_is_called_at_a_threshold_that_its_own_patients_did_not_choose():
    def scored(*folds):
        return Scored.of([({"final": logits(np.array(scores, float))}, labelled([0, 1])) for scores in folds])

    validation, goal = scored([0, 2], [10, 12]), Goal(balance=True)
    calls = calls_on(scored([0, 3], [3, 13]), validation, TWO, validation.operating_point(goal, TWO))
    assert calls["final"].tolist() == [0, 1, 0, 1]


def test_a_group_that_joining_hurt_is_named_and_ages_are_banded():
    targets, old = np.arange(300) % 2, np.arange(300) >= 200
    right = logits(2.0 * targets - 1)
    outputs = {"final": np.where(old[:, None], -right, right), "alone": np.where(old[:, None], right, -right)}
    test = Scored(labelled(targets), outputs, np.zeros(300, int), groups={"age": list(map(str, range(1, 301)))})
    record = findings(TWO, test, calls_on(test, None, TWO, OperatingPoint()), OperatingPoint()) | {"metric": "accuracy"}
    assert list(record["groups"]["age"]) == ["under 100", "100 to under 200", "200 and over"]
    (alert,) = groups_left_behind(record, "helped")
    assert alert.startswith("Joining helped this site, but harmed the group age = 200 and over")


def rare(path, seed, rows=600):
    rng = np.random.default_rng(seed)
    data = pd.read_csv(table(path, rows, seed))
    ill = rng.uniform(size=rows) < 0.3 / (1 + np.exp((75 - data.age) / 6))
    data.assign(outcome=np.where(ill, "ill", "well")).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rare")
    file = table_experiment(folder, head='rounds = 3\nmethod = "fedekd-plus"\ntrain = { epochs = 1, batch-size = 128 }')
    for seed, name in enumerate(("north", "south", "elsewhere")):
        rare(folder / f"{name}.csv", seed)
    run(folder / "out", load_settings(file, {"sites": {"north": {"groups": ["ward"]}}}))
    return folder


@pytest.mark.slow
def test_from_a_model_with_no_goal_to_one_in_use_elsewhere(finished):
    import onnxruntime

    home, elsewhere = finished / "out/sites/north", finished / "elsewhere.csv"
    assert "ill" in predict(home / "model", elsewhere).predictions
    assert "so that a rare class is found too" in (home / "report.html").read_text()
    assert "above a probability of 0.0" in cli("threshold", home / "model", "--sensitivity", 0.85)

    found, ill = predict(home / "model", elsewhere), pd.read_csv(elsewhere).outcome == "ill"
    called = np.array(found.predictions) == "ill"
    assert called[ill].mean() > 0.75 and called[~ill].mean() < 0.55
    assert found.probabilities[:, 1].mean() == pytest.approx(ill.mean(), abs=0.03)
    tested, own = pd.read_csv(home / "test.csv"), predict(home / "model", finished / "north.csv")
    assert [own.predictions[row] for row in tested.id] == tested.prediction.tolist()
    assert own.probabilities[tested.id, 1] == pytest.approx(tested.p_ill, abs=1e-5)
    assert "for a sensitivity of 85%" in (home / "model/card.md").read_text()

    cli("evaluate", home / "model", elsewhere, "--out", finished / "there")
    result = result_in(finished / "there")
    assert result["scores"]["final"]["per_class"]["ill"]["sensitivity"] == pytest.approx(called[ill].mean())
    assert result["groups"]["ward"].keys() == {"east", "west"} and not result["warnings"]
    page = (finished / "there/report.html").read_text()
    cli("report", finished / "there")
    assert (finished / "there/report.html").read_text() == page and "ROC curve" in page

    cli("export", home / "model", "--out", finished / "model.onnx")
    session = onnxruntime.InferenceSession(finished / "model.onnx")
    inputs = np.random.default_rng(0).normal(0, 1, (200, 7)).astype(np.float32)
    _, chances, calls = session.run(None, {"inputs": inputs})
    threshold = json.loads((home / "model/model.json").read_text())["operating_point"]["thresholds"]["ill"]
    assert (calls == (chances[:, 1] > threshold["probability"])).all() and 0 < calls.sum() > chances.argmax(1).sum()
    assert "model card" in session.get_modelmeta().description


@pytest.mark.slow
def test_other_units_and_known_patients_are_pointed_out(finished):
    model, data = finished / "out/sites/south/model", pd.read_csv(finished / "elsewhere.csv")
    data.loc[:4, "age"] *= 12
    data.loc[5, "ward"] = None
    data.assign(dose=data.dose / 100).to_csv(finished / "odd.csv", index=False)
    assert np.flatnonzero(predict(model, finished / "odd.csv").outside).tolist() == [0, 1, 2, 3, 4, 5]
    said = cli("predict", model, finished / "odd.csv", "--out", finished / "odd-calls.csv")
    assert all(
        text in said for text in ("5 of 600 inputs, such as 0, 1, 2, have age outside", "no ward", "median dose")
    )
    assert "480 of these 600" in cli("evaluate", model, finished / "south.csv", "--out", finished / "own")
    with pytest.raises(FedeKDError, match="holds a run's"):
        cli("evaluate", model, finished / "south.csv", "--out", finished / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model/card.md", "test.csv"])
def test_a_file_that_was_filled_in_is_not_replaced(name, finished, tmp_path):
    home = shutil.copytree(finished / "out/sites/south", tmp_path / "south")
    cli("threshold", home / "model", "--balance")
    (home / name).write_text(mine := (home / name).read_text().replace("\n", ",reviewed\n", 1))
    with pytest.raises(FedeKDError, match=name):
        cli("threshold", home / "model", "--sensitivity", 0.8)
    assert (home / name).read_text() == mine


@pytest.mark.slow
def test_evaluation_finds_patients_as_the_models_site_did_or_says_so(tmp_path):
    for image in list(class_folders(tmp_path / "north", "ab", 30).rglob("*.png")):
        image.rename(image.with_stem(f"{image.stem[0]}{int(image.stem[1:]) // 3}x{image.stem[1:]}"))
    site = {"data": str(tmp_path / "north"), "patient-pattern": r"([ab]\d+)x"}
    task = {"classes": ["a", "b"], "image": [1, 12, 12]}
    run(tmp_path / "out", load_settings(None, {"rounds": 1, "task": task, "sites": {"north": site}}))
    model = tmp_path / "out/sites/north/model"
    assert len(set(evaluate(model, tmp_path / "north", {}).scored.labels.patients)) == 20
    assert evaluate(model, tmp_path / "north", {"patient": False}).scored.labels.patients is None
    elsewhere = class_folders(tmp_path / "south", "ab", seed=1)
    assert "patient-pattern of the model's site does not fit" in cli(
        "evaluate", model, elsewhere, "--out", tmp_path / "e"
    )
    assert len(predict(model, elsewhere).ids) == 30


@pytest.mark.slow
def test_a_goal_in_the_settings_gives_each_site_its_threshold(finished):
    run(finished / "goal", load_settings(finished / "experiment.toml", {"goal": {"specificity": 0.8}, "folds": 2}))
    record = json.loads((finished / "goal/sites/south/verdict.json").read_text())
    for arm in ("final", "local"):
        entry = record["scores"][arm]["per_class"]["ill"]
        assert entry["specificity"] == pytest.approx(0.8, abs=0.08) and entry["sensitivity"] > 0.4
