"""Table 1 against pandas on the pooled rows, and against a reader who solves for what it withholds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError
from fedekd_app.methods.statistics.analyses import Analyses, Inquiry, added
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.table1 import Table1, Table1BySite

UNEVEN = {"a": 413, "b": 164, "c": 22, "d": 3}
LARGE = {"a": 413, "b": 164, "c": 120}
NUMBERS, LEVELS = ["age", "crp", "score"], {"sex": ["F", "M"], "stage": ["I", "II", "III"], "died": ["no", "yes"]}


def frames(sizes, seed=0, missing=0.1):
    rng = np.random.default_rng(seed)

    def frame(size):
        columns = {
            "age": rng.normal(70, 11, size).round(),
            "crp": np.where(rng.random(size) < missing, np.nan, rng.lognormal(0, 2, size)),
            "score": rng.poisson(2, size) - 2.0,
            "sex": rng.integers(0, 2, size),
            "stage": rng.choice([0, 1, 2, np.nan], size, p=[0.5, 0.3, 0.12, 0.08]),
            "died": rng.random(size) < 0.3,
        }
        return pd.DataFrame(columns, dtype=float)

    return {name: frame(size) for name, size in sizes.items()}


def cohort(name, frame, **more):
    values, rows = torch.tensor(frame.to_numpy()), torch.arange(len(frame))
    return replace(Cohort(name, values[:, :-1], len(NUMBERS), values[:, -1].long(), rows * 0, rows), **more)


def analyses_for(sites, kind=Table1BySite, secure=True):
    task = {"target": "died", "classes": LEVELS["died"], "numeric": NUMBERS}
    task["categorical"] = {name: LEVELS[name] for name in ("sex", "stage")}
    tree = {"task": task, "sites": {name: {} for name in sites}, "privacy": {"secure-sum": secure}}
    return Analyses({"table1": kind(validate(Settings, tree))}, sorted(sites))


def table1(sites, kind=Table1BySite, secure=True, **own):
    """The file's table, and every answer that a site gave."""
    cohorts = [cohort(name, frame, exposed=not secure, **own.get(name, {})) for name, frame in sites.items()]
    inquiry, answers = Inquiry(analyses := analyses_for(sites, kind, secure), {}), []
    while request := inquiry.request:
        answers.append([analyses.answer(request, one) for one in cohorts])
        inquiry.take(added(answers[-1]))
    table = inquiry.finished["table1"][0].parts[0].frame
    return table.set_index(["column", "level", "statistic"]).sort_index(), answers


def by_pandas(frame):
    figures = {("", "", "rows"): len(frame)}
    for name in NUMBERS:
        keys = {"count": "count", "mean": "mean", "sd": "std", "q1": "25%", "median": "50%", "q3": "75%"}
        figures |= {(name, "", ours): frame[name].describe()[theirs] for ours, theirs in keys.items()}
    for name, levels in LEVELS.items():
        for code, level in enumerate(levels):
            figures[name, level, "count"] = (frame[name] == code).sum()
            figures[name, level, "percent"] = 100 * (frame[name] == code).mean()
    for name in frame:
        figures[name, "", "missing"] = frame[name].isna().sum()
        figures[name, "", "percent_missing"] = 100 * frame[name].isna().mean()
    return pd.Series(figures, dtype=float).sort_index()


def assert_equal(column, frame):
    expected = by_pandas(frame)
    np.testing.assert_allclose(column[expected.index], expected, rtol=1e-5)


def test_the_overall_column_equals_pandas_in_six_stages():
    table, answers = table1(sites := frames(UNEVEN), Table1)
    assert_equal(table["overall"], pd.concat(sites.values()))
    assert list(table) == ["overall"] and len(answers) == 6


def test_large_sites_show_their_own_columns_and_how_far_they_differ():
    sites = frames(LARGE)
    sites["b"]["age"] += 6
    table = table1(sites)[0]
    for name, frame in sites.items():
        assert_equal(table[name], frame)
    ages = [frame["age"] for frame in sites.values()]
    largest = max(abs(x.mean() - y.mean()) / np.sqrt((x.var() + y.var()) / 2) for x in ages for y in ages)
    assert table["largest_smd"]["age", "", "mean"] == pytest.approx(largest)


def solvable(shown):
    """Cells × sites: which hidden counts follow from the rest, for a reader who knows the totals both ways."""
    hidden = np.argwhere(np.isnan(shown))
    equations = np.array([hidden[:, axis] == at for axis in (0, 1) for at in range(shown.shape[axis])], float)
    found = np.zeros(shown.shape, bool)
    found[tuple(hidden.T)] = np.diag(np.linalg.pinv(equations) @ equations) > 1 - 1e-9
    return found


@pytest.mark.parametrize("sizes", [UNEVEN, {"a": 413, "b": 164, "c": 22}, {"a": 413, "b": 164, "d": 3}])
@pytest.mark.parametrize("seed", range(3))
def test_no_small_count_is_shown_or_can_be_solved_for(sizes, seed):
    sites = frames(sizes, seed, missing=[0.1, 0.02, 0.004][seed])
    table, truth = table1(sites)[0], pd.DataFrame({name: by_pandas(frame) for name, frame in sites.items()})
    for name in (*NUMBERS, *LEVELS):
        cells = [key for key in truth.index if key[0] == name and key[2] in ("count", "missing")]
        shown, true = table.loc[cells, list(sites)].to_numpy(), truth.loc[cells].to_numpy()
        small, hidden = (true > 0) & (true < 5), np.isnan(shown)
        assert (shown == true)[~hidden].all() and hidden[small].all()
        if true.any(1).sum() > 1:  # otherwise the one cell is the site's size, which this reader is given
            assert not solvable(np.where(true.any(1, keepdims=True), shown, 0))[small].any()
        left_over = (true * hidden).sum(1)[table["overall"][cells].notna()]
        assert not ((left_over > 0) & (left_over < 5)).any()
    if "d" in sites:
        assert table["d"].isna().all()
        assert (table[list(sites)].isna().sum(axis=1) >= 2).all()
    assert table["a"]["age", "", "mean"] == pytest.approx(sites["a"]["age"].mean())


def test_a_mean_is_rounded_where_it_would_count_the_few_missing_values():
    sites = frames(LARGE, missing=0)
    sites["b"].loc[:1, "age"] = np.nan
    age = table1(sites)[0].loc["age", ""]
    assert age.loc[["count", "missing"]].isna().all(axis=None)
    assert age["b"]["rounded_to"] == 0.2
    assert age["b"]["mean"] == pytest.approx(round(sites["b"]["age"].mean() * 5) / 5)
    overall, pooled = age["overall"], pd.concat(sites.values())["age"]
    assert overall["rounded_to"] == 0.05
    assert list(overall[["mean", "sd"]]) == pytest.approx([round(x * 20) / 20 for x in (pooled.mean(), pooled.std())])


def test_the_mean_of_a_number_with_a_rare_value_stays_at_its_site():
    sites = frames(LARGE)
    for frame, ones in zip(sites.values(), (50, 30, 2), strict=True):
        frame["score"] = 1.0 * (frame.index < ones)
    assert table1(sites)[0].loc[("score", "", "mean"), list(sites)].notna().tolist() == [True, False, False]


def test_a_cell_is_small_by_its_patients_and_by_the_sites_own_minimum():
    sites = frames(LARGE)
    assert table1(sites, c={"smallest_cell": 20})[0]["c"]["stage"].isna().any()
    assert table1(sites, c={"patients": torch.arange(120) // 30})[0]["c"].isna().all()


def test_a_column_that_a_site_lacks_is_described_over_the_others():
    sites = frames(LARGE)
    sites["c"]["crp"] = np.nan
    crp = table1(sites, c={"lacks": ("crp",)})[0].loc["crp", ""]
    expected = by_pandas(pd.concat([sites["a"], sites["b"]]))["crp"][""]
    np.testing.assert_allclose(crp["overall"][expected.index], expected, rtol=1e-5)
    assert crp["overall"]["not_recorded"] == 120 and crp["c"].isna().all() and crp["a"]["missing"] > 0


def test_with_no_secure_sum_no_answer_holds_a_small_count():
    table, answers = table1(sites := frames(UNEVEN), secure=False)
    counts = [own["analysis/table1/counts"] for own in answers[0]]
    counts += [own["analysis/table1/below"].diff() for stage in answers[1:6] for own in stage]
    assert not any(((one > 0) & (one < 5)).any() for one in counts)
    assert table["overall"]["", "", "rows"] == 599
    assert table["overall"]["age", "", "median"] == pytest.approx(pd.concat(sites.values())["age"].median(), abs=1)


def test_a_site_refuses_a_server_that_asks_for_a_small_cell():
    analyses = analyses_for(sites := frames(UNEVEN))
    request = {"wanted": torch.tensor([0, 0, 0, 0, 0, 1]), "given/cells": torch.ones(4, 17)}
    request = {f"analysis/table1/{key}": x for key, x in (request | {"given/summaries": torch.zeros(4, 3)}).items()}
    analyses.answer(request, cohort("a", sites["a"]))
    with pytest.raises(RefusedError, match="small cell"):
        analyses.answer(request, cohort("c", sites["c"]))
