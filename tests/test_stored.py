"""What earlier releases stored must keep opening. The archives hold runs on made-up tables, and never change."""

import csv
import shutil
from pathlib import Path

import pytest
from support import cli, result_in, run, scores

from fedekd_app import predict
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.reporting.folder import RunFolder


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("*.zip")), ids=lambda path: path.stem)
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_interrupted_run_resumes(stored):
    settings = validate(Settings, RunFolder(stored / "interrupted").settings())
    assert scores(run(stored / "interrupted", settings, resume=True)) == scores(result_in(stored / "finished"))


def test_an_exported_model_predicts_as_it_did_and_the_reports_rebuild(stored):
    found = predict("finished/sites/north/model", "north.csv").predictions
    with (stored / "finished/sites/north/test.csv").open() as file:
        logged = {int(row["id"]): row["prediction"] for row in csv.DictReader(file)}
    assert {row: found[row] for row in logged} == logged
    cli("report", "finished")
    assert len(list(stored.glob("finished/**/report.html"))) == 3
