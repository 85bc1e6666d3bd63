"""Groups at provisioned sites, called in this process, and in a study's table."""

import json

import pytest
from support import run, table, table_experiment
from test_consent import Consortium

from fedekd_app.config.loading import load_site
from fedekd_app.config.study import load_study
from fedekd_app.errors import FederationError
from fedekd_app.federation.client import app
from fedekd_app.reporting.comparison import compare
from fedekd_app.reporting.run_result import describe_result
from fedekd_app.reporting.study_tables import rows
from fedekd_app.site.governance.plan_summary import describe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
GROUPED = {"twin": True, "rounds": 1, "method": "fedekd", "task.groups": ["ward"]}


def test_the_total_waits_for_the_last_site_to_close(tmp_path):
    sites = Consortium(tmp_path)

    def without_west(message, context):
        return None if context.node_id == 2 and message.metadata.message_type == "evaluate" else app(message, context)

    with pytest.raises(FederationError, match="not every site has its final model"):
        sites.run(GROUPED, without_west)
    assert "were not combined" in describe_result(json.loads((sites.out / "result.json").read_text()))
    result = sites.run(GROUPED, resume=True)
    tested = sum(site["n_test"] for site in result["sites"].values())
    assert sum(group["patients"] for group in result["summary"]["groups"]) == tested
    said = dict(describe(sites.settings(GROUPED), load_site(sites.north / "site.toml")))["By group"]
    assert said.endswith("masked in the secure sum. 'ward': 'east', 'west'")


def test_under_epsilon_only_the_site_knows_who_gains(tmp_path):
    sites = Consortium(tmp_path)
    result = sites.run(GROUPED | {"method": "fedekd-plus", "privacy.epsilon": 8})
    assert not result["summary"]["groups"] and not any("group" in str(line.get("values")) for line in sites.ledger())
    (verdict,) = sites.north.glob("state/*/verdict.json")
    assert json.loads(verdict.read_text())["groups"]["ward"].keys() == {"east", "west"}


def test_a_study_shows_the_worst_group_of_a_source_that_is_shared_out(tmp_path):
    file = table_experiment(tmp_path, (), "rounds = 1\ndata.sites = 2\ndata.partition = 'iid'\ndata.test = 'shared'")
    file.write_text(f"{file.read_text()}groups.age = [55]\n[source]\ndata = '{table(tmp_path / 'all.csv', 200).name}'")
    (study := tmp_path / "study.toml").write_text(
        'methods = ["fedekd"]\nseeds = [0]\ndatasets.d.base = "experiment.toml"'
    )
    manifest = load_study(study, {}, tmp_path)
    (cell,) = manifest.cells
    result = run(tmp_path / "cells" / cell.key, cell.settings)
    summary = result["summary"]
    assert sum(group["patients"] for group in summary["groups"]) == result["sites"]["site-0"]["n_test"]
    (panel,) = compare(tmp_path, manifest)
    assert dict(zip(*rows(panel, None), strict=True))["worst group's Δ"] == panel.show.delta(
        summary["worst_group_delta"]
    )
