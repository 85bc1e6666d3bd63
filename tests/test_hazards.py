"""The estimators of survival analysis, against lifelines and against listing every pair."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter

from fedekd_app.evaluation import concordance, hazards


def cohort(seed, rows=120):
    """Times are whole numbers, so events tie with each other and with censorings."""
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(rows, 3)) * [1, 10, 1] + [0, 70, 0]
    event, censoring = np.ceil(rng.exponential(8 * np.exp([-design[:, 0], np.zeros(rows)]), (2, rows)))
    return design, np.column_stack([np.minimum(event, censoring), event <= censoring])


def frame(design, targets):
    return pd.DataFrame(np.column_stack([design, targets]), columns=["a", "b", "c", "time", "event"])


def test_summed_over_sites_the_likelihood_gives_the_stratified_cox_model_of_lifelines():
    sites, coefficients = [cohort(0), cohort(1, 40), (cohort(2, 9)[0], cohort(2, 9)[1] * [1, 0])], np.zeros(3)
    for _ in range(8):
        parts = [hazards.partial_likelihood(*site, coefficients) for site in sites]
        value, gradient, hessian = map(sum, zip(*parts, strict=True))
        coefficients = coefficients - np.linalg.solve(hessian, gradient)
    pooled = pd.concat([frame(*site).assign(site=place) for place, site in enumerate(sites)], ignore_index=True)
    reference = CoxPHFitter().fit(pooled, "time", "event", strata="site", fit_options={"r_precision": 1e-14})
    assert value == pytest.approx(reference.log_likelihood_, abs=1e-6)
    assert coefficients == pytest.approx(reference.params_.to_numpy(), abs=1e-5)
    assert np.linalg.inv(-hessian) == pytest.approx(reference.variance_matrix_.to_numpy(), abs=1e-6)


def test_the_baseline_is_breslows_and_is_unknown_past_all_follow_up():
    targets, risk = np.array([[2.0, 1], [2, 1], [3, 0], [5, 1]]), np.log([1.0, 2, 3, 4])
    found = np.exp(hazards.log_baseline(targets, risk, [1, 2, 4, 5, 6]))
    assert found == pytest.approx([0.5 / 10, 2 / 10, 2 / 10, 2 / 10 + 1 / 4, np.nan], nan_ok=True)


def test_kaplan_meier_is_that_of_lifelines_and_the_censoring_weights_give_it_back():
    targets, times = cohort(3)[1], [0.5, 1, 4, 7.5, 12]
    reference = KaplanMeierFitter().fit(*targets.T)
    free, variance = hazards.kaplan_meier(targets, times)
    assert free == pytest.approx(reference.survival_function_at_times(times).to_numpy())
    assert variance[1:] / free[1:] ** 2 == pytest.approx(reference._cumulative_sq_.asof(times[1:]).to_numpy())
    for time, share in zip(times, free, strict=True):
        happened, weights = hazards.known_by(targets, time)
        assert (weights.mean(), (weights * happened).mean()) == pytest.approx((1, 1 - share))


@pytest.mark.parametrize("seed", range(4))
def test_each_rows_pairs_are_those_of_a_full_list(seed):
    design, targets = cohort(seed, 1 + 30 * seed)
    risk, (times, events) = design[:, 0].round(1), targets.T
    first, second = np.random.default_rng(seed).uniform(0.5, 2, (2, len(risk)))
    judged = (events[:, None] == 1) & ((times[:, None] < times) | ((times[:, None] == times) & (events == 0)))
    weights = judged * first[:, None] * second
    right = weights * (np.sign(risk[:, None] - risk) + 1) / 2
    expected = [both.sum(0) + both.sum(1) for both in (right, weights)]
    assert concordance.pairs(targets, risk, first, second) == pytest.approx(np.array(expected))
