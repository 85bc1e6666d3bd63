"""Who gains: Δ by group at a site, the sums that leave it, and what the coordinator makes of them."""

import json

import numpy as np
import pandas as pd
import pytest
from consortium import TASKS, hospitals
from support import MARKER, class_folders, run

from fedekd_app.config.catalogue import task_of
from fedekd_app.config.loading import validate
from fedekd_app.config.policy import Policy
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.sources import read_labelled
from fedekd_app.errors import DataError, RefusedError, SettingsError
from fedekd_app.evaluation.intervals import Difference
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.subgroups import Subgroups, combined, declared
from fedekd_app.federation.client import app
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.server.group_totals import groups_of
from fedekd_app.privacy.release import Releases
from fedekd_app.reporting.pages.run_report import write_run_report
from fedekd_app.reporting.run_result import describe_result

GROUPS = {"sex": ["F", "M"], "age": [65]}
MAE = task_of({"kind": "regression", "metric": "mae", "groups": {"a": ["x", "y", "z"], "b": ["p", "q"]}})


def erring(joined, patients=None, task=MAE, **columns):
    """Alone, every sample's error is 1."""
    joined = np.array(joined, float)[:, None]
    levels = {name: np.array([level.strip() for level in own], object) for name, own in columns.items()}
    labels = Labels(task, np.zeros(len(joined)), patients=patients)
    return Subgroups(task, labels, {"final": joined, "alone": np.ones_like(joined)}, levels)


def sent(site, **how):
    rows = zip(declared(site.task), site.sums(**how), strict=True)
    return {name + level: row[1] for (name, level), row in rows if row.any()}


def test_sites_weigh_by_their_patients_and_intervals_allow_for_every_group():
    north, south = erring([2] * 10 + [0] * 20, a="x" * 10 + "y" * 20), erring([3, 5] * 15, a="x" * 30)
    x, y, z, *others = combined(MAE, north.sums(exposed=False) + south.sums(exposed=False))
    assert (x.patients, x.sites, x.delta, x.local_score, x.verdict) == (40, 2, 2.5, 1, "harmed")
    error, reach = 30 * (30**-0.5) / 40, np.hypot(10 * 2 / 10, 30 * 7 / 30) / 40
    assert x.delta_interval[1] == pytest.approx(2.5 + reach + 2.2414 * np.hypot(error, reach), abs=1e-4)
    assert (y.delta, y.verdict, z.patients, [one.patients for one in others]) == (-1, "helped", None, [None, None])
    assert north.results()[0].delta_interval == pytest.approx(Difference(1, 0, 0.2, 10).interval_among(2))


def test_sites_that_share_their_test_samples_gain_no_precision():
    site = erring([3, 5] * 15, a="x" * 30)
    (shared, *_), (own,) = (
        combined(MAE, 3 * site.sums(exposed=False, independent=False), independent=False),
        site.results(),
    )
    assert (shared.patients, shared.delta_interval) == (30, pytest.approx(own.delta_interval))


def test_a_small_group_is_withheld_with_one_that_covers_it_at_a_site_and_in_the_total():
    site = erring([2] * 63, a="x" * 30 + "y" * 30 + "zzz")
    assert sent(site, exposed=True) == {"ay": 30} and sent(site, exposed=False) == {"ax": 30, "ay": 30, "az": 3}
    assert [one.patients for one in combined(MAE, site.sums(exposed=False))[:3]] == [None, 30, None]
    assert [one.patients for one in combined(MAE, 4 * site.sums(exposed=False))[:3]] == [120, 120, 12]
    assert not sent(site, exposed=True, smallest=31)


def test_a_group_is_as_small_as_its_patients_and_a_few_without_a_value_leave_no_remainder():
    assert not sent(erring([2] * 60, np.minimum(np.arange(60), 30), a="x" * 30 + "y" * 30), exposed=True)
    assert sent(erring([2] * 52, a="x" * 20 + "y" * 30 + "  "), exposed=True) == {"ax": 20, "ay": 32}
    assert sent(erring([2] * 42, a="x" * 30 + " " * 12), exposed=True) == {"ax": 30, "a": 12}


@pytest.mark.parametrize(("apart", "shown"), [(0, True), (2, False), (10, True)])
def test_a_column_is_withheld_whose_groups_differ_from_anothers_by_a_few_patients(apart, shown):
    site = erring([2] * 90, a="x" * 30 + "y" * 30 + "z" * 30, b="p" * (60 + apart) + "q" * (30 - apart))
    assert ("bp" in sent(site, exposed=True)) == shown and "ax" in sent(site, exposed=True)


def test_auroc_is_measured_within_each_site_and_never_tells_a_small_class():
    task = task_of({"classes": ["no", "yes"], "metric": "auroc", "groups": {"a": ["x"]}})

    def site(ill, shift):
        targets = (np.arange(40) < ill).astype(int)
        right = np.stack([0.0 * targets, targets + shift], 1)
        return Subgroups(task, Labels(task, targets), {"final": right, "alone": 0 * right}, {"a": np.full(40, "x")})

    (x,) = combined(task, sum(site(*own).sums(exposed=False) for own in ((20, 0), (3, 9), (0, 0))))
    assert (x.score, x.delta, x.sites) == (1, 0.5, 2)
    assert sent(site(20, 0), exposed=True) and not sent(site(3, 0), exposed=True)


def test_groups_are_read_in_the_tasks_spelling_and_units(tmp_path):
    frame = pd.DataFrame({"months": [779, 780, None], "sexe": ["h", "F", "?"], "y": [1, 2, 3]})
    given = {"kind": "regression", "target": "y", "numeric": ["age"], "groups": GROUPS | {"ward": ["east"]}}
    keys = {"rename": {"months": "age", "sexe": "sex"}, "units": {"age": {"divide": 12}}, "groups": ["sex"]}
    pool = read_labelled(frame, task_of(given), Site(**keys, values={"sex": {"H": "M"}}), tmp_path)
    assert {name: [*own] for name, own in pool.groups.items()} == {
        "sex": ["M", "F", ""],
        "age": ["under 65", "65 and over", ""],
    }
    with pytest.raises(DataError, match="'h' is not one of F, M"):
        read_labelled(frame, task_of(given), Site(**keys), tmp_path)


def planned(groups, **keys):
    task = {"classes": ["no", "yes"], "target": "y", "numeric": ["age"], "categorical": {"sex": ["F", "M"]}}
    return validate(Settings, {"task": task | {"groups": groups}, "sites": {name: {} for name in "abc"}, **keys})


@pytest.mark.parametrize(
    ("groups", "why"),
    [
        (["age"], "or the numbers at which to cut it"),
        ({"age": [80, 65]}, "above the one before"),
        ({"sex": ["F"]}, "must be its categories"),
        ({"y": ["no", "yes"]}, "names the outcome"),
        ({"age": [*range(16)]}, "at most 16"),
    ],
)
def test_groups_that_cannot_be_meant_are_refused(groups, why):
    with pytest.raises(SettingsError, match=why):
        planned(groups)


def test_groups_are_part_of_the_plan_and_bound_by_a_sites_policy():
    assert planned(["sex"]).identity()["task.groups.sex"] == ["F", "M"]
    Policy(columns=["age", "sex"]).check(planned(GROUPS))
    with pytest.raises(RefusedError, match="'race'"):
        Policy(columns=["age", "sex"]).check(planned({"race": ["a", "b"]}))


def consortium(folder, kind="classification", rows=120, **keys):
    frame = hospitals(3, rows).assign(sex=lambda own: np.where(own.patient % 2, "F", "M"), note=MARKER)
    for name, own in frame.groupby("site"):
        own.drop(columns=["site", "patient"] + ["sex"] * (name == "s2")).to_csv(folder / f"{name}.csv", index=False)
    task = TASKS[kind] | {"numeric": ["age", "dose"], "groups": GROUPS}
    task |= {"classes": ["0", "1"]} if kind == "classification" else {}
    sites = {name: {"data": folder / f"{name}.csv", "groups": ["note"]} for name in frame.site.unique()}
    given = {"method": "fedekd", "rounds": 1, "analyses": [], "train": {"lr": 0.05}, "proxy": {"lr": 0.05}}
    models = {"private": "linear", "proxy": "linear"}
    return validate(Settings, given | {"task": task, "sites": sites, "model": models, **keys})


@pytest.mark.slow
def test_harm_to_a_group_is_in_the_verdict_of_the_site_its_card_and_the_coordinator(tmp_path, monkeypatch):
    from fedekd_app.site import final_exchange

    def helps_men_and_harms_women(fold, teams):
        outputs, labels = tested(fold, teams)
        women, truth = np.array(fold.setup.groups().get("sex", ["M"] * len(labels.targets))) == "F", labels.targets
        final, alone = truth + np.where(women, 1.5, 0), truth + np.where(women, 1, 3)
        return {name: (alone if "alone" in name else final)[:, None] for name in outputs}, labels

    tested = final_exchange._test
    monkeypatch.setattr(final_exchange, "_test", helps_men_and_harms_women)
    result = run(out := tmp_path / "out", consortium(tmp_path, "regression", 400, privacy={"secure-sum": False}))
    write_run_report(out)
    assert [site["groups_harmed"] for site in result["sites"].values()] == [1, 1, 0]
    assert "helped, but harmed 1 group" in describe_result(result)
    said = "Joining helped {}, but it harmed 1 group of patients"
    assert said.format("the 3 sites on average") in (out / "report.html").read_text()
    assert said.format("s0") in (out / "sites/s0/report.html").read_text()
    card = (out / "sites/s0/model/card.md").read_text()
    assert said.format("s0") in card and "Joining harmed sex = F" in card


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize(("kind", "keys"), [("classification", {"folds": 2}), ("survival", {})])
def test_a_secure_sum_gives_the_mean_of_the_sites_own_figures_and_hides_each(tmp_path, kind, keys):
    settings, replies = consortium(tmp_path, kind, **keys), []

    def watched(message, context):
        replies.append(reply := app(message, context))
        return reply

    result = run(out := tmp_path / "out", settings, watched)
    own = [json.loads(path.read_text())["groups"] for path in sorted(out.glob("sites/*/verdict.json"))]
    for group in result["summary"]["groups"]:
        parts = [site[group["column"]][group["level"]] for site in own if group["column"] in site]
        parts = [part for part in parts if part["delta"] is not None]
        expected = np.average([part["delta"] for part in parts], weights=[part["patients"] for part in parts])
        assert (group["delta"], group["sites"]) == (pytest.approx(expected), len(parts))
    assert [group["sites"] for group in result["summary"]["groups"]] == [3, 3, 2, 2]
    assert any(group["delta"] for group in result["summary"]["groups"])

    words = {at: reply.content["metrics"]["group-sums"] for at, reply in enumerate(replies[-3:])}
    assert min(abs(word) for part in words.values() for word in part) > 2**32
    secure = settings.with_secure_sum(True)
    assert groups_of(secure, words) and not groups_of(secure, {0: words[0]})
    assert not any(MARKER in repr(reply.content) for reply in replies)
    ledger = json.loads((out / "sites/s0/ledger.jsonl").read_text().splitlines()[-1])
    assert ledger["values"]["group-sums"] in words.values()
    releases = Releases(out / "sites/s0/state/release.safetensors", "s0", "", secure, Policy())
    assert releases.masked_at_close(np.ones((6, 6))) is None, "one mask must never hide two sets of sums"

    write_run_report(out)
    table = pd.read_csv(out / "tables/groups.csv")
    assert table[table.worst].delta.tolist() == pytest.approx(
        [result["summary"]["worst_group_delta"], result["summary"]["worst_delta"]]
    )
    assert all("worst group" in text for text in (describe_result(result), (out / "report.html").read_text()))


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
def test_a_list_of_images_with_several_labels_has_groups(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        files = sorted(class_folders(tmp_path / name, "ab", 40, ord(name)).rglob("*.png"))
        labels = {"u": np.arange(80) // 40, "v": rng.integers(0, 2, 80), "age": rng.integers(40, 90, 80)}
        pd.DataFrame({"image": files, **labels}).to_csv(tmp_path / f"{name}.csv", index=False)
    task = {"kind": "multi-label", "classes": ["u", "v"], "image": [1, 8, 8], "metric": "log-loss"}
    given = {"method": "fedekd", "rounds": 1, "folds": 2, "model": {"private": "linear", "proxy": "linear"}}
    sites = {name: {"data": tmp_path / f"{name}.csv", "patient": False} for name in "ab"}
    settings = validate(Settings, given | {"task": task | {"groups": {"age": [65]}}, "sites": sites})
    young, old = run(tmp_path / "out", settings)["summary"]["groups"]
    assert young["patients"] + old["patients"] == 160 and young["delta"] != old["delta"]


@pytest.mark.parametrize("withholds", [False, True])
def test_under_epsilon_nothing_by_group_leaves(withholds):
    outbox = Outbox(None, "north", withholds=withholds)
    metrics = outbox._pack(Reply({"num-groups-harmed": 1}, group_sums=[1.0]))["metrics"]
    assert len(metrics) == (0 if withholds else 2)
