"""Effects from sums, against statsmodels and lifelines on the pooled rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
from consortium import analysed, dummies, hospitals

from fedekd_app.methods.statistics.regressions.effects import Effects, scopes
from fedekd_app.methods.statistics.regressions.terms import Rows

RISKS = ["classification", pytest.param("survival", marks=pytest.mark.slow)]
KINDS = [*RISKS, "regression"]


def pooled(frame, kind="classification", columns=("age", "dose", "ward"), *, clustered=False):
    """Coefficient, error and the interval's ends, by term."""
    frame = frame.dropna(subset=list(columns))
    design = dummies(frame, columns)
    if kind == "survival":
        from lifelines import CoxPHFitter

        table = design.join(frame[["days", "died", "site", *["patient"] * clustered]])
        options = {
            "cluster_col": "patient" if clustered else None,
            "fit_options": {"precision": 1e-12, "r_precision": 1e-14},
        }
        found = CoxPHFitter().fit(table, "days", "died", strata="site", **options).summary
        return found[["coef", "se(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]].to_numpy()
    from statsmodels.discrete.discrete_model import Logit
    from statsmodels.regression.linear_model import OLS

    every = design.join(pd.get_dummies(frame.site, dtype=float))
    robust = (
        {"cov_type": "cluster", "cov_kwds": {"groups": frame.patient, "use_correction": False}} if clustered else {}
    )
    with warnings.catch_warnings(action="ignore"):
        fit = (
            OLS(frame.stay, every).fit(**robust)
            if kind == "regression"
            else Logit(frame.ill, every).fit(disp=0, **robust)
        )
        ends = fit.conf_int() if kind == "regression" else np.exp(fit.conf_int())
    return np.column_stack([fit.params, fit.bse, ends])[: design.shape[1]]


def numbers(found):
    table = found.tables["effects"]
    return table[table.note != "reference"][["coefficient", "standard_error", "low", "high"]].to_numpy()


def notes(found):
    return {(row.level or row.column): row.note for row in found.tables["effects"].itertuples()}


@pytest.mark.parametrize("kind", KINDS)
def test_effects_equal_the_pooled_fit_on_complete_rows(kind):
    frame = hospitals()
    frame.loc[::11, "dose"] = frame.loc[::17, "ward"] = np.nan
    found = analysed(Effects, frame, kind, rounds=1)
    np.testing.assert_allclose(numbers(found), pooled(frame, kind), rtol=1e-5)
    table = found.tables["effects"]
    assert list(table)[:7] == ["column", "level", "coefficient", "standard_error", "ratio", "low", "high"]
    assert list(table.level) == ["", "", "east", "west", "south"]
    np.testing.assert_allclose(table.ratio, np.exp(table.coefficient) * (np.nan if kind == "regression" else 1))
    assert len(found.stages) <= 8
    assert f"has {len(frame.dropna())} complete rows" in found.text


@pytest.mark.parametrize("kind", KINDS)
def test_no_scale_of_a_column_costs_a_digit(kind):
    frame = hospitals(3, 80)
    other = frame.assign(age=frame.age * 1e14 + 3e20, dose=frame.dose * 1e-15, stay=frame.stay * 1e13)
    units = np.array([[1e-14], [1e15], [1], [1]]) * (1e13 if kind == "regression" else 1)
    plain, scaled = (numbers(analysed(Effects, one, kind))[:, :2] for one in (frame, other))
    np.testing.assert_allclose(scaled, plain * units, rtol=1e-6)


@pytest.mark.parametrize("kind", RISKS)
def test_a_rare_outcome_with_strong_effects_settles_in_eight_exchanges(kind):
    frame = hospitals(4, 300, strength=2.5, intercept=-6)
    found = analysed(Effects, frame, kind)
    np.testing.assert_allclose(numbers(found), pooled(frame, kind), rtol=1e-4)
    assert len(found.stages) <= 8


@pytest.mark.parametrize("kind", RISKS)
def test_a_site_with_no_event_adds_nothing_and_is_named(kind):
    frame = hospitals(4, 80)
    frame.loc[frame.site == "s2", ["ill", "died"]] = 0
    found = analysed(Effects, frame, kind)
    np.testing.assert_allclose(numbers(found), pooled(frame[frame.site != "s2"], kind), rtol=1e-5)
    assert "nothing can be learned from s2" in found.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_patients_rows_are_one_cluster(kind):
    once = hospitals(3, 60)
    once["days"] += np.linspace(0, 0.5, len(once))  # lifelines's robust errors ignore ties
    again = once[::2].assign(dose=once.dose[::2] + 0.3, days=once.days[::2] + 1e-4)
    frame = pd.concat([once, again], ignore_index=True)
    found = analysed(Effects, frame, kind)
    np.testing.assert_allclose(numbers(found)[:, :2], pooled(frame, kind, clustered=True)[:, :2], rtol=1e-5)
    assert "cluster-robust" in found.text


def test_more_classes_and_more_labels_each_get_a_fit():
    frame = hospitals(3, 120)
    frame["grade"] = frame.ill + (frame.stay > 22)
    found = analysed(Effects, frame, targets="grade", task={"classes": ["0", "1", "2"]})
    severe = frame[frame.grade != 1].assign(ill=frame.grade // 2)
    np.testing.assert_allclose(numbers(found)[4:], pooled(severe), rtol=1e-5)
    assert list(found.tables["effects"].outcome.unique()) == ["1 against 0", "2 against 0"]

    frame["long"] = (frame.stay > 22).astype(float).where(frame.index % 9 > 0)
    found = analysed(Effects, frame, targets=["ill", "long"], task={"kind": "multi-label"})
    np.testing.assert_allclose(
        numbers(found), [*pooled(frame), *pooled(frame.dropna().assign(ill=frame.long))], rtol=1e-5
    )


@pytest.mark.parametrize("kind", RISKS)
def test_a_separated_level_is_named_and_the_others_reach_their_limits(kind):
    frame = hospitals()
    frame.loc[frame.ward == 2, ["ill", "died"]] = 0
    found = analysed(Effects, frame, kind)
    assert notes(found)["south"].startswith("separation") and np.isnan(numbers(found)[3]).all()
    rest = frame[frame.ward != 2].assign(west=frame.ward)
    np.testing.assert_allclose(numbers(found)[:3], pooled(rest, kind, ("age", "dose", "west")), rtol=1e-5)
    assert len(found.stages) <= 8


def test_complete_separation_gives_no_number_and_names_its_column():
    frame = hospitals(3, 60)
    found = analysed(Effects, frame.assign(ill=(frame.dose > 4).astype(int)))
    assert np.isnan(numbers(found)).all() and "chiefly by dose." in found.text


def test_collinear_and_constant_columns_are_named_and_the_others_keep_their_effects():
    frame = hospitals(3, 80)
    frame = frame.assign(months=12 * frame.age + 5, beds=0.1 * frame.site.str[1].astype(int))
    found = analysed(Effects, frame, task={"numeric": ["age", "dose", "months", "beds"]})
    assert notes(found)["age"] == "collinear: it follows exactly from months"
    assert "does not vary" in notes(found)["beds"] and np.isnan(numbers(found)[[0, 2, 3]]).all()
    np.testing.assert_allclose(numbers(found)[[1, 4, 5]], pooled(frame)[1:], rtol=1e-5)
    assert "the reference" in notes(analysed(Effects, frame[frame.ward > 0]))["west"]


def without_dose(frame, *sites):
    return frame.assign(dose=frame.dose.where(~frame.site.isin(sites)))


def test_a_column_that_sites_lack_gets_its_effect_from_those_that_have_it():
    frame = without_dose(hospitals(6, 60), "s0", "s2", "s4")
    found = analysed(Effects, frame)
    np.testing.assert_allclose(numbers(found)[1], pooled(frame)[1], rtol=1e-5)
    np.testing.assert_allclose(numbers(found)[[0, 2, 3]], pooled(frame, columns=("age", "ward")), rtol=1e-5)
    assert (notes(found)["dose"], notes(found)["age"]) == ("from s1, s3 and s5 only", "")


def test_no_two_fits_differ_by_one_site_and_no_fit_has_two():
    frame = without_dose(hospitals(4, 60), "s0")
    found = analysed(Effects, frame)
    np.testing.assert_allclose(numbers(found), pooled(frame), rtol=1e-5)
    assert found.text.startswith("Every effect for ill against well leaves out s0") and found.chapters[0].warnings
    assert notes(found)["age"] == "from s1, s2 and s3 only, since the secure sum allows no second fit with s0"
    assert not any(part.any() for answers in found.stages[1:] for part in answers[0].values())

    found = analysed(Effects, frame := without_dose(frame, "s1"))
    assert "too few sites" in notes(found)["dose"]
    np.testing.assert_allclose(numbers(found)[[0, 2, 3]], pooled(frame, columns=("age", "ward")), rtol=1e-5)


def test_whatever_sites_lack_they_come_and_go_three_at_a_time():
    rng = np.random.default_rng(0)
    for _ in range(60):
        fits = scopes(held := rng.random((rng.integers(1, 14), 4)) < rng.uniform(0.5, 1, 4), 3)
        assert all(held[fit.sites][:, fit.columns].all() for fit in fits)
        places = [tuple(fit.sites[site] for fit in fits) for site in range(len(held))]
        assert all(places.count(place) >= 3 for place in places if any(place))
        assert fits or held.sum(0).max() < 3


def test_with_no_secure_sum_a_site_with_a_small_cell_sends_no_number():
    frame = hospitals(2, 200)
    np.testing.assert_allclose(numbers(analysed(Effects, frame, secure=False)), pooled(frame), rtol=1e-5)
    assert np.isnan(numbers(analysed(Effects, frame, secure=False, smallest=40))).all()

    ill_in_the_south = frame.query("site == 's0' and ward == 2 and ill == 1").index
    found = analysed(Effects, frame := frame.drop(ill_in_the_south[2:]), secure=False)
    assert np.isnan(numbers(found)).all() and "cross-table of ward and the outcome" in found.text
    assert {value for part in found.stages[1][0].values() for value in part.unique().tolist()} == {0, 1}


def test_merging_leaves_no_small_cell_between_any_two_columns():
    rng = np.random.default_rng(0)
    for _ in range(20):
        codes = rng.choice([0, 1, 2, np.nan], (120, 4), p=[0.6, 0.25, 0.1, 0.05])
        inputs = np.column_stack([np.where(rng.random(120) < 0.03, np.nan, rng.normal(size=120)), codes])
        rows = Rows(inputs, 1, rng.integers(0, 2, 120) * 1.0, np.arange(120)).without_small_cells(5)
        table = pd.DataFrame(np.column_stack([np.isnan(rows.inputs[:, 0]), rows.inputs[:, 1:], rows.outcome])).fillna(9)
        assert len(rows) == 120 and (table[1] == 1).any() | (table[2] == 1).any()
        assert min(table.groupby(list({a, b})).size().min() for a in table for b in table) >= 5
