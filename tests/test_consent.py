"""Provisioned sites, called in this process: their policies, approvals, budgets and ledgers."""

import io
import json
import re
import shlex
import shutil
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
from flwr.app import Array
from support import ROOT, cli, result_in, round_of, table_experiment

from fedekd_app.config.loading import expand, load_settings, load_site
from fedekd_app.deploy.launch import stage
from fedekd_app.errors import FedeKDError, FederationError, InTheWayError, LedgerError, SettingsError
from fedekd_app.federation.client import answer, app
from fedekd_app.federation.client.bundle import CLIENT_APP, foreign_code
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.site.governance.consent import hash_of
from fedekd_app.site.governance.ledger import Ledger

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
NAMES = ("north", "south", "west")


class Consortium:
    """Only north has the rules. A site needs no approval unless they say so, or it is left `as_provisioned`."""

    def __init__(self, folder, policy="", *, as_provisioned=False):
        self.folder, self.runs = folder, 0
        self.file = table_experiment(folder, NAMES, "rounds = 2\ntwin = false\ntrain.epochs = 1")
        options = [] if as_provisioned else ["--no-require-approval"]
        self.said = cli("provision", "localhost", *NAMES, "--out", folder, *options)
        self.north = folder / "sites/north"
        for name in NAMES:
            file = folder / "sites" / name / "site.toml"
            text = file.read_text().replace('data = "data"', f'data = "{folder / name}.csv"\npatient = false')
            if name == "north":
                text = (text.replace("require-approval", "# ") if "require-approval" in policy else text) + policy
            file.write_text(text)

    def settings(self, changes=None):
        return load_settings(self.file, expand(changes or {})).across_machines()

    def run(self, changes=None, handler=app, resume=False):
        self.runs += not resume
        grid = DirectGrid(
            handler, {n: {"site": self.folder / "sites" / name / "site.toml"} for n, name in enumerate(NAMES)}
        )
        return Experiment(self.settings(changes), RunFolder(self.out), say=len).run(grid, resume=resume)

    @property
    def out(self):
        return self.folder / f"out-{self.runs}"

    def ledger(self):
        return Ledger(self.north / "state").verified()


@pytest.mark.parametrize(
    ("policy", "changes", "rule"),
    [
        ('methods = ["fedekd-plus"]', {"method": "fedavg"}, "methods"),
        ('targets = ["Outcome"]', {"task.target": "note"}, "targets"),
        ('columns = "age, dose, ward"', {"task.numeric": ["age", "days"]}, "columns"),
        ("columns = []", {}, "columns"),
        ("min-patients = 61", {}, "min-patients"),
        ("min-peers = 3", {}, "min-peers"),
        ("secure-sum = true", {"privacy.epsilon": 1, "privacy.secure-sum": False}, "secure-sum"),
        ("max-epsilon = 3", {"privacy.secure-sum": True}, "max-epsilon"),
        ("max-epsilon = 3", {"privacy.epsilon": 3.1}, "max-epsilon"),
        ("max-epsilon = 3", {"privacy.epsilon": 3, "privacy.delta": 1e-3}, "max-epsilon"),
        ("", {"gate.energy": "math:sqrt"}, "imports"),
    ],
)
def test_a_refusal_names_the_rule_and_nothing_else_and_is_recorded(policy, changes, rule, tmp_path):
    sites, reasons = Consortium(tmp_path, policy), []

    def handler(message, context):
        reply = app(message, context) if context.node_id == 0 else None
        reasons.extend([reply.error.reason] if reply else [])
        return reply

    with pytest.raises(FederationError, match=f"site north refuses this plan by its policy.{rule};"):
        sites.run(changes, handler)
    (entry,) = sites.ledger()
    assert reasons == [entry["refusal"]] == [f"fedekd:policy-{rule}:north"]
    assert entry["plan"] == hash_of(sites.settings(changes)) and entry["terms"]["task.target"]


def test_a_plan_within_every_rule_runs(tmp_path):
    rules = 'methods = "fedekd-plus"\ntargets = ["Outcome"]\ncolumns = "AGE, dose, ward, sex"\nmin-patients = 60'
    sites = Consortium(tmp_path, rules + "\nmin-peers = 2\nsecure-sum = true")
    assert sites.run({"privacy.secure-sum": True})["status"] == "completed"
    assert {entry["approved_by"] for entry in sites.ledger()} == {"the site's policy"}


@pytest.mark.parametrize("key", ["method", "gate.energy", "model.proxy", "model.private"])
def test_no_name_is_imported_unless_the_site_allowed_it(key, tmp_path):
    sites = Consortium(tmp_path, 'imports = ["allowed:thing"]')
    for name in ("planted", "allowed"):
        (sites.north / f"{name}.py").write_text(f"open({str(tmp_path / name)!r}, 'w').close()")

        def handler(message, context, name=name):
            config = message.content.config_records["config"]
            plan, (*tables, last) = json.loads(config["fedekd-plan"]), key.split(".")
            (plan[tables[0]] if tables else plan)[last] = f"{name}:thing"
            config["fedekd-plan"] = json.dumps(plan)
            return app(message, context)

        with pytest.raises(FederationError):
            sites.run({"method": "fedekd"}, handler)
        sys.modules.pop(name, None)
    assert not (tmp_path / "planted").exists()
    assert [entry["refusal"] for entry in sites.ledger() if "refusal" in entry].count(
        "fedekd:policy-imports:north"
    ) == 1


def test_only_the_approved_plan_runs_and_an_approval_can_be_withdrawn(tmp_path):
    sites = Consortium(tmp_path, "require-approval = true")
    assert "no plan waits" in cli("approve", sites.north)
    with pytest.raises(FederationError, match="north has not approved this plan"):
        sites.run()
    shown, plan = cli("approve", sites.north), hash_of(sites.settings())
    for words in (
        plan,
        "'outcome', as one of 'well', 'ill'",
        "'age', 'dose', 'ward'",
        "only the sum over three sites or more",
        "twin = false",
    ):
        assert words in shown
    assert plan in cli("approve", sites.north, sites.file) and plan in cli(
        "check", sites.file, "--site", sites.north / "site.toml"
    )
    cli("approve", sites.north, plan.upper(), "--by", "The officer")
    assert sites.run({"federation.round-timeout": 50}, resume=True)["status"] == "completed"
    for change in (
        {"task.target": "note"},
        {"method": "fedavg"},
        {"model.private": "linear"},
        {"rounds": 3},
        {"seed": 1},
    ):
        with pytest.raises(FederationError, match="north has not approved this plan"):
            sites.run(change)

    def withdrawing(message, context):
        if round_of(message) == 2 and context.node_id == 0:
            cli("approve", sites.north, plan, "--revoke")
        return app(message, context)

    with pytest.raises(FederationError, match="north has not approved"):
        sites.run(handler=withdrawing)
    assert [list(row["sites"]) for row in result_in(sites.out)["rounds"]] == [list(NAMES), []]
    summary = cli("ledger", sites.north)
    assert f"approval of plan {plan}, by The officer (account" in summary and f"revocation of plan {plan}" in summary
    assert "refused 8 time(s): unapproved" in summary


def test_a_site_is_safe_as_provisioned_and_its_first_refusal_gives_the_command_that_approves(tmp_path):
    sites, arrays = Consortium(tmp_path / "a b", as_provisioned=True), set()
    assert "fedekd approve SITE_FOLDER HASH" in sites.said
    with pytest.raises(FederationError, match="has not approved this plan"):
        sites.run()
    for log in sites.folder.glob("sites/*/state/*/site.log"):
        cli(*shlex.split(log.read_text().partition("To approve it: fedekd ")[2]))

    def handler(message, context):
        reply = app(message, context)
        arrays.update(key for record in reply.content.array_records.values() for key in record)
        return reply

    grid = DirectGrid(handler, {n: {"site": sites.folder / f"sites/{name}/site.toml"} for n, name in enumerate(NAMES)})
    result = Experiment(load_settings(sites.file), RunFolder(sites.out), say=len).run(grid, resume=True)
    assert result["status"] == "completed" and arrays == {"masked"}


def test_three_sites_go_without_a_secure_sum_only_by_an_approved_plan_that_says_so(tmp_path):
    sites = Consortium(tmp_path)
    for needs_each_update in ({"federation.min-sites": 2}, {"federation.fraction": 0.7}, {"method": "fedkd"}):
        with pytest.raises(SettingsError, match=r"set privacy\.secure-sum = false"):
            sites.run(needs_each_update)
    with pytest.raises(FederationError, match="has not approved this plan"):
        sites.run({"privacy.secure-sum": False})
    assert "update on its own" in cli("approve", sites.north)


def test_a_score_that_would_tell_a_small_classs_size_leaves_rounded(tmp_path):
    sites = Consortium(tmp_path)
    result = sites.run({"task.metric": "auroc", "task.numeric": ["dose"], "twin": True, "rounds": 1})
    exact = json.loads(next(sites.north.glob("state/2*/verdict.json")).read_text())["metrics"]["local-score"]
    assert result["sites"]["north"]["local_score"] == round(exact, 2) != exact


def test_an_approval_waives_no_rule_and_the_coordinators_words_stay_text(tmp_path):
    sites = Consortium(tmp_path, 'require-approval = true\nmethods = ["fedekd-plus"]')
    with pytest.raises(FedeKDError, match=r"policy\.methods"):
        cli("approve", sites.north, sites.file, "--set", "method=fedavg")
    with pytest.raises(SettingsError, match="holds no plan"):
        cli("approve", sites.north, "0" * 32)
    with pytest.raises(FederationError):
        sites.run({"task.target": "sex\x1b[2K\routcome"})
    assert r"'sex\x1b[2K\routcome'" in cli("approve", sites.north)


@pytest.mark.slow
def test_a_site_keeps_its_budget_across_experiments_and_sends_no_figure(tmp_path):
    sites, sent = Consortium(tmp_path, "max-epsilon = 3"), set()

    def handler(message, context):
        reply = app(message, context)
        sent.update(key for record in reply.content.values() for key in record)
        return reply

    private = {"privacy.epsilon": 2, "privacy.secure-sum": True}
    result = sites.run(private | {"folds": 2}, handler)
    assert sent == {"name", "threads", "precision", "device", "offer", "masked", "epsilon"}
    north = result["sites"]["north"]
    assert (north["epsilon"], north["n_train"], north["score"], result["summary"]["mean_score"]) == (
        2,
        None,
        None,
        None,
    )
    cli("report", sites.out)
    assert "Only each site knows" in (sites.out / "report.html").read_text()
    assert json.loads(next(sites.north.glob("state/2*/verdict.json")).read_text())["metrics"]["score"] > 0
    sites.run(private)
    assert "ε = 2.95 at δ = 1e-05" in cli("ledger", sites.north)
    with pytest.raises(FederationError, match=r"north refuses this plan by its policy\.max-epsilon"):
        sites.run(private)
    (sites.north / "state/ledger.jsonl").unlink()
    for _ in range(2):
        with pytest.raises(FederationError, match="north has a damaged ledger"):
            sites.run(private)


def test_a_coordinator_cannot_overspend_by_starting_several_runs_at_once(tmp_path):
    sites, private = Consortium(tmp_path, "max-epsilon = 2"), {"privacy.epsilon": 2, "federation.min-sites": 3}

    def handler(message, context):
        if round_of(message) == 1 and sites.runs == 1:
            sites.run(private)
        return app(message, context)

    with pytest.raises(FederationError, match=r"north refuses this plan by its policy\.max-epsilon"):
        sites.run(private, handler)
    assert "ε = 2 at" in cli("ledger", sites.north)


def test_any_change_to_a_ledger_is_found(tmp_path):
    sites = Consortium(tmp_path)
    sites.run({"rounds": 1, "plus.screen": False})
    file = sites.north / "state/ledger.jsonl"
    lines, head = file.read_text().splitlines(True), re.search(r"--head: (\w+)", cli("ledger", sites.north))[1]
    assert [entry["type"] for entry in sites.ledger()] == ["query", "train", "train", "evaluate"]
    for changed, named in (
        ([lines[0].replace('"outcome"', '"sex"'), *lines[1:]], "line 1: it was changed"),
        ([lines[0], *lines[2:]], "line 2: it was changed, or a line before it is gone"),
        ([lines[0], lines[2], lines[1], lines[3]], "line 2"),
        ([*lines[:2], lines[2].replace('"format_version": 2', '"format_version": 1'), lines[3]], "line 3"),
        ([*lines[:2], "{\n", *lines[2:]], "line 3: this is no entry"),
        (lines[:3], "line 4, is not in"),
    ):
        file.write_text("".join(changed))
        with pytest.raises(LedgerError, match=named):
            cli("ledger", sites.north)
    next(sites.north.glob("state/2*/ledger.jsonl")).unlink()
    with pytest.raises(LedgerError, match="rewritten or cut short"):
        cli("ledger", sites.north, "--head", head)
    file.write_text("".join(lines) + lines[0][:100])
    Ledger(file.parent).append({"type": "start"})
    assert "5 line(s) verified" in cli("ledger", sites.north, "--head", head)


def test_a_released_ledger_is_kept_and_the_chain_starts_after_it(tmp_path):
    (tmp_path / "ledger.jsonl").write_text(
        '{"format_version": 1, "time": "2026", "fields": ["x"], "bytes": 3, "sha256": ""}\n'
    )
    Ledger(tmp_path).append({"type": "start"})
    assert "the first 1 line(s) are of format version 1" in cli("ledger", tmp_path)


def test_submitted_code_is_refused_and_recorded(tmp_path):
    folder, sites = stage(tmp_path / "staged"), Consortium(tmp_path)

    def bundle(**changed):
        files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.*")}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, text in (files | changed).items():
                archive.writestr(name, text)
        return buffer.getvalue()

    assert (ROOT / "client_app.py").read_text() == CLIENT_APP
    assert foreign_code(bundle(**{"client_app.py": CLIENT_APP})) is None
    other = '[tool.flwr.app.components]\nclientapp = "os:abort"'
    for name, text in (("client_app.py", "x"), ("fedekd_app/seeds.py", "x"), ("new.py", ""), ("pyproject.toml", other)):
        assert foreign_code(bundle(**{name: text})) == name
    assert foreign_code(b"no archive")
    with pytest.raises(FederationError, match=r"refuses the submitted app.*policy\.submitted-code"):
        sites.run(handler=partial(answer, bundle=bundle(**{"new.py": ""})))
    assert sites.ledger()[0]["submitted_code"]["differs_in"] == "new.py"


@pytest.mark.slow
def test_provision_pins_the_peers(tmp_path):
    sites = Consortium(tmp_path)
    pinned = (sites.north / "peers.txt").read_text()
    cli("provision", "localhost", "west", "--remove", "west", "--out", tmp_path)
    (sites.north / "peers.txt").write_text(pinned)
    with pytest.raises(FederationError, match="north cannot confirm the other sites"):
        sites.run({"privacy.secure-sum": True})
    cli("provision", "localhost", "--out", tmp_path)
    assert sites.run({"privacy.secure-sum": True})["status"] == "completed"
    (sites.north / "peers.txt").write_text("my notes")
    with pytest.raises(InTheWayError, match=r"peers\.txt"):
        cli("provision", "localhost", "--out", tmp_path)


@pytest.mark.parametrize(
    ("policy", "named"),
    [("method = 'fedekd'", "did you mean 'methods'"), ("submitted-code = true\nsecure-sum = true", "give no other")],
)
def test_a_policy_that_would_not_bind_is_an_error(policy, named, tmp_path):
    with pytest.raises(SettingsError, match=named):
        load_site(Consortium(tmp_path, policy).north / "site.toml")


@pytest.mark.parametrize(
    ("targets", "changes"),
    [
        ("well, ill", {"task.kind": "multi-label"}),
        ("relapse", {"task.target": "relapse", "task.classes": "note, days"}),
    ],
)
def test_the_targets_rule_binds_the_columns_that_are_really_read(targets, changes, tmp_path):
    with pytest.raises(FederationError, match=r"north refuses this plan by its policy\.targets"):
        Consortium(tmp_path, f'targets = "{targets}"').run(changes)


@pytest.mark.parametrize(
    "change",
    [{"fedekd-experiment": "plans"}, {"fedekd-plan": '{"task": null, "model": {"encoder": "timm/resnet18"}}'}],
)
def test_a_message_that_no_strategy_of_ours_sends_is_refused_before_anything_is_fetched(change, tmp_path, monkeypatch):
    sites = Consortium(tmp_path, "")
    monkeypatch.setattr("fedekd_app.models.encoders.own_image", lambda *_: (tmp_path / "fetched").touch())

    def handler(message, context):
        message.content["config"].update(change)
        return app(message, context)

    with pytest.raises(FederationError, match="cannot work with these settings"):
        sites.run(handler=handler)
    assert not (tmp_path / "fetched").exists() and not (sites.north / "state/plans").exists()


def test_under_epsilon_no_weights_make_a_site_tell_of_a_failure(tmp_path):
    sites, errors = Consortium(tmp_path), []

    def handler(message, context):
        if round_of(message) > 1 and (arrays := message.content["arrays"]):
            for key in ("weights", "stretch"):
                arrays[key] = Array(np.full(arrays[key].shape, 3e38, np.float32))
        errors.append((reply := app(message, context)).has_error())
        return reply

    sites.run({"privacy.epsilon": 1}, handler)
    log = next(sites.north.glob("state/2*/site.log")).read_text()
    assert not any(errors) and "sits round 2 out" in log and "has no final model" in log


def test_an_erased_experiments_name_buys_no_free_round(tmp_path):
    sites = Consortium(tmp_path)

    def handler(message, context):
        message.content["config"]["fedekd-experiment"] = "again"
        return app(message, context)

    for _ in range(2):
        sites.run({"privacy.epsilon": 2, "rounds": 1}, handler)
        assert "verified" in cli("ledger", sites.north / "state/again")
        for name in NAMES:
            shutil.rmtree(tmp_path / "sites" / name / "state/again")
    assert "ε = 2.95 at" in cli("ledger", sites.north)


def test_a_sites_own_names_spellings_and_paths_are_in_no_message(tmp_path):
    sites, plans = Consortium(tmp_path), []

    def handler(message, context):
        plans.append(repr([dict(record) for record in message.content.config_records.values()]))
        return app(message, context)

    with pytest.raises(FederationError, match="north"):
        sites.run({"sites.north.rename": {"Alter": "age"}, "sites.north.units": {"dose": 0.0555}}, handler)
    assert '"withheld": ["rename", "units"]' in plans[0]
    assert not any(secret in plan for plan in plans for secret in ("Alter", "0.0555", "north.csv"))
