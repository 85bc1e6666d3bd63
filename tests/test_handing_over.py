"""What goes to a coordinator, to another hospital and to a latecomer, where sites hold different columns."""

import json
import re
import shutil
from dataclasses import asdict

import pytest
from support import cli, run
from test_different_columns import patients, written
from typer.testing import CliRunner

from fedekd_app.cli.audit import show_plan
from fedekd_app.cli.main import app
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import load_settings
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.federation.server.jobs import _settings_of
from fedekd_app.reporting.run_result import describe_result
from fedekd_app.site.governance.consent import hash_of

pytestmark = pytest.mark.usefixtures("no_pages")


@pytest.fixture
def submitted(monkeypatch):
    jobs = []
    monkeypatch.setattr("fedekd_app.deploy.launch.submit", lambda job, *_, **__: jobs.append(job) or True)

    def submit(*arguments):
        cli("run", *arguments, "--superlink", "hub")
        return jobs[-1]

    return submit


def test_a_submitted_job_has_the_same_hash_and_nothing_of_a_sites_own(submitted, tmp_path):
    file, keys = written(tmp_path), ("--set", "sites.north.rename.Alter=age", "--set", "sites.north.model=boosting")
    job = submitted(file, *keys)
    assert not [word for word in ("troponin", "gait", "north.csv", "Alter") if word in json.dumps(asdict(job))]
    whole = load_settings(file, {"sites": {"north": {"model": "boosting"}}})
    assert hash_of(_settings_of(job).across_machines()) == hash_of(whole.across_machines())
    assert _settings_of(job).sites["north"].withheld == ("rename",)


def test_nor_has_a_resumes_override(submitted):
    keys = ("--set", "sites.north.own-columns=troponin", "--set", "sites.south.lacks=[]")
    assert submitted("--resume", "--out", "out", *keys).overrides == {"sites": {"north": {}, "south": {"lacks": ()}}}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    file = written(folder := tmp_path_factory.mktemp("handed"))
    run(folder / "out", load_settings(file, {"rounds": 2, "twin": False, "analyses": []}))
    return folder


@pytest.mark.slow
def test_the_proxy_alone_is_enough_to_adopt_and_tells_nothing_of_a_site(finished, tmp_path):
    shutil.copy(finished / "out/proxy.safetensors", tmp_path)
    content = (tmp_path / "proxy.safetensors").read_bytes()
    assert not [word for word in ("troponin", "north.csv", str(finished), "lacks") if word.encode() in content]
    patients(8).to_csv(tmp_path / "new.csv", index=False)
    for published, out in ((tmp_path, "alone"), (finished / "out", "beside")):
        cli("adopt", published, tmp_path / "new.csv", "--out", tmp_path / out)
    alone, beside = (json.loads((tmp_path / out / "model/model.json").read_text()) for out in ("alone", "beside"))
    assert alone["scores"] == beside["scores"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_another_hospital_names_the_own_columns_that_it_lacks(command, finished, tmp_path):
    patients(8).drop(columns=["troponin", "gait"]).to_csv(tmp_path / "new.csv", index=False)
    arguments = (command, finished / "out/sites/north/model", tmp_path / "new.csv", "--out", tmp_path / "found")
    with pytest.raises(DataError, match=r"(?s)no column 'troponin'.*--set lacks="):
        cli(*arguments)
    with pytest.raises(SettingsError, match="lacks names 'gate'"):
        cli(*arguments, "--set", "lacks=troponin,gate")
    cli(*arguments, "--set", "lacks=troponin,gait")
    assert (tmp_path / "found").exists()


@pytest.mark.slow
def test_a_kept_models_score_is_not_shown_as_the_new_ones(finished):
    result = json.loads((finished / "out/result.json").read_text())
    result["sites"]["north"] |= {"previous_score": 0.692, "score": 0.692, "kept_previous": True}
    assert re.search(r"north +0\.692 +see its report +the previous model", describe_result(result))


def test_a_plan_shows_what_the_site_adds_and_lacks_under_headings_that_stand_apart(tmp_path, capsys):
    site = DeployedSite(name="north", state=tmp_path, lacks="dose", own_columns="troponin,gait")
    show_plan(load_settings(written(tmp_path)).across_machines(), site)
    shown = " ".join(capsys.readouterr().out.split())
    assert "and this site's own 'troponin', 'gait' Without 'dose', which this site lacks" in shown
    assert "'shared-model' sums " in shown and "Imports the plan imports nothing" in shown


def test_ctrl_c_says_how_to_go_on(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fedekd_app.cli.experiments.attend", interrupted)
    ended = CliRunner().invoke(app, ["run", str(written(tmp_path)), "--out", str(tmp_path / "out")])
    assert ended.exit_code and f"--resume --out {tmp_path / 'out'} goes on" in ended.output
