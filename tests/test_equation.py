"""Whole runs: the shared model's folder gives what a reader of the page works out by hand."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from consortium import COLUMNS, TASKS, WARDS, hospitals
from scipy.special import expit, softmax
from support import cli, run

import fedekd_app
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.methods.statistics.analyses import Analyses

NEW = pd.DataFrame({"age": [45, 80, None, 66], "dose": [2.5, None, 6, 4], "ward": ["east", "south", "west", None]})


def settings_in(folder, task, sites=3, **keys):
    frame = hospitals(sites, 60)
    frame.loc[::7, "dose"] = np.nan
    frame["ward"], frame["grade"] = np.take(WARDS, frame.ward.astype(int)), frame.ill + (frame.stay > 22)
    frame["ill"] = np.take(["well", "ill"], frame.ill)
    files = {name: {"data": str(folder / f"{name}.csv")} for name in frame.site.unique()}
    for name, own in frame.groupby("site"):
        own.to_csv(files[name]["data"], index=False)
    return validate(Settings, {"task": task | COLUMNS, "sites": files, "rounds": 1, "folds": 1, "twin": False} | keys)


def from_the_page(out, *, outcome="", horizon=None):
    """LP for the new patients, from the printed terms alone."""
    page = (out / "paper.html").read_text().split("The terms of the linear predictor")[1].split("</table>")[0]
    total = np.zeros(len(NEW))
    for row in re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)[1:]:
        *name, number, term = (html.unescape(cell) for cell in re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row))
        if "".join(name) != outcome:
            continue
        if times := re.fullmatch(r"× \((\w+) − (\S+)\)", term):
            total += float(number) * (NEW[times[1]] - float(times[2])).fillna(0)
        elif case := re.fullmatch(r"if (\w+) is (\w+)", term):
            total += float(number) * (NEW[case[1]].fillna("missing") == case[2])
        else:
            total += float(number) * (term in ("Intercept", f"Baseline at {horizon}"))
    return total


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*TASKS, "three classes"])
def test_the_printed_equation_gives_what_predict_does(tmp_path, kind):
    task = TASKS.get(kind) or {"classes": ["0", "1", "2"], "target": "grade"}
    run(out := tmp_path / "out", settings_in(tmp_path, task, analyses=["shared-model"]))
    NEW.to_csv(tmp_path / "new.csv", index=False)
    cli("predict", out / "shared-model", tmp_path / "new.csv", "--out", tmp_path / "risks.csv")
    if kind == "three classes":
        logits = [np.zeros(len(NEW)), *(from_the_page(out, outcome=f"{grade} against 0") for grade in "12")]
        column, expected = "p_2", softmax(logits, 0)[2]
    else:
        linear = from_the_page(out, horizon=12)
        column = {"classification": "p_ill", "regression": "prediction", "survival": "p_12"}[kind]
        expected = {"p_ill": expit(linear), "prediction": linear, "p_12": 1 - np.exp(-np.exp(linear))}[column]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "risks.csv")[column], expected, rtol=2e-5)


@pytest.mark.slow
def test_one_run_gives_the_whole_study_and_a_model_that_a_new_site_can_judge(tmp_path):
    settings = settings_in(tmp_path, TASKS["classification"], 4, validation="leave-one-site-out")
    run(out := tmp_path / "out", settings)
    assert pd.read_csv(out / "tables/effects.csv").coefficient.count() == 4
    assert {"effects", "validation-c-statistic", "decision-curve"} <= {path.stem for path in out.glob("figures/*")}
    row = pd.read_csv(out / "tables/validation.csv", index_col="site").loc["s3"]

    others = {name: site for name, site in settings.sites.items() if name != "s3"}
    without = settings.model_copy(update={"sites": others, "validation": None, "analyses": ("shared-model",)})
    run(out, without, overwrite=True)
    assert not (out / "tables/validation.csv").exists()
    cli("evaluate", out / "shared-model", tmp_path / "s3.csv", "--out", tmp_path / "judged")
    scores = json.loads((tmp_path / "judged/result.json").read_text())["scores"]["final"]
    assert scores["auroc"] == pytest.approx(row.c_statistic)
    assert fedekd_app.load_model(out / "shared-model").training is False
    assert "average baseline" in (out / "shared-model/card.md").read_text()


def test_only_validation_shows_a_sites_own_figures():
    def to_approve(**keys):
        given = {"task": TASKS["classification"] | COLUMNS, "sites": {name: {} for name in "abc"}}
        statistics = Analyses.named_in(validate(Settings, given | keys).across_machines()).statistics
        return [one.name for one in statistics if one.by_site and one.needs_approval]

    assert (to_approve(), to_approve(validation="leave-one-site-out")) == ([], ["performance"])
    with pytest.raises(SettingsError, match="at least 3 sites"):
        to_approve(validation="leave-one-site-out", sites={"a": {}, "b": {}})
    with pytest.raises(SettingsError, match='add "shared-model"'):
        to_approve(validation="leave-one-site-out", analyses=["flow"])
