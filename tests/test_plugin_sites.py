"""What an app's site gets with no code of its own: folds, intervals by patient, and its policy."""

import csv
import re

import pytest
import torch
from safetensors.torch import load_file
from support import cli, round_of, same
from test_plugin_apps import BY_LOSS, linear, refusal, results, rows, sites
from test_plugin_runs import NOISED, deployed, watched, with_test
from torch.utils.data import DataLoader

from fedekd_app import FedeKD, FedeKDError
from fedekd_app.site.governance.ledger import Ledger

pytestmark = pytest.mark.usefixtures("no_pages")


def samples_in(state):
    with next(state.glob("*/site-0/test.csv")).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("loader", ["test", "validation"])
def test_copies_of_a_patient_do_not_narrow_an_interval(loader, tmp_path):
    def width(copies, patients):
        own = {"validation": None, "test": None, loader: DataLoader((rows(9) + rows(8)) * copies, 64, shuffle=True)}
        site = results(tmp_path, own=lambda _: own | {"patients": patients})
        return site["delta-high"] - site["delta-low"]

    once = width(1, None)
    assert width(9, {loader: [*range(32)] * 9}) == pytest.approx(once, rel=0.2) and width(9, None) < once / 2


@pytest.mark.parametrize(
    ("patients", "said"),
    [
        ([row // 2 for row in range(16)], '"test": ...'),
        ({"test": range(5)}, "5 ids for 16 samples of the test loader"),
        ({"tests": range(16)}, "'tests', which is none"),
    ],
)
def test_patients_that_would_leave_an_interval_wrong_are_refused(patients, said, tmp_path):
    assert said in refusal(tmp_path, own=lambda _: {"patients": patients})


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"privacy.secure-sum": True}, NOISED])
def test_folds_test_each_patient_once_on_a_model_that_never_saw_them(more, tmp_path):
    patients = [f"p{row % 24}" for row in range(48)]
    own = {"train": DataLoader(rows(0) + rows(1) + rows(2), 16, shuffle=True), "patients": patients}
    strategy = FedeKD(settings=BY_LOSS | {"folds": 3} | more)
    result = strategy.start(sites(tmp_path, own=lambda _: own, count=3), linear(), 1, out=tmp_path / "out")
    site, samples = strategy.site_results["site-0"], samples_in(tmp_path)
    assert (site["num-examples"], site["num-test"], site["num-test-patients"]) == (48, 48, 24)
    assert sorted(int(row["id"]) for row in samples) == [*range(48)]
    assert all(row["patient"] == patients[int(row["id"])] for row in samples)
    assert len({(row["patient"], row["fold"]) for row in samples}) == 24
    assert same(result.arrays.to_torch_state_dict(), load_file(tmp_path / "out/proxy.safetensors"))
    assert "validation= or test= takes no part" in next(tmp_path.glob("*/site-0/site.log")).read_text()


@pytest.mark.slow
def test_a_folds_outputs_owe_nothing_to_its_own_labels(tmp_path):
    """Under ε the folds are dealt blind, so one label can change while every row stays in its fold."""

    def chances(name, data):
        own = {"train": DataLoader(data, 16), "validation": None, "test": None, "patients": range(32)}
        strategy = {"settings": BY_LOSS | {"folds": 2, "privacy.epsilon": 8, "plus.share": False}}
        results(tmp_path / name, strategy=strategy, own=lambda _: own)
        return {row["id"]: (row["fold"], row["p_1"]) for row in samples_in(tmp_path / name)}

    (inputs, label), *rest = data = rows(0) + rows(1)
    before, after = chances("before", data), chances("after", [(inputs, 1 - label), *rest])
    moved = {fold for id, (fold, chance) in before.items() if after[id] != (fold, chance)}
    assert moved == {"1", "2"} - {before["0"][0]}


def ruled(state, rules, **options):
    grid = deployed(sites(state, **options))
    grid.nodes[100] |= {f"policy.{key}": value for key, value in rules.items()}
    return grid


@pytest.mark.parametrize(
    "rules",
    [
        {"methods": "fedekd, fml"},
        {"min-patients": 49},
        {"secure-sum": True},
        {"max-epsilon": 8},
        {"min-peers": 1},
        {"columns": "age"},
    ],
)
def test_a_rule_in_the_node_config_binds_the_site(rules, tmp_path):
    with pytest.raises(FedeKDError, match=f"site-0 refuses this plan by its policy.{next(iter(rules))}"):
        FedeKD().start(ruled(tmp_path, rules), linear(), 1)
    assert [entry["fields"] for entry in Ledger(tmp_path / "sites/site-0").verified()] == [["refusal"]]


@pytest.mark.slow
def test_the_budget_holds_across_runs(tmp_path):
    def start(epsilon):
        grid = ruled(tmp_path, {"max-epsilon": 5, "min-patients": 48}, own=lambda _: {"patients": with_test(range(16))})
        FedeKD(settings=BY_LOSS | {"privacy.epsilon": epsilon}).start(grid, linear(), 1)

    start(4)
    with pytest.raises(FedeKDError, match=r"site-0 refuses this plan by its policy\.max-epsilon"):
        start(4)
    start(1)
    for folder in (tmp_path / "sites/site-0", min(tmp_path.glob("2*/site-0"))):
        assert 4 < float(re.search(r"in all: ε = ([\d.]+)", cli("ledger", folder))[1]) < 5


@pytest.mark.slow
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_plan_waits_for_approval_and_stops_when_that_is_withdrawn(in_a_file, tmp_path):
    def start(watch=lambda message, context, reply: reply):
        grid = ruled(tmp_path / "state", {} if in_a_file else {"require-approval": True})
        grid.nodes[100] |= {"site": str(folder / "site.toml")} if in_a_file else {}
        (strategy := FedeKD(settings=BY_LOSS, min_replies=2)).start(watched(grid, watch), linear(), 2)
        return sorted(strategy.site_results)

    def withdraw(message, context, reply):
        if round_of(message) == 1 and context.node_id == 100:
            cli("approve", folder, plan, "--revoke")
        return reply

    (tmp_path / "site.toml").write_text('name = "north"\nstate = "own"\n')
    folder = tmp_path if in_a_file else tmp_path / "state/sites/site-0"
    with pytest.raises(FedeKDError, match="has not approved this plan"):
        start()
    plan = re.match(r"plan (\w+)", shown := cli("approve", folder))[1]
    assert "whatever the app's own code reads" in shown and "proxy.epochs = 1" in shown
    cli("approve", folder, plan)
    assert start() == ["north" if in_a_file else "site-0", "site-1"]
    assert "allowed by account" in cli("ledger", folder)
    with pytest.raises(FedeKDError, match=r"round 2 has 1 of the 2 .* has not approved"):
        start(withdraw)


def test_a_real_site_blurs_a_score_that_would_count_a_small_class(tmp_path):
    rare = [(inputs, torch.tensor(int(row < 3))) for row, (inputs, _) in enumerate(rows(5) + rows(6) + rows(7)[:6])]

    def score(place):
        strategy = FedeKD(settings=BY_LOSS | {"task.metric": "balanced-accuracy"})
        strategy.start(place(sites(tmp_path, own=lambda _: {"test": DataLoader(rare, 64)})), linear(), 1)
        return strategy.site_results["site-0"]["local-score"]

    exact = score(lambda grid: grid)
    assert score(deployed) == round(exact, 2) != exact


@pytest.mark.slow
def test_a_damaged_site_stops_the_run_and_a_rewind_goes_on(tmp_path):
    def start(name, watch=lambda message, context, reply: reply, **switches):
        grid = watched(sites(tmp_path / "state"), watch)
        result = FedeKD(settings=BY_LOSS).start(grid, linear(), 3, out=tmp_path / name, **switches)
        return result.arrays.to_torch_state_dict()

    def damage(message, context, reply):
        if (round_of(message), context.node_id) == (2, 101):
            next(tmp_path.glob("state/*/site-1/state/round-2.safetensors")).write_text("torn")
        return reply

    with pytest.raises(FedeKDError, match="site-1 has a damaged checkpoint"):
        start("broken", damage)
    assert same(start("broken", resume=True, rewind=True), start("whole"))
