"""Joined against alone, personalising, and cross-validation, in whole runs."""

import csv
import json

import numpy as np
import pytest
from safetensors.torch import load_file
from support import TABLE_TASK, cli, run, scores, table_experiment, tiny

from fedekd_app import predict
from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.loading import load_settings
from fedekd_app.errors import FederationError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.reporting.pages.site_report import write_site_report
from fedekd_app.site.arms import SoloArm
from fedekd_app.storage import tensorfile

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")

EVERY_STEP = {"personalize.blend": True, "personalize.fine-tune-epochs": 2, "task.metric": "log-loss"}
NORMED = """
from torch import nn
def build(shape, n):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, n))
"""


def study_cell(out, changes):
    """Scores only, which is quicker."""
    return run(out, tiny(changes), twins=out / "twins")


@pytest.mark.parametrize("method", METHODS)
def test_a_lone_site_gains_exactly_nothing(method, tmp_path):
    (tmp_path / "normed.py").write_text(NORMED)
    lone = {"method": method, "data.sites": 1, "data.samples": 70, "model.code-dir": str(tmp_path)}
    result = study_cell(tmp_path, lone | EVERY_STEP | {"model.private": "normed:build", "model.proxy": "normed:build"})
    site, summary = result["sites"]["site-0"], result["summary"]
    assert (site["delta"], site["delta_interval"], site["verdict"]) == (0, [0, 0], "can't tell")
    assert (summary["verdict"], summary["helped"]) == ("can't tell", 0)
    assert site["score"] != site["twin_score"]


def test_with_nothing_shared_no_site_is_helped_though_all_beat_their_twins(tmp_path):
    result = study_cell(
        tmp_path, {"method": "fedekd-plus", "plus.share": False, "federation.fraction": 0.7} | EVERY_STEP
    )
    assert set(scores(result, "delta").values()) == {0} and set(scores(result, "verdict").values()) == {"can't tell"}
    assert all(site["score"] < site["twin_score"] for site in result["sites"].values())


@pytest.mark.parametrize("method", ["fedekd-plus", "feddyn"])
@pytest.mark.slow
def test_the_alone_arm_is_the_site_in_a_federation_of_its_own_whoever_is_sampled(method, tmp_path):
    def outcome(name, sites, head=""):
        file = table_experiment(tmp_path / name, sites, head=f'method = "{method}"\nrounds = 3\n{head}')
        return run(
            tmp_path / name / "out", load_settings(file, {"task": {"metric": "log-loss"}}), twins=tmp_path / name
        )

    everyone = outcome("all", "abc")
    third = outcome("third", "abc", "federation = { fraction = 0.34, min-sites = 1 }")
    assert {len(row["sites"]) for row in third["rounds"]} == {1}
    assert all(scores(third, key) == scores(everyone, key) for key in ("local_score", "twin_score"))
    assert scores(third) != scores(everyone)
    assert scores(outcome("one", "a"))["a"] == scores(everyone, "local_score")["a"] != scores(everyone)["a"]


@pytest.mark.slow
def test_a_studys_cells_train_an_alone_arm_once_and_score_as_if_each_had_its_own(tmp_path, monkeypatch):
    table_experiment(tmp_path, "abc", head="rounds = 5\nfolds = 2\nfederation.min-sites = 2")
    (file := tmp_path / "study.toml").write_text(
        'sweeps = [{ federation.fraction = [1, 0.6] }]\ndatasets.own.base = "experiment.toml"'
    )
    served, serve = [], SoloArm._serve
    monkeypatch.setattr(SoloArm, "_serve", lambda *given: (served.append(0), serve(*given)))

    def figures(out):
        served.clear()
        cli("study", file, "--out", out, "--set", "settings.runtime.workers=1")
        assert not list(out.glob("cells/twins/alone-*"))
        return [{key: row[key] for key in row if "score" in key} for row in rows(out / "cells.csv")], len(served)

    shared, once = figures(tmp_path / "shared")
    monkeypatch.setattr("fedekd_app.federation.study.runner.alone_arms", lambda *_: None)
    assert figures(tmp_path / "apart") == (shared, 2 * once) and once


def test_twin_false_switches_both_other_arms_off(tmp_path):
    result = study_cell(tmp_path, {"twin": False})
    assert {site[key] for site in result["sites"].values() for key in ("local_score", "twin_score", "verdict")} == {
        None
    }
    assert result["summary"]["verdict"] is None
    state, _ = tensorfile.load(tmp_path / "sites/site-0/state/round-2.safetensors")
    assert {key.partition("/")[0] for key in state} == {"joined", "reply"}


@pytest.mark.slow
def test_a_site_falls_back_from_a_ruined_federation(tmp_path):
    ruined = {"method": "fedavg", "stress.noise-proxy": "site-0,site-1", "train.lr": 0.03, "task.metric": "log-loss"}
    assert study_cell(tmp_path / "stays", ruined)["sites"]["site-2"]["delta"] > 0.1
    site = study_cell(tmp_path / "leaves", ruined | {"personalize.fall-back": True})["sites"]["site-2"]
    assert (site["fell_back"], site["delta"]) == (True, 0)
    with pytest.raises(SettingsError, match="no alone arm to fall back on"):
        tiny({"twin": False, "personalize.fall-back": True})


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def with_patients(file):
    """Two rows a patient."""
    for table in file.parent.glob("*.csv"):
        header, *lines = table.read_text().splitlines()
        table.write_text("\n".join([f"{header},patient", *(f"{line},p{n // 2}" for n, line in enumerate(lines))]))
    return file


@pytest.mark.slow
def test_folds_test_every_patient_once_and_export_a_fit_on_all_rows_wherever_they_run(tmp_path):
    file = with_patients(table_experiment(tmp_path, head='method = "fedekd-plus"\nrounds = 2\nfolds = 3'))
    settings = load_settings(file, {"task": {"metric": "log-loss"}})
    result, home = run(tmp_path / "out", settings), tmp_path / "out/sites/north"
    site = result["sites"]["north"]
    assert (site["n_train"], site["n_test"], site["n_test_patients"], len(result["rounds"])) == (60, 60, 30, 2)
    assert sorted(int(row["id"]) for row in rows(home / "test.csv")) == list(range(60))
    for fold in range(1, 4):
        splits = tensorfile.load(home / f"state/data-fold-{fold}.safetensors")[1]["splits"].values()
        patients = [{int(row) // 2 for row in split["ids"]} for split in splits]
        assert sum(map(len, patients)) == len(set.union(*patients)) == 30
    assert sum(site["predictor"].values()) == pytest.approx(1)
    truth = [row["outcome"] for row in rows(tmp_path / "north.csv")]
    assert np.mean(np.equal(predict(home / "model", tmp_path / "north.csv").predictions, truth)) > 0.8
    assert sorted(load_file(tmp_path / "out/proxy.safetensors")) == [
        "1.bias",
        "1.weight",
        "centre",
        "curves",
        "knots",
        "scale",
    ]
    write_site_report(home)
    assert "3-fold cross-validation" in (home / "report.html").read_text()

    for name in settings.site_names:
        keys = f'name = "{name}"\ndata = "{name}.csv"\nstate = "{name}"\npolicy.require-approval = false'
        (tmp_path / f"{name}.toml").write_text(keys)
    nodes = {node: {"site": str(tmp_path / f"{name}.toml")} for node, name in enumerate(settings.site_names)}
    assert run(tmp_path / "deployed", settings, grid=DirectGrid(app, nodes))["summary"] == result["summary"]


@pytest.mark.slow
def test_no_fold_learns_from_its_own_test_rows(tmp_path):
    """On labels that are noise, a model that can memorise scores at chance only if nothing leaks between folds."""
    rng, columns = np.random.default_rng(0), [f"x{n}" for n in range(40)]
    for name in "ab":
        lines = [",".join([*map(str, rng.normal(size=40).round(2)), rng.choice(["no", "yes"])]) for _ in range(40)]
        (tmp_path / f"{name}.csv").write_text("\n".join([",".join([*columns, "y"]), *lines]))
    task = {"classes": ["no", "yes"], "target": "y", "numeric": columns, "metric": "accuracy"}
    given = {"method": "fedavg", "rounds": 3, "folds": 2, "twin": False, "train": {"lr": 0.01}, "task": task}
    result = run(
        tmp_path / "out",
        load_settings(None, given | {"sites": {n: {"data": str(tmp_path / f"{n}.csv")} for n in "ab"}}),
    )
    assert result["summary"]["mean_score"] < 0.65
    truth = [row["y"] for row in rows(tmp_path / "a.csv")]
    assert np.mean(np.equal(predict(tmp_path / "out/sites/a/model", tmp_path / "a.csv").predictions, truth)) > 0.8


@pytest.mark.parametrize("method", ["fedtype", "pooled", "fedavg-ft"])
@pytest.mark.slow
def test_a_lone_site_gains_nothing_under_folds_either(method, tmp_path):
    task = TABLE_TASK.replace('classes = ["well", "ill"]', 'kind = "regression"\nmetric = "mae"').replace(
        "outcome", "days"
    )
    file = table_experiment(tmp_path, ["a"], head=f'method = "{method}"\nrounds = 1\nfolds = 2', task=task)
    site = run(tmp_path / "out", load_settings(file), twins=tmp_path / "twins")["sites"]["a"]
    assert (site["delta"], site["n_test"], site["n_train"]) == (0, 60, 45 if method == "fedtype" else 60)
    assert site["score"] == site["mae"] < site["rmse"]


def test_folds_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="a benchmark needs data"):
        tiny({"folds": 5, "data.test": "official"})
    with pytest.raises(FederationError, match="cannot use its data"):
        run(tmp_path / "out", load_settings(with_patients(table_experiment(tmp_path, head="folds = 20"))))
    assert "30 patients or samples are too few for 20 folds" in (tmp_path / "out/sites/north/site.log").read_text()


def test_a_metric_that_the_test_samples_cannot_give_is_null_with_its_reason(tmp_path):
    file = table_experiment(tmp_path, head='rounds = 1\nmethod = "fedekd-plus"')
    (tmp_path / "north.csv").write_text((tmp_path / "north.csv").read_text().replace("ill", "well"))
    result = run(tmp_path / "out", load_settings(file, {"task": {"metric": "auroc"}}))
    assert (
        result["sites"]["north"]["score"] is None
        and "cannot give AUROC" in result["sites"]["north"]["undefined"]["score"]
    )
    assert result["summary"]["sites"] == ["south"]
    assert (
        "single class"
        in json.loads((tmp_path / "out/sites/north/verdict.json").read_text())["scores"]["final"]["undefined"]["auroc"]
    )
