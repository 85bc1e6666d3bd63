"""Metrics, intervals and verdicts."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from fedekd_app.config.catalogue import kind_named
from fedekd_app.distill import CLASSIFICATION, MULTI_LABEL, REGRESSION
from fedekd_app.evaluation.findings import all_scores
from fedekd_app.evaluation.intervals import Difference, compare, mean_difference, verdict
from fedekd_app.evaluation.metrics import METRICS, Labels, probabilities
from fedekd_app.evaluation.results import SiteResult, Summary
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.multi_label import MultiLabel
from fedekd_app.tasks.regression import Regression

SIMULATION = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/verdicts.py"))
ACCURACY, RMSE = METRICS["accuracy"], METRICS["rmse"]
EVERY = [(task.kind, name) for task in (CLASSIFICATION, REGRESSION, MULTI_LABEL) for name in task.metrics]
ABC = Classification(classes=("a", "b", "c"))


def example(kind, count=60):
    rng = np.random.default_rng(0)
    targets, weights = rng.integers(3, size=count), rng.uniform(size=count)
    if kind == "multi-label":
        present = rng.integers(2, size=(count, 3))
        masked = np.where(rng.random((count, 3)) < 0.2, np.nan, present)
        return Labels(kind_named(kind)(), masked, weights), rng.normal(size=(count, 3)) + present - 0.5
    if kind == "regression":
        return Labels(REGRESSION, targets.astype(float), weights), (targets + rng.normal(size=count))[:, None]
    return Labels(CLASSIFICATION, targets, weights), (rng.normal(size=(count, 3)) + np.eye(3)[targets])


@pytest.mark.parametrize("name", MULTI_LABEL.metrics)
def test_a_multi_label_metric_is_the_mean_over_the_known_labels(name):
    labels, outputs = example("multi-label")
    reference = getattr(
        metrics, {"auroc": "roc_auc_score", "log-loss": "log_loss"}.get(name, f"{name}_score").replace("-", "_")
    )
    given = outputs > 0 if "accuracy" in name else 1 / (1 + np.exp(-outputs))
    each = [
        reference(labels.targets[known, label], given[known, label], sample_weight=labels.weights[known])
        for label, known in enumerate(~np.isnan(labels.targets.T))
    ]
    assert METRICS[name].of(labels, outputs) == pytest.approx(np.mean(each))


def test_a_label_that_cannot_be_scored_is_left_out_of_the_mean():
    task, targets = MultiLabel(classes=("a", "b", "c")), np.array([[1, 1, np.nan], [0, 1, -1]])
    found = all_scores(task, Labels(MULTI_LABEL, targets), np.array([[1.0, 0, 0], [0, 0, 0]]))
    assert (found["auroc"], found["classes_averaged"], found["per_class"]["c"]["support"]) == (1, ["a"], 0)
    assert (
        "no label is known" in all_scores(task, Labels(MULTI_LABEL, targets[:1]), np.ones((1, 3)))["undefined"]["auroc"]
    )


@pytest.mark.parametrize(("kind", "name"), [pair for pair in EVERY if pair[0] != "multi-label"])
def test_metrics_agree_with_scikit_learn(kind, name):
    labels, outputs = example(kind)
    regression = kind == "regression"
    called = outputs[:, 0].round().clip(0, 2) if regression else outputs.argmax(1)
    reference, given, options = {
        "accuracy": (metrics.accuracy_score, called, {}),
        "balanced-accuracy": (metrics.balanced_accuracy_score, called, {}),
        "auroc": (metrics.roc_auc_score, probabilities(outputs), {"multi_class": "ovr"}),
        "log-loss": (metrics.log_loss, probabilities(outputs), {}),
        "kappa": (metrics.cohen_kappa_score, called, {"weights": "quadratic" if regression else None}),
        "rmse": (metrics.root_mean_squared_error, outputs, {}),
        "mae": (metrics.mean_absolute_error, outputs, {}),
    }[name]
    expected = reference(labels.targets, given, sample_weight=labels.weights, **options)
    assert METRICS[name].of(labels, outputs) == pytest.approx(expected)
    assert METRICS[name].sign == (-1 if name in ("log-loss", "rmse", "mae") else 1)


def test_a_tie_counts_half_in_auroc():
    outputs = np.array([[0, 1.0], [0, 1.0], [0, 0.0]])
    assert METRICS["auroc"].of(Labels(CLASSIFICATION, np.array([1, 0, 0])), outputs) == 0.75


@pytest.mark.parametrize(("kind", "name"), EVERY)
def test_a_samples_influence_is_the_metrics_slope_in_its_weight(kind, name):
    labels, outputs = example(kind, 15)
    found = METRICS[name].measure(labels, outputs)
    nudged = (Labels(labels.task, labels.targets, labels.weights * (1 + 1e-6 * row)) for row in np.eye(15))
    slopes = [(METRICS[name].of(other, outputs) - found.value) / 1e-6 for other in nudged]
    np.testing.assert_allclose(found.influence, slopes, atol=1e-6)


def test_an_undefined_score_is_null_with_its_reason():
    lacking = all_scores(ABC, Labels(CLASSIFICATION, np.array([0, 1, 1])), np.eye(3)[[0, 1, 0]])
    assert lacking["classes_averaged"] == ["a", "b"]
    assert [lacking["per_class"]["a"][key] for key in ("support", "sensitivity", "specificity", "auroc")] == [
        1,
        1,
        0.5,
        0.75,
    ]
    assert "no sample of this class" in lacking["per_class"]["c"]["undefined"]["sensitivity"]
    single = all_scores(ABC, Labels(CLASSIFICATION, np.array([0, 0])), np.eye(3)[:2])
    assert single["auroc"] is single["kappa"] is None and "single class" in single["undefined"]["auroc"]
    continuous = all_scores(Regression(), Labels(REGRESSION, np.array([1.5, 4.0])), np.array([[4.5], [8.0]]))
    assert (continuous["mae"], continuous["kappa"]) == (3.5, None) and "grades" in continuous["undefined"]["kappa"]


def paired(wins, losses, count, patients=None):
    """Both arms are right, apart from the joined arm's wins and its losses."""
    right, row = np.tile([1.0, 0.0], (count, 1)), np.arange(count)[:, None]
    joined, alone = np.where((wins <= row) & (row < wins + losses), -right, right), np.where(row < wins, -right, right)
    return compare(ACCURACY, Labels(CLASSIFICATION, np.zeros(count, int), patients=patients), joined, alone)


def test_a_worked_interval():
    found = paired(80, 0, 400)
    assert (found.delta, found.standard_error, found.reach, found.patients) == pytest.approx(
        (0.2, 0.02, 1.2 / 400, 400)
    )
    margin = 0.003 + 1.959964 * math.hypot(0.02, 0.003)
    assert found.interval == pytest.approx((0.2 - margin, 0.2 + margin))


@pytest.mark.parametrize("count", [10, 20, 40, 400])
def test_accuracy_is_never_decided_where_the_exact_sign_test_would_not_decide(count):
    for changed in range(1, min(count, 40) + 1):
        for losses in range(changed // 2 + 1):
            chance = 2 * sum(math.comb(changed, k) for k in range(losses + 1)) / 2**changed
            said = verdict(ACCURACY, paired(changed - losses, losses, count).interval)
            assert said == "can't tell" if chance > 0.05 else said == "helped" or chance > 0.003
    assert verdict(ACCURACY, paired(0, 9, count).interval) == "harmed"


def test_patients_are_the_unit():
    assert verdict(ACCURACY, paired(80, 0, 400, np.arange(400) // 20).interval) == "can't tell"  # four patients' wins
    assert paired(80, 0, 400, np.arange(400) // 45).interval is None
    assert paired(0, 0, 10).interval == (0, 0)


@pytest.mark.parametrize("name", sorted({name for _, name in EVERY}))
def test_with_no_true_difference_few_verdicts_are_decided_and_with_one_most_are(name):
    decided, worlds = SIMULATION["decided"], SIMULATION["WORLDS"]
    for world in ("alike models", "one patient in eight is positive", "up to five samples a patient"):
        assert max(decided(worlds[world], name, size, 60) for size in (10, 30)) <= 0.05
    assert decided(worlds["alike models"], name, 400, 20, noise=2.5) > 0.9


@pytest.mark.parametrize("name", MULTI_LABEL.metrics)
def test_so_too_with_several_labels(name):
    decided, world = SIMULATION["decided"], SIMULATION["WORLDS"]["four labels, each in one patient in eight"]
    assert decided(world, name, 30, 60) <= 0.05 and decided(world, name, 400, 10, noise=2.5) > 0.85


def test_the_patients_needed_would_decide_it():
    found = Difference(0.02, 0.03, 0.0, 100)
    assert found.patients_needed == 1700  # 100 · (2.80 · 0.03 / 0.02)², less those at hand
    assert Difference(-0.02, 0.03, 0.01, 100).patients_needed == 1800
    assert Difference(0.0, 0.03, 0.01, 100).patients_needed is None
    assert Difference(0.9, 0.01, 0.0, 4).patients_needed == 7


def test_the_federations_interval_is_narrower_unless_sites_share_their_test_samples():
    sites = [Difference(0.1, 0.3, 0.06, 20), Difference(0.3, 0.4, 0.08, 5)]
    assert vars(mean_difference(sites)) == pytest.approx(vars(Difference(0.2, 0.25, 0.05, 25)))
    assert vars(mean_difference(sites, independent=False)) == pytest.approx(vars(Difference(0.2, 0.35, 0.07, 20)))


def site(metric, score, delta, count, error):
    ends = Difference(delta, error, 0.0, count).interval
    said = {"num-examples": 5, "num-test": count, "num-test-patients": count, "score": score, "private-score": score}
    said |= {"local-score": score - delta, "twin-score": 0.4, "delta-standard-error": error, "delta-reach": 0.0}
    return SiteResult.of(metric, said | {"delta-low": ends[0], "delta-high": ends[1]})


def test_harmed_has_one_meaning_and_the_summary_labels_its_means():
    def summary(metric):
        return Summary.of(metric, {"a": site(metric, 0.9, 0.1, 10, 0.01), "b": site(metric, 0.5, -0.1, 90, 0.2)})

    keys = ("mean_score", "pooled_score", "worst_delta", "tail_delta", "helped", "harmed", "avg_private_delta")
    assert [getattr(summary(ACCURACY), key) for key in keys] == pytest.approx([0.7, 0.54, -0.1, -0.08, 1, 0, 0.3])
    assert [getattr(summary(RMSE), key) for key in keys[1:6]] == pytest.approx([math.sqrt(0.306), 0.1, 0.08, 0, 1])
    assert summary(METRICS["auroc"]).pooled_score is None


def test_the_federation_can_tell_where_no_site_can():
    sites = {name: site(ACCURACY, 0.8, 0.03, 100, 0.025) for name in "abcd"}
    assert {(one.verdict, one.patients_needed) for one in sites.values()} == {("can't tell", 450)}
    summary = Summary.of(ACCURACY, sites)
    assert (summary.verdict, summary.patients_needed) == ("helped", None)
    assert summary.delta_interval == pytest.approx((0.03 - 0.0245, 0.03 + 0.0245), abs=1e-5)
    shared = Summary.of(ACCURACY, sites, independent=False)
    assert (shared.verdict, shared.patients_needed) == ("can't tell", 450)
