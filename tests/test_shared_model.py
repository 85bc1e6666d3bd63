"""The shared model, and its validation at each site in turn."""

import numpy as np
import pandas as pd
import pytest
from consortium import analysed, by_hand, dummies, hospitals
from scipy import stats
from scipy.special import expit, logit

from fedekd_app.methods.statistics.regressions import meta_analysis
from fedekd_app.methods.statistics.regressions.pooled_model import SharedModel, summable

KINDS = ["classification", "regression", "survival"]
UNSEEN = {"validation": "leave-one-site-out"}

pytestmark = pytest.mark.slow


def with_gaps(frame):
    frame.loc[::9, "dose"] = frame.loc[::13, "ward"] = np.nan
    return frame


def equation(frame, kind="classification", **keys):
    return analysed(SharedModel, frame, kind, **keys).tables["equation"]


def test_it_is_near_the_pooled_fit_with_the_sites_average_intercept():
    from statsmodels.discrete.discrete_model import Logit

    frame = hospitals(6, 300)
    fit = Logit(frame.ill, dummies(frame).join(pd.get_dummies(frame.site, dtype=float))).fit(disp=0)
    reference = dummies(frame) @ fit.params[:4] + fit.params[4:].mean()
    assert np.abs(expit(by_hand(equation(frame), frame)) - expit(reference)).max() < 0.02


def test_for_least_squares_it_is_the_pooled_ridge_exactly():
    from sklearn.linear_model import Ridge

    frame = hospitals(3, 40)
    found = analysed(SharedModel, frame, "regression")
    design = standardised(frame)
    within = pd.DataFrame(design).groupby(frame.site).transform(lambda own: own - own.mean())
    linear = design @ Ridge(penalty_in(found)).fit(within, frame.stay).coef_
    np.testing.assert_allclose(by_hand(found.tables["equation"], frame), linear + np.mean(frame.stay - linear), 1e-8)


def penalty_in(found):
    return 2 ** (round(2 * np.log2(float(found.text.split("penalty, of ")[1].split()[0]))) / 2)


def standardised(frame):
    numbers = frame[["age", "dose"]]
    return ((numbers - numbers.mean()) / numbers.std(ddof=0)).join(pd.get_dummies(frame.ward, dtype=float)).to_numpy()


def test_sites_with_few_events_do_not_flatten_strong_effects():
    from sklearn.linear_model import LogisticRegression

    found = analysed(SharedModel, frame := hospitals(6, 200, strength=1.5, intercept=-3.5))
    free_intercepts = 100 * pd.get_dummies(frame.site, dtype=float)
    exact = LogisticRegression(C=1 / penalty_in(found), solver="newton-cholesky")
    exact.fit(np.column_stack([design := standardised(frame), free_intercepts]), frame.ill)
    slope = np.polyfit(design @ exact.coef_[0, :5], by_hand(found.tables["equation"], frame), 1)[0]
    assert slope == pytest.approx(1, abs=0.04)


def test_its_chances_of_an_event_are_near_those_of_lifelines():
    from lifelines import CoxPHFitter, KaplanMeierFitter

    table = dummies(frame := hospitals(3, 300)).join(frame[["days", "died", "site"]])
    fit = CoxPHFitter().fit(table, "days", "died", strata="site")
    linear = by_hand(equation(frame, "survival"), frame, 12)
    assert np.std(linear - fit.predict_log_partial_hazard(table)) < 0.04
    free = KaplanMeierFitter().fit(frame.days, frame.died).predict(12)
    assert np.exp(-np.exp(linear)).mean() == pytest.approx(free, abs=0.01)


def test_it_exists_under_separation_and_with_a_site_of_one_outcome():
    frame = hospitals(4, 60)
    frame["ill"] = ((frame.dose > 4) & (frame.site != "s0")).astype(int)
    risks = expit(by_hand(equation(frame), frame))
    assert np.isfinite(logit(risks)).all() and risks[frame.dose > 5].min() > 0.5 > risks[frame.dose < 3.5].max()


def test_a_value_that_was_never_missing_is_taken_for_the_average():
    table, frame = equation(frame := hospitals(3, 60)), frame
    blank = frame[:1].assign(age=np.nan, dose=np.nan, ward=np.nan)
    assert by_hand(table, blank)[0] == pytest.approx(by_hand(table, frame).mean())


def test_a_site_that_lacks_a_column_does_not_shift_the_intercept():
    frame = hospitals(6, 200)
    frame.loc[frame.stay > frame.stay.quantile(0.9), "dose"] = np.nan  # so that being missing tells much
    lacking = frame.assign(dose=frame.dose.where(frame.site < "s3"))
    known = frame.dropna()
    shift = np.mean(by_hand(equation(lacking, "regression"), known) - by_hand(equation(frame, "regression"), known))
    assert 0 < shift < 1  # the lacking sites' own means hold their long stays


def test_no_column_or_pair_is_summed_over_one_or_two_sites():
    held = np.array([[1, 1, 0, 1], [1, 1, 0, 1], [1, 1, 1, 0], [1, 1, 1, 0], [1, 0, 1, 0]], bool)
    assert summable(held, 3).tolist() == [True, True, False, False]
    frame = hospitals(4, 40)
    found = analysed(SharedModel, frame.assign(dose=frame.dose.where(frame.site < "s2")))
    assert found.equation.unused == ("dose",) and "It ignores dose" in found.text
    other = analysed(
        SharedModel, frame.assign(dose=frame.dose.sample(frac=1).to_numpy()).eval("dose = dose.where(site < 's2')")
    )
    np.testing.assert_allclose(found.equation.coefficients, other.equation.coefficients, atol=1e-9)


def test_with_no_secure_sum_a_rare_level_is_in_no_sum():
    frame = hospitals(2, 120)
    frame.loc[(frame.ward == 2) & (frame.groupby(["site", "ward"]).cumcount() >= 3), "ward"] = 0
    merged = frame.assign(ward=frame.ward.replace(2, 0))
    (first,), (second,) = (analysed(SharedModel, one, secure=False).stages[1][0].values() for one in (frame, merged))
    assert first.any() and first.equal(second)


@pytest.fixture(scope="module", params=KINDS)
def left_out(request):
    """The kind, site s1's row of the table, its patients, and their linear predictor from a run without them."""
    frame, kind = with_gaps(hospitals(4, 90)), request.param
    frame.loc[frame.site == "s1", "age"] += 25  # which would move a scale that had seen it
    own, table = frame[frame.site == "s1"], analysed(SharedModel, frame, kind, **UNSEEN).tables["validation"]
    return kind, table[table.site == "s1"].iloc[-1], own, by_hand(equation(frame.drop(own.index), kind), own, 12)


def test_a_sites_figures_are_those_of_a_run_without_it(left_out):
    import statsmodels.api as sm
    from sklearn.metrics import brier_score_loss, roc_auc_score

    kind, row, own, linear = left_out
    if kind == "classification":
        slope = sm.Logit(own.ill.to_numpy(), sm.add_constant(linear)).fit(disp=0)
        ratio = sm.GLM(own.ill.to_numpy(), np.ones(len(own)), sm.families.Poisson(), exposure=expit(linear))
        ratio = ratio.fit(cov_type="HC0")
        expected = {
            "c_statistic": roc_auc_score(own.ill, linear),
            "brier": brier_score_loss(own.ill, expit(linear)),
            "calibration_slope": slope.params[1],
            "calibration_slope_low": slope.conf_int()[1, 0],
            "observed_expected": np.exp(ratio.params[0]),
            "observed_expected_high": np.exp(ratio.conf_int()[0, 1]),
        }
    elif kind == "regression":
        expected = {
            "correlation": stats.pearsonr(linear, own.stay)[0],
            "rmse": np.sqrt(np.mean((own.stay - linear) ** 2)),
            "calibration_slope": stats.linregress(linear, own.stay).slope,
            "mean_error": np.mean(own.stay - linear),
        }
    else:
        from lifelines import CoxPHFitter, KaplanMeierFitter
        from lifelines.utils import concordance_index

        cut = pd.DataFrame({"days": own.days, "died": own.died * (own.days <= 12), "linear": linear})
        observed = 1 - KaplanMeierFitter().fit(own.days, own.died).predict(12)
        expected = {
            "c_statistic": concordance_index(cut.days, -linear, cut.died),
            "calibration_slope": CoxPHFitter()
            .fit(cut, "days", "died", fit_options={"r_precision": 1e-14})
            .params_.item(),
            "observed_expected": observed / np.mean(1 - np.exp(-np.exp(linear))),
        }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sites", [3, 4])
def test_every_sum_is_over_all_the_sites_and_takes_three_exchanges(sites):
    stages = analysed(SharedModel, hospitals(sites, 60), **UNSEEN).stages
    assert len(stages) == 3
    for answers in stages:
        assert all(part.any() for answer in answers for part in answer.values())
    assert [len(part) for part in stages[1][0].values()] == [1]  # one summary, and not one for each site left out


def test_a_site_with_few_events_shows_no_figure():
    frame = hospitals(4, 60)
    frame.loc[frame.site == "s3", "ill"] = [1] * 4 + [0] * 56
    found = analysed(SharedModel, frame, **UNSEEN)
    assert found.tables["validation"].set_index("site").isna().all(axis=1).tolist() == [False, False, False, True]
    assert set(found.tables["validation-summary"].sites) == {3}
    assert not found.stages[2][3]["analysis/it/performance"].any()


def test_net_benefit_is_that_of_the_held_out_risks():
    frame = hospitals(4, 60)
    held_out = [by_hand(equation(frame.drop(own.index)), own) for _, own in frame.groupby("site")]
    treated = expit(np.concatenate(held_out)) >= 0.3
    curve = analysed(SharedModel, frame, **UNSEEN).tables["decision-curve"].set_index("threshold").loc[0.3]
    benefit = np.where(frame.ill, 1, -0.3 / 0.7)
    assert (curve.model, curve.treat_all) == pytest.approx((np.mean(benefit * treated), benefit.mean()))
    assert "decision-curve" not in analysed(SharedModel, frame, secure=False, **UNSEEN).tables


def test_the_summary_over_sites_is_that_of_statsmodels():
    from statsmodels.stats.meta_analysis import combine_effects

    areas, errors = np.array([0.62, 0.81, 0.74, 0.70, 0.88]), np.array([0.04, 0.03, 0.05, 0.02, 0.03])
    reference = combine_effects(
        logit(areas), (errors / areas / (1 - areas)) ** 2, method_re="pm", use_t=True, atol=1e-10
    )
    found = meta_analysis.pooled("logit", np.append(areas, [np.nan, 1]), np.append(errors, [0, 0]))
    assert (found.sites, found.tau_squared, found.i_squared) == pytest.approx((5, reference.tau2, reference.i2))
    assert logit(found.mean) == pytest.approx([reference.mean_effect_re, *reference.conf_int()[3]])
    reach = stats.t.ppf(0.975, 3) * (reference.tau2 + reference.var_hksj_re) ** 0.5
    assert logit(found.prediction[1:]) == pytest.approx(reference.mean_effect_re + np.array([-reach, reach]))
    alike = meta_analysis.pooled("linear", np.array([1.0, 1.01]), np.array([0.1, 0.1]))
    assert (alike.tau_squared, alike.i_squared) == (0, 0) and np.isnan(alike.prediction.low)
