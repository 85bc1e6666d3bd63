"""What goes to a coordinator, to another hospital and to a latecomer, where sites hold different columns."""

import json
import shutil
from dataclasses import asdict

import pytest
from support import cli, run
from test_different_columns import patients, written

from fedekd_app.config.loading import load_settings
from fedekd_app.federation.server.jobs import _settings_of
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
