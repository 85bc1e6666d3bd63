"""How figures and verdicts are worded, and what a page leads with."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit
from support import cli, run, table_experiment
from test_reports import text_of

from fedekd_app.config.catalogue import kind_named
from fedekd_app.config.loading import load_settings
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.evaluation.intervals import Difference
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.reliability import calibration
from fedekd_app.evaluation.results import GroupResult, Measurement, SiteResult, Summary
from fedekd_app.reporting.display import Display, answer, headline, remark
from fedekd_app.reporting.run_result import typed

pytestmark = pytest.mark.usefixtures("few_trees")


def site(metric, alone, delta, error, patients=200):
    low, high = Difference(delta, error, 0.0, patients).interval
    said = {"num-examples": 5, "num-test": patients, "num-test-patients": patients, "twin-score": alone}
    said |= {"score": alone + delta, "local-score": alone, "delta-low": low, "delta-high": high}
    return SiteResult.of(METRICS[metric], said | {"delta-standard-error": error, "delta-reach": 0.0})


def test_an_intervals_end_shows_its_sign_and_rounding_noise_does_not_show():
    loss = Display.of("log-loss")
    assert loss.interval((-0.022, -0.0003)) == "−0.022 to −0.0003"
    assert loss.interval((-2e-7, 0.000042)) == "−0.0000002 to +0.000042"
    assert Display.of("accuracy").interval((0.00003, 0.05)) == "+0.003 to +5.00"
    assert (Display.of("kappa").score(-1e-14), loss.delta(-1e-14)) == ("0.000", "+0.000")


def test_a_close_verdict_says_that_it_is_close():
    close, clear, missed = (site("log-loss", 0.5, delta, 0.0055) for delta in (-0.011, -0.02, -0.0105))
    assert headline(answer(close), "north") == "Joining helped north, though it is a close call"
    assert (close.verdict, remark(close), answer(clear), remark(clear)) == ("helped", "A close call", "helped", "")
    group = GroupResult.of(METRICS["log-loss"], "sex", "M", Measurement(200, 0.489, 0.5, close.difference), 1)
    assert remark(group) == "A close call"
    assert remark(missed).startswith("A close call. Too few patients to tell: about")


@pytest.mark.parametrize(
    ("metric", "alone", "delta", "said"),
    [
        ("log-loss", 0.5, -2e-7, "no difference that matters"),
        ("auroc", 0.8, -0.0015, "no difference that matters"),
        ("auroc", 0.8, -0.0025, "harmed"),
        ("rmse", 4000, -5, "no difference that matters"),
        ("rmse", 0.004, -0.0001, "helped"),
    ],
)
def test_a_verdict_needs_a_size_as_well_as_a_sign(metric, alone, delta, said):
    result = site(metric, alone, delta, abs(delta) / 10, 200_000)
    for judged in (result, Summary.of(METRICS[metric], {"a": result, "b": result})):
        assert (answer(judged), remark(judged), judged.patients_needed) == (said, "", None)
        assert judged.verdict == ("can't tell" if judged.negligible else said)


def test_a_wide_interval_around_zero_has_too_few_patients():
    result = site("accuracy", 0.8, 0.0, 0.023)
    assert (answer(result), remark(result)) == ("can't tell", "Too few patients to tell")


def test_a_stored_verdict_on_a_negligible_difference_is_shown_as_negligible():
    one = site("log-loss", 0.5, -2e-7, 1e-8)
    sites, summary = (
        judged.model_dump(exclude={"negligible"}) | {"verdict": "helped"}
        for judged in (one, Summary.of(METRICS["log-loss"], {"a": one}))
    )
    sites, summary = typed({"format_version": 2, "metric": "log-loss", "sites": {"a": sites}, "summary": summary})
    assert answer(sites["a"]) == answer(summary) == "no difference that matters"


@pytest.mark.parametrize("kind", ["two classes", "three classes", "multi-label"])
def test_worked_calibration(kind):
    """It happens to 5 and to 8 in ten, where the model says 50% and 94%: odds of 16 for a true 4."""
    happened, odds = np.r_[np.arange(10) < 5, np.arange(10) < 8].astype(int), np.repeat([0, np.log(16)], 10)
    labels, outputs = Labels(CLASSIFICATION, happened), np.stack([0 * odds, odds], 1)
    if kind == "three classes":
        labels, outputs = Labels(CLASSIFICATION, 2 * happened), outputs[:, [0, 0, 1]] + [0, 0, np.log(2)]
    elif kind == "multi-label":
        labels, outputs = Labels(kind_named(kind)(), np.stack([happened, odds * np.nan], 1)), outputs[:, ::-1]
    expected = {"calibration_ratio": 1.3 / (0.5 + 16 / 17), "calibration_slope": 0.5}
    assert calibration(labels, outputs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("odds", [[logit(0.25)] * 4, [-2, -1, 1, 2]])
def test_there_is_no_slope_for_a_constant_or_a_perfect_model(odds):
    found = calibration(Labels(CLASSIFICATION, np.array([0, 0, 1, 1])), np.stack([np.zeros(4), odds], 1))
    assert found == {"calibration_ratio": pytest.approx(2 / expit(odds).sum()), "calibration_slope": None}


@pytest.mark.slow
def test_pages_lead_with_auroc_and_calibration_and_say_which_intervals_ignored_folds(tmp_path):
    out, file = tmp_path / "out", table_experiment(tmp_path, head="rounds = 1\nfolds = 2")
    north = run(out, load_settings(file, {"task": {"metric": "accuracy"}}))["sites"]["north"]
    pages = (out / "report.html", out / "sites/north/report.html")
    cli("report", out)
    for text in map(text_of, pages):
        assert f"→ {north['auroc']:.3f} {north['local_calibration_ratio']:.2f} → " in text.split("accuracy")[0]
        assert "release 0.2" not in text

    result, record = (json.loads(path.read_text()) for path in (out / "result.json", pages[1].parent / "verdict.json"))
    del result["summary"]["negligible"], record["release"], record["calibration"]
    (out / "result.json").write_text(json.dumps(result))
    (pages[1].parent / "verdict.json").write_text(json.dumps(record))
    cli("report", out)
    assert all("from release 0.2, whose intervals" in text_of(page) for page in pages)
