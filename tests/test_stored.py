"""What earlier releases stored must keep opening. The archives hold runs on made-up tables, and never change."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import cli, result_in, run, scores

from fedekd_app import predict
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import load_settings, validate, written
from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.inference.export import Exported
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.reporting.folder import RunFolder


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("*.zip")), ids=lambda path: path.stem)
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def settings_of(folder, **changes):
    return validate(Settings, RunFolder(folder).settings() | changes)


@pytest.mark.slow
def test_an_interrupted_run_resumes_with_an_alone_arm_that_has_trained_every_round(stored):
    resumed = run(stored / "interrupted", settings_of(stored / "interrupted"), resume=True)
    assert scores(resumed, "private_score") == scores(result_in(stored / "finished"), "private_score")
    assert scores(resumed, "twin_score") == scores(RunFolder(stored / "finished").result(), "twin_score")
    afresh = run(stored / "afresh", settings_of(stored / "interrupted"))
    assert resumed["summary"] == afresh["summary"] and set(scores(resumed, "baseline").values()) == {"alone"}
    assert scores(resumed, "local_log_loss") == pytest.approx(scores(afresh, "local_log_loss"), abs=1e-5)


def test_a_run_goes_on_with_the_proxy_that_it_began_with_whatever_is_now_the_default(stored, monkeypatch):
    monkeypatch.setattr("fedekd_app.reporting.pages.site_report.write_site_report", lambda home: None)
    file = stored / "experiment.toml"
    file.write_text(file.read_text().replace(', proxy = "linear"', ""))
    assert load_settings(file).plus.consensus
    began = settings_of(stored / "interrupted").plus.consensus
    settings = settings_to_run(written(file, {}), RunFolder(stored / "interrupted").settings())
    assert run(stored / "interrupted", settings, resume=True)["config"]["plus"]["consensus"] == began
    finished, resumed = (load_file(stored / name / "proxy.safetensors") for name in ("finished", "interrupted"))
    assert all(torch.allclose(resumed[key], value, atol=1e-4) for key, value in finished.items())


def test_a_resume_cannot_switch_on_a_setting_that_was_added_since(stored):
    with pytest.raises(SettingsError, match="folds was 1 and is now 5"):
        run(stored / "interrupted", settings_of(stored / "interrupted", folds=5), resume=True)


@pytest.mark.slow
def test_version_2_keeps_its_threshold_and_can_be_gone_on_from(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-2.zip", tmp_path)
    cli("threshold", tmp_path / "finished/sites/south/model", "--balance")
    run(tmp_path / "next", load_settings(tmp_path / "experiment.toml", {"earlier": {"dir": tmp_path / "finished"}}))
    goals = [Exported.open(model).point.goal for model in sorted(tmp_path.glob("next/sites/*/model"))]
    assert goals == [Goal(sensitivity=0.8), Goal(balance=True)]


def test_an_exported_model_predicts_as_it_did_and_the_reports_rebuild(stored):
    found = predict("finished/sites/north/model", "north.csv").predictions
    with (stored / "finished/sites/north/test.csv").open() as file:
        logged = {int(row["id"]): row["prediction"] for row in csv.DictReader(file)}
    assert {row: found[row] for row in logged} == logged
    cli("report", "finished")
    assert len(list(stored.glob("finished/**/report.html"))) == 3
    for page in stored.glob("finished/**/report.html"):
        assert ("baseline was the plain twin" in page.read_text()) == (
            result_in(stored / "finished")["format_version"] == 1
        )
