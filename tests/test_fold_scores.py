"""Scores and intervals under cross-validation."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from test_verdicts import SIMULATION, example

from fedekd_app.config.catalogue import kind_named
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.evaluation.clinical import diagnostics
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.intervals import compare, verdict
from fedekd_app.evaluation.metrics import METRICS, Labels, probabilities
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.evaluation.scored import Scored
from fedekd_app.tasks.classification import Classification

AUROC, TWO = METRICS["auroc"], Classification(classes=("no", "yes"), metric="auroc")


def logits(odds):
    return np.stack([np.zeros(len(odds)), odds], 1)


def found_in(test, task=TWO):
    return findings(task, test, calls_on(test, None, task, OperatingPoint()), OperatingPoint())


def test_auroc_is_the_mean_over_folds_overall_by_class_by_group_and_under_the_curve():
    rng = np.random.default_rng(0)
    targets, fold, ward = rng.integers(2, size=200), rng.integers(4, size=200), rng.choice(["a", "b"], 200)
    odds = (targets + rng.normal(size=200)).round(1) + 3 * fold  # each fold's model has its own offset

    def mean(rows):
        return np.mean([roc_auc_score(targets[rows & (fold == k)], odds[rows & (fold == k)]) for k in range(4)])

    found = found_in(Scored(Labels(CLASSIFICATION, targets), {"final": logits(odds)}, fold, groups={"ward": ward}))
    scores, group, expected = found["scores"]["final"], found["groups"]["ward"]["a"], mean(fold >= 0)
    assert expected > roc_auc_score(targets, odds) + 0.1
    assert [scores["auroc"], scores["per_class"]["yes"]["auroc"]] == pytest.approx([expected] * 2)
    assert [group["score"], group["sought"]["final"]["auroc"]] == pytest.approx([mean(ward == "a")] * 2)
    false, true = found["curves"]["yes"]["final"]["roc"]
    assert np.diff(false) @ np.convolve(true, [0.5, 0.5], "valid") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["classification", "multi-label"])
def test_so_too_with_three_classes_or_labels(kind):
    rng = np.random.default_rng(1)
    fold, outputs, several = np.arange(90) % 3, rng.normal(size=(90, 3)), kind == "multi-label"
    targets = rng.integers(2, size=(90, 3)) if several else rng.integers(3, size=90)
    scores = outputs if several else probabilities(outputs)
    each = [roc_auc_score(targets[fold == k], scores[fold == k], multi_class="ovr") for k in range(3)]
    assert AUROC.of(Labels(kind_named(kind)(), targets, folds=fold), outputs) == pytest.approx(np.mean(each))


def test_a_fold_with_a_single_class_is_left_out_of_auroc():
    targets, odds = np.array([0, 0, 0, 1, 0, 1, 0]), logits([9.0, 8, 0, 1, 0, 1, 2])
    assert AUROC.of(Labels(CLASSIFICATION, targets, folds=np.array([0, 0, 1, 1, 2, 2, 2])), odds) == 0.75
    found = found_in(Scored(Labels(CLASSIFICATION, targets), {"final": odds}, targets))
    for entry in (found["scores"]["final"], found["scores"]["final"]["per_class"]["yes"]):
        assert entry["auroc"] is None and "no fold" in entry["undefined"]["auroc"]
    assert not found["curves"]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sure", [40.0, 900.0])
def test_a_perfect_ranking_has_an_auroc_of_one_however_sure_the_model_is(classes, sure):
    outputs = np.pad(logits(sure + np.arange(4)), ((0, 0), (0, classes - 2)), constant_values=-5)
    assert AUROC.of(Labels(CLASSIFICATION, np.array([0, 0, 1, 1])), outputs) == 1


def in_folds(labels, count=5):
    return replace(labels, folds=np.arange(len(labels.targets)) % count)


@pytest.mark.parametrize(("kind", "name"), [("classification", "log-loss"), ("regression", "rmse")])
def test_folds_double_the_variance_of_a_loss_and_allow_for_one_more_parameter(kind, name):
    labels, joined = example(kind, 200)
    once, folded = (compare(METRICS[name], own, joined, joined / 2) for own in (labels, in_folds(labels)))
    parameter = (METRICS[name].of(labels, joined / 2) if kind == "regression" else 1) / 200
    assert folded.standard_error**2 == pytest.approx(2 * once.standard_error**2 + parameter**2)
    assert (folded.delta, folded.reach) == (once.delta, once.reach / 2)


def test_folds_double_the_variance_of_auroc_apart_from_that_of_single_pairs():
    """In each of two folds, the alone arm ranks one of 4 × 4 pairs wrongly."""
    labels = Labels(CLASSIFICATION, np.tile(np.repeat([0, 1], 4), 2), folds=np.repeat([0, 1], 8))
    joined, alone = (logits(np.tile(order, 2)) for order in ([0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 4, 3, 5, 6, 7]))
    delong = 4 * ((3 / 16) ** 2 + 3 * (1 / 16) ** 2) / 8**2
    assert compare(AUROC, labels, joined, alone).standard_error ** 2 == pytest.approx(delong)  # never under it
    labels = Labels(CLASSIFICATION, np.tile(np.repeat([0, 1], 10), 2), folds=np.repeat([0, 1], 20))
    joined = np.tile(np.arange(20.0), 2)
    alone = np.where(joined == 0, 99, joined)  # and now all ten pairs of one negative sample, among 10 × 10
    delong, pairs = 2 * (0.9**2 + 9 * 0.1**2) / 20**2, 2 * 10 / 200**2
    found = compare(AUROC, labels, logits(joined), logits(alone))
    assert found.standard_error**2 == pytest.approx(2 * delong - 3 * pairs)


def calls(wins, losses, count):
    """Both arms are right, apart from the joined arm's wins and its losses."""
    row = np.arange(count)
    return logits(np.where((wins <= row) & (row < wins + losses), 1, -1)), logits(np.where(row < wins, 1, -1))


@pytest.mark.parametrize(("wins", "inflation"), [(0, 1), (20, 1.3), (50, 1.75), (150, 2)])
def test_folds_widen_accuracy_only_as_far_as_the_arms_disagree(wins, inflation):
    labels = Labels(CLASSIFICATION, np.zeros(200, int))
    once, folded = (compare(METRICS["accuracy"], own, *calls(wins, 0, 200)) for own in (labels, in_folds(labels)))
    assert folded.standard_error**2 == pytest.approx(inflation * once.standard_error**2)


@pytest.mark.parametrize("count", [10, 20, 40, 400])
def test_folds_never_decide_what_the_exact_sign_test_would_not(count):
    labels, accuracy = in_folds(Labels(CLASSIFICATION, np.zeros(count, int))), METRICS["accuracy"]
    for wins, losses in ((5, 0), (7, 1), (8, 2), (min(count - 3, 9), 3)):
        assert verdict(accuracy, compare(accuracy, labels, *calls(wins, losses, count)).interval) == "can't tell"


@pytest.mark.parametrize(("found", "wider"), [(500, 1.28), (900, 1.11), (1000, 1)])
def test_folds_widen_a_sensitivitys_interval_most_at_one_half(found, wider):
    labels, called = Labels(CLASSIFICATION, np.ones(1000, int)), (np.arange(1000) < found).astype(int)
    once, folded = (
        np.ptp(diagnostics(own, logits(called), called, 1)["intervals"]["sensitivity"])
        for own in (labels, in_folds(labels))
    )
    assert folded / once == pytest.approx(wider, abs=0.01)


def test_folds_with_one_positive_each_still_show_how_positives_vary():
    targets = (np.arange(100) < 5).astype(int)
    odds = logits(np.r_[1, 1, 1, -1, -1, np.zeros(95)])
    found = AUROC.measure(in_folds(Labels(CLASSIFICATION, targets)), odds)
    assert found.value == 0.6 and found.influence[:5] == pytest.approx([0.08] * 3 + [-0.12] * 2)


@pytest.mark.slow
def test_on_noise_intervals_hold_their_level_only_by_allowing_for_folds_and_a_gain_is_still_found():
    simulate, study = SIMULATION["simulate"], SIMULATION["Study"]
    naive, now = (simulate(study(hashed=True), 300, 0, ["auroc"], told) for told in (False, True))
    for whose in ("federation", "clinical"):
        assert now[whose, "auroc"].missed <= 0.05 < naive[whose, "auroc"].missed
    assert simulate(study(1.5, inputs=60), 20, 0, ["auroc"])["federation", "auroc"].helped > 0.8
