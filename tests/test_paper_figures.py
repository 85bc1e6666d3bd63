"""What a reader of the paper's tables finds: numbers that are right, and none that rests on a few patients."""

import numpy as np
import pandas as pd
import pytest
from consortium import TASKS, analysed, by_hand, hospitals
from scipy.special import expit
from support import run
from test_effects import notes, numbers, pooled
from test_equation import settings_in

from fedekd_app.evaluation.hazards import chances, kaplan_meier
from fedekd_app.methods.statistics import flow
from fedekd_app.methods.statistics.regressions.effects import Effects
from fedekd_app.methods.statistics.regressions.pooled_model import SharedModel
from fedekd_app.methods.statistics.table1 import Table1
from fedekd_app.storage.files import write_csv


def test_a_number_is_never_escaped_and_a_formula_is(tmp_path):
    write_csv(tmp_path / "t.csv", [["x", "text"], ["-9.6e-05", "-E5"], ["-1E+20", "-1e5+A1"], ["-inf", "-info()"]])
    table = pd.read_csv(tmp_path / "t.csv")
    assert list(table.x) == [-9.6e-05, -1e20, -float("inf")] and table.text.str.startswith("'").all()


@pytest.mark.parametrize("kind", ["classification", "survival"])
def test_a_site_with_no_event_leaves_the_mean_risk_that_of_the_pooled_rows(kind):
    frame = hospitals(4, 150, intercept=-0.7)
    frame.loc[frame.site == "s2", ["ill", "died"]] = 0
    linear = by_hand(analysed(SharedModel, frame, kind).tables["equation"], frame, 12)
    observed = (
        1 - kaplan_meier(frame[["days", "died"]].to_numpy(), [12])[0][0] if kind == "survival" else frame.ill.mean()
    )
    assert (chances if kind == "survival" else expit)(linear).mean() == pytest.approx(observed, abs=0.025)


def test_sites_that_differ_only_in_their_patients_give_their_common_intercept():
    frame, rng = hospitals(4, 3000), np.random.default_rng(1)
    frame["age"] = rng.normal(45 + 10 * frame.site.str[1].astype(int), 10)
    frame["ill"] = (rng.logistic(size=len(frame)) < (true := 0.07 * (frame.age - 60) - 2.5)).astype(int)
    linear = by_hand(analysed(SharedModel, frame).tables["equation"], frame)
    assert linear.mean() == pytest.approx(true.mean(), abs=0.08)


def with_two_in(frame, ward):
    return frame.assign(ward=frame.ward.replace(ward, 1).where(~frame.index.isin([0, 1]), ward))


def test_an_effect_of_two_patients_is_withheld_and_the_others_stay_exact():
    found = analysed(Effects, frame := with_two_in(hospitals(3, 60), 2), "regression")
    assert notes(found)["south"].startswith("withheld") and np.isnan(numbers(found)[3]).all()
    np.testing.assert_allclose(numbers(found)[:3], pooled(frame, "regression")[:3], rtol=1e-6)
    assert "reference level" in notes(analysed(Effects, with_two_in(hospitals(3, 60), 0), "regression"))["south"]
    assert notes(analysed(Effects, frame.assign(dose=1.0 * (frame.index == 7)), "regression"))["dose"].startswith(
        "withheld"
    )


def test_the_equation_fits_no_term_to_two_patients():
    frame = with_two_in(hospitals(3, 60), 2)
    frame.loc[5, "dose"] = np.nan
    table = analysed(SharedModel, frame, "regression").tables["equation"].set_index(["column", "level"])
    assert list(table.index[table.note != ""]) == [("dose", "(missing)"), ("ward", "south"), ("ward", "(missing)")]
    ward = table.coefficient["ward"]
    assert ward["south"] == ward["(missing)"] == ward["west"] != 0 == table.coefficient["dose", "(missing)"]


def test_a_horizon_that_three_patients_reach_has_no_baseline_and_no_curve():
    frame = hospitals(3, 60)
    frame.loc[::60, ["days", "died"]] = 99, 0
    found = analysed(SharedModel, frame, "survival", task={"horizons": [6, 90]}, validation="leave-one-site-out")
    assert list(found.tables["equation"].coefficient[:2].isna()) == [False, True]
    assert set(found.tables["decision-curve"].horizon) == {"6"} and "by 90 is withheld" in found.text
    assert found.tables["validation-summary"].query("metric == 'brier'").prediction_high.max() < 1


def test_a_missing_effect_names_its_cause():
    frame = hospitals(3, 40)
    found = analysed(Effects, frame.assign(ill=frame.ill * (frame.site != "s1")))
    assert "at s1 do not differ in their outcome, and the secure sum needs 3" in notes(found)["age"]
    sites = {"s0": {"lacks": ["dose"]}, "s1": {}, "s2": {}}
    assert "secure sum" in notes(analysed(Effects, frame.assign(dose=np.nan), sites=sites))["dose"]


def test_the_flow_counts_what_the_effects_rest_on():
    frame = hospitals(3, 60)
    frame.loc[::5, "dose"] = np.nan
    own, effects = (analysed(analysis, frame).chapters[0] for analysis in (flow.Flow, Effects))
    counts = flow.extended(own, effects.counts).parts[0].frame["count"]
    assert list(counts[-3:]) == [36, 144, frame.dropna().ill.sum()] and counts[0] == 180


def test_tables_name_the_units_and_the_event():
    frame, task = hospitals(3, 30), {"units": {"age": "years", "days": "d"}}
    for analysis, words in ((Table1, "age (years), mean"), (Effects, "age (years)"), (SharedModel, " years)")):
        found = analysed(analysis, frame, "survival", task=task)
        (table,) = (part for part in found.chapters[0].parts if hasattr(part, "shown"))
        assert words in table.shown.to_csv() and "years" in set(table.frame.unit)
        assert analysis is not Table1 or "died: event (1)" in table.shown.to_csv()


@pytest.mark.slow
def test_a_run_says_that_the_effects_leave_a_site_out(tmp_path, caplog):
    settings = settings_in(tmp_path, TASKS["regression"], 4, analyses=["flow", "effects"])
    pd.read_csv(tmp_path / "s0.csv").assign(dose=np.nan).to_csv(tmp_path / "s0.csv", index=False)
    run(tmp_path / "out", settings)
    assert "leaves out s0" in caplog.text and "take dose out" in caplog.text
    assert "Effects at 3 of 4 sites: complete rows" in (tmp_path / "out/tables/flow.csv").read_text()
