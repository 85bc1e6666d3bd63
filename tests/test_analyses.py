"""Analyses in whole runs: beside the rounds, under the secure sum, with sites that drop out, and on the page."""

import csv
import json

import pandas as pd
import pytest
import torch
from support import TABLE_TASK, round_of, run, site_of, table_experiment, weights_in
from test_consent import Consortium

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import expand, load_settings, received
from fedekd_app.config.policy import Policy
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.federation.client import app
from fedekd_app.methods.registry import as_rehearsed
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.reporting.pages.paper import write_paper
from fedekd_app.site.governance.consent import Consent, hash_of
from fedekd_app.site.governance.plan_summary import describe

SITES = ("east", "north", "south", "west")
QUICK = {"twin": False, "train.epochs": 1, "model.private": "linear", "analyses": ["flow", "table1-by-site"]}


def settings_in(folder, changes=None, sites=SITES[:3]):
    return load_settings(table_experiment(folder, sites), expand(QUICK | (changes or {})))


def riding(message):
    return [key for key in message.content.array_records.get("arrays", {}) if key.startswith("analysis/")]


def assert_pooled(out, folder):
    pooled = pd.concat(map(pd.read_csv, folder.glob("*.csv")))
    overall = pd.read_csv(out / "tables/table1.csv").set_index(["column", "statistic"])["overall"].sort_index()
    expected = [pooled["dose"].mean(), pooled["dose"].std(), pooled["dose"].quantile(0.75)]
    assert [overall["dose"][key] for key in ("mean", "sd", "q3")] == pytest.approx(expected)


@pytest.mark.slow
def test_analyses_ride_under_the_secure_sum_and_change_no_model(tmp_path):
    asked, changes = [], {"method": "fedavg", "rounds": 2, "sites.east.skip-unlabelled": True}
    settings = settings_in(tmp_path, changes)
    with (tmp_path / "east.csv").open("a") as file:
        file.write("".join(f"4{row},,east,fine,,\n" for row in range(6)))

    def watched(message, context):
        asked.extend([round_of(message)] * bool(riding(message) and not site_of(context)))
        reply = app(message, context)
        assert not riding(reply)
        return reply

    run(out := tmp_path / "out", settings, watched)
    assert asked == [1, 2, 4, 5, 6, 7, 8]
    assert_pooled(out, tmp_path)
    flow = dict(pd.read_csv(out / "tables/flow.csv").to_numpy())
    assert [flow[step] for step in ("Rows read", "Left out: no outcome", "Rows analysed")] == [186, 6, 180]
    ledger = [json.loads(line) for line in (out / "sites/east/ledger.jsonl").read_text().splitlines()]
    assert ledger[0]["terms"]["analyses"] == QUICK["analyses"] and {line["round"] for line in ledger} == set(range(9))
    run(tmp_path / "bare", settings.model_copy(update={"analyses": ()}))
    assert weights_in(tmp_path / "bare") == weights_in(out) and not (tmp_path / "bare/paper.html").exists()


@pytest.mark.slow
def test_a_sum_that_lacks_a_site_holds_nothing_of_the_analyses(tmp_path):
    settings, masked = settings_in(tmp_path, {"rounds": 3, "plus.screen": False}, SITES), {1: [], 2: []}

    def absent_once(message, context):
        if round_of(message) == 1 and site_of(context) == 3:
            return None
        reply = app(message, context)
        if "masked" in (arrays := reply.content.array_records.get("arrays", {})) and round_of(message) in masked:
            masked[round_of(message)].append(arrays["masked"].numpy()[-200:])
        return reply

    run(tmp_path / "out", settings, absent_once)
    assert [(len(parts), fixedpoint.total(parts).any()) for parts in masked.values()] == [(3, False), (4, True)]
    assert_pooled(tmp_path / "out", tmp_path)


@pytest.mark.slow
def test_analyses_wait_for_a_site_that_is_away_and_a_resume_finishes_them(tmp_path):
    settings, out = settings_in(tmp_path, {"rounds": 2, "federation.min-sites": 3}, SITES), tmp_path / "out"
    run(out, settings, lambda asked, at: None if round_of(asked) > 1 and site_of(at) == 3 else app(asked, at))
    assert "every site must take part, and west did not" in (out / "paper.html").read_text()
    assert not (out / "tables/table1.csv").exists()
    run(out, settings, resume=True)
    assert_pooled(out, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "why"), [({"privacy.epsilon": 3}, "privacy.epsilon"), ({"method": "local"}, "share nothing")]
)
def test_withheld_analyses_are_never_asked_for_and_the_page_says_why(tmp_path, changes, why):
    def watched(message, context):
        assert not riding(message)
        return app(message, context)

    run(tmp_path / "out", settings_in(tmp_path, changes | {"rounds": 1}), watched)
    assert why in (tmp_path / "out/paper.html").read_text() and not (tmp_path / "out/tables").exists()


def test_a_sites_own_column_is_usual_only_in_a_simulation_and_always_needs_approval(tmp_path):
    unset = settings_in(tmp_path, {"analyses": None})
    assert "table1-by-site" in as_rehearsed(unset).analyses and "table1" in unset.across_machines().analyses
    site = DeployedSite(name="east", state=tmp_path / "state", policy={"require-approval": False})
    assert Consent(site).given(unset.across_machines()) == "the site's policy"
    by_site = settings_in(tmp_path).across_machines()
    assert "its column of Table 1" in dict(describe(by_site, site))["'table1-by-site' shows of this site alone"]
    with pytest.raises(RefusedError, match="shows this site's own figures"):
        Consent(site).given(by_site)


def test_a_plan_from_before_analyses_has_none_and_keeps_its_hash(tmp_path):
    older = settings_in(tmp_path, {"analyses": None}).with_secure_sum(True)
    assert not (now := received(older.model_dump(mode="json"))).analyses and hash_of(now) == hash_of(older)


def test_an_unknown_analysis_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(SettingsError, match=r"'tabel1' is neither built in nor installed.*table1"):
        run(tmp_path / "out", settings_in(tmp_path, {"analyses": ["tabel1"]}))
    assert not (tmp_path / "out/settings.json").exists()


def test_users_text_stays_text_on_the_page_and_in_its_files(tmp_path):
    text = "=1+1<script>$x^$"
    settings = load_settings(table_experiment(tmp_path, task=TABLE_TASK.replace('"outcome"', f'"{text}"')))
    frame = pd.DataFrame({text: [text], "number": [-1.5]})
    parts = [text, Table("own", text, frame), Plot("own", text, lambda axes: axes.set_title(text))]
    write_paper(tmp_path / "out", settings, [Chapter(text, parts)])
    page = (tmp_path / "out/paper.html").read_text()
    assert "<script>" not in page + (tmp_path / "out/figures/own.svg").read_text() and "&lt;script&gt;" in page
    with (tmp_path / "out/tables/own.csv").open() as file:
        assert list(csv.reader(file)) == [[f"'{text}", "number"], [f"'{text}", "-1.5"]]


def test_a_site_answers_once_in_each_of_eight_extra_exchanges(tmp_path):
    settings = settings_in(tmp_path).with_secure_sum(True)
    releases = Releases(tmp_path / "release", "east", "plan", settings, Policy(), False)
    releases.begin({"weights": torch.zeros(2)})
    one, other = ({"analysis/flow/wanted": torch.ones(1), "analysis/flow/given/x": torch.tensor(x)} for x in (1.0, 2.0))
    releases.offer(releases.admit(11, 2, one, 0), {}, 1, Keyring.simulated("east", settings.site_names))
    releases.admit(11, 2, one, 0)
    for round in (10, 11):
        with pytest.raises(RefusedError, match="after making an update for round 11"):
            releases.admit(round, 2, other, 0)
    with pytest.raises(SettingsError, match="the plan's keys"):
        releases.admit(12, 2, other, 0)


@pytest.mark.slow
def test_deployed_sites_give_the_overall_column_unasked_and_keep_their_own(tmp_path):
    sites = Consortium(tmp_path)
    sites.run({"analyses": None, "rounds": 1, "task.kind": "regression", "task.classes": [], "task.target": "days"})
    assert_pooled(sites.out, tmp_path)
    table = pd.read_csv(sites.out / "tables/table1.csv")
    assert list(table)[3:] == ["overall"] and "median" in set(table["statistic"][table["column"] == "days"])
    assert "table1" in sites.ledger()[0]["terms"]["analyses"]
