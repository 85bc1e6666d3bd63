"""Each choice follows the held-out evidence."""

import math

import numpy as np
import pytest
import torch
from test_steps import Table, begin, samples

from fedekd_app.config.sections import Personalize
from fedekd_app.distill import CLASSIFICATION, REGRESSION
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.models.wrappers import Blend, Member, adjustment_of
from fedekd_app.personalize.evidence import Calibration, Scorer
from fedekd_app.personalize.personalizer import Choices, Personalizer
from fedekd_app.personalize.stacking import blend_weights, fit_temperature


def scorer(metric, trained_on=(0, 1)):
    return Scorer(
        REGRESSION if metric in ("rmse", "mae") else CLASSIFICATION, METRICS[metric], samples(list(trained_on))
    )


def logits(values):
    return torch.stack([torch.zeros(len(values)), torch.as_tensor(values, dtype=torch.float32)], 1)


def test_a_blend_follows_the_evidence_only_as_far_as_it_goes():
    def proxy_weight(count):
        right = logits([-2.0] * count)
        outputs = torch.stack([right, -right, right], 1)
        return blend_weights(scorer("accuracy"), ["private", "proxy", "twin"], outputs, torch.zeros(count).long())[1]

    assert 1 / 6 > proxy_weight(1) > 0.05
    assert proxy_weight(30) < 0.005


def test_with_no_evidence_a_blend_is_the_mean_of_three_teams():
    weights = blend_weights(
        scorer("log-loss"), ["private", "proxy", "twin"], torch.zeros(4, 3, 2), torch.zeros(4).long()
    )
    assert weights == pytest.approx(np.mean([[0.25, 0.5, 0.25], [0.5, 0, 0.5], [0, 0, 1]], 0), abs=0.01)


def test_mae_forgives_one_wild_error_and_rmse_does_not():
    steady, wild = torch.ones(100), torch.tensor([0.1] * 99 + [40.0])
    outputs = torch.stack([steady, wild], 1)[..., None]
    rmse, mae = (
        blend_weights(scorer(name), ["private", "proxy"], outputs, torch.zeros(100))[1] for name in ("rmse", "mae")
    )
    assert rmse < 0.2 and mae > 0.8


def test_no_metric_trades_true_chances_for_a_better_order():
    targets, rng = torch.arange(400) % 2, np.random.default_rng(0)
    ordered, calibrated = logits(20 + targets / 5), logits(2 * targets - 1 + 1.4 * torch.tensor(rng.normal(size=400)))
    outputs = torch.stack([calibrated, ordered], 1)
    for name in ("auroc", "log-loss", "balanced-accuracy", "kappa"):
        assert blend_weights(scorer(name), ["private", "proxy"], outputs, targets)[1] < 0.2


def test_log_loss_cools_a_model_that_is_too_sure():
    targets = (torch.arange(2000) % 4 > 0).long()
    assert fit_temperature(scorer("log-loss"), logits([4 * math.log(3)] * 2000), targets) == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(("metric", "finds_them"), [("accuracy", False), ("balanced-accuracy", True), ("kappa", True)])
def test_balanced_metrics_lean_towards_the_rare_class(metric, finds_them):
    targets = [0] * 90 + [1] * 10
    model = Table([[0.0, -3.0]] * 90 + [[0.0, -1.0]] * 10)
    site = begin({}, [[0.0, 0.0]], targets, validation=samples(targets))[2]
    personalizer = Personalizer(Personalize(), scorer(metric, targets), site, finds_rare_classes=False)
    predictor = personalizer.predictor({"private": Member(model)})
    outputs = Blend(predictor.members)(torch.tensor([[0.0], [99.0]])).detach().numpy()
    point = OperatingPoint(adjustment=adjustment_of(predictor.members))
    assert outputs.argmax(1).tolist() == [0, 0] and CLASSIFICATION.calls(outputs, point).tolist() == [0, finds_them]


@pytest.mark.parametrize(("validation", "epochs", "output"), [(-1.0, 0, 0.0), (4.0, 1, 4.0), (9.0, 3, 7.0)])
def test_fine_tuning_keeps_the_best_epoch_of_a_copy(validation, epochs, output):
    # Each epoch halves the distance to 8.
    site = begin({"task.kind": "regression"}, [[0.0]], [8.0], validation=samples([validation]))[2]
    personalizer, model = (
        Personalizer(Personalize(fine_tune_epochs=3, fine_tune_lr=0.25), scorer("mae"), site),
        Table([[0.0]]),
    )
    chosen = personalizer.predictor({"private": Member(model)})
    assert (chosen.choices.epochs, chosen.members["private"].model.rows.item(), model.rows.item()) == (
        epochs,
        output,
        0,
    )
    assert (
        personalizer.predictor({"private": Member(model)}, chosen.choices).members["private"].model.rows.item()
        == output
    )


def test_a_fit_on_all_rows_takes_the_folds_typical_choices():
    folds = [Choices(n, {"private": n / 10}, Calibration(2.0**n, n / 4), n > 1) for n in (0, 2, 4)]
    typical = Choices.typical(folds)
    assert (typical.epochs, typical.weights["private"], *typical.calibration, typical.fell_back) == pytest.approx(
        (2, 0.2, 4, 0.5, True)
    )
