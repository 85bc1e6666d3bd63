"""Scores and intervals under cross-validation."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedekd_app.config.sections import Task
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.metrics import METRICS, Labels, probabilities
from fedekd_app.evaluation.operating import OperatingPoint
from fedekd_app.evaluation.scored import Scored

AUROC, TWO = METRICS["auroc"], Task(classes=("no", "yes"), metric="auroc")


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

    found = found_in(Scored(Labels("classification", targets), {"final": logits(odds)}, fold, groups={"ward": ward}))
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
    assert AUROC.of(Labels(kind, targets, folds=fold), outputs) == pytest.approx(np.mean(each))


def test_a_fold_with_a_single_class_is_left_out_of_auroc():
    targets, odds = np.array([0, 0, 0, 1, 0, 1, 0]), logits([9.0, 8, 0, 1, 0, 1, 2])
    assert AUROC.of(Labels("classification", targets, folds=np.array([0, 0, 1, 1, 2, 2, 2])), odds) == 0.75
    found = found_in(Scored(Labels("classification", targets), {"final": odds}, targets))
    for entry in (found["scores"]["final"], found["scores"]["final"]["per_class"]["yes"]):
        assert entry["auroc"] is None and "no fold" in entry["undefined"]["auroc"]
    assert not found["curves"]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sure", [40.0, 900.0])
def test_a_perfect_ranking_has_an_auroc_of_one_however_sure_the_model_is(classes, sure):
    outputs = np.pad(logits(sure + np.arange(4)), ((0, 0), (0, classes - 2)), constant_values=-5)
    assert AUROC.of(Labels("classification", np.array([0, 0, 1, 1])), outputs) == 1
