"""A site with a gross mistake finds it at home, and stays out of every sum."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support import cli, result_in, round_of, run, site_of

import fedekd_app
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.site_data import Split
from fedekd_app.errors import FederationError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.methods.screening.mistakes import mistakes_of
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.pages.run_report import write_run_report
from fedekd_app.reporting.run_result import describe_result
from fedekd_app.site.configured.portraits import portrait_of_images, portrait_of_table

COLUMNS = {"numeric": ["age", "glucose"], "categorical": {"smokes": ["n", "y"], "walks": ["n", "y"]}}
TASKS = {
    "classification": {"classes": ["0", "1"], "target": "ill"},
    "regression": {"kind": "regression", "target": "days"},
    "multi-label": {"kind": "multi-label", "classes": ["ill", "frail"]},
    "survival": {"kind": "survival", "time": "days", "event": "ill", "horizons": [50]},
}


def rows_of(seed, count=150):
    rng = np.random.default_rng(seed)
    age, glucose = rng.normal(60 + seed, 9, count), rng.lognormal(1.8, 0.2, count)
    smokes, walks = rng.random(count) < 0.15, rng.random(count) < 0.85
    risk = (age - age.mean()) / 6 + (glucose - 6) / 2
    ill, frail = risk + rng.logistic(size=(2, count)) > 0
    numbers = {"age": age, "glucose": glucose, "days": 60 - 4 * risk + rng.normal(0, 5, count)}
    return pd.DataFrame(numbers | {"smokes": smokes * 1, "walks": walks * 1, "ill": ill * 1, "frail": frail * 1})


MISTAKES = {
    "reversed": lambda rows: rows.assign(ill=1 - rows.ill, days=120 - rows.days),
    "units": lambda rows: rows.assign(glucose=18 * rows.glucose),
    "numbers": lambda rows: rows.assign(age=rows.glucose, glucose=rows.age),
    "categories": lambda rows: rows.assign(smokes=rows.walks, walks=rows.smokes),
    "backwards": lambda rows: rows.assign(glucose=12.5 - rows.glucose),
    "days": lambda rows: rows.assign(days=24 * rows.days),
}


def found_by(portraits):
    ballots = [one.ballot() for one in portraits]
    others = [{key: sum(one[key] for one in ballots) - own[key] for key in own} for own in ballots]
    return {at: own[0].text for at, own in enumerate(map(mistakes_of, portraits, others)) if own}


def found_in(tables, kind="classification"):
    settings, portraits = validate(Settings, {"task": COLUMNS | TASKS[kind], "sites": {"a": {}}}), []
    for rows in tables:
        inputs, targets = (
            torch.tensor(rows[[*names]].to_numpy()) for names in (settings.task.columns, settings.task.outcomes)
        )
        order = torch.arange(len(rows))
        cohort = Cohort("a", inputs, 2, targets.squeeze(1), 0 * order, torch.tensor(rows.index))
        portraits.append(portrait_of_table(settings, cohort))
    return found_by(portraits)


@pytest.mark.parametrize(
    ("kind", "mistake", "cause"),
    [
        ("classification", "reversed", "What points to '1' at the other sites points to '0' here, in 'ill'"),
        ("regression", "reversed", "points to low here, in 'days'"),
        ("multi-label", "reversed", "points to 'no' here, in 'ill'"),
        ("survival", "reversed", "points to 'censored (0)' here"),
        ("classification", "units", "'glucose' is near 110 here, and near 5.7 at most other sites. Is it in other"),
        ("regression", "days", "Column 'days' is near 1400 here"),
        ("classification", "numbers", "while 'glucose' is near"),
        ("classification", "categories", "Column 'smokes' has the shares here that 'walks' has"),
        ("classification", "backwards", "Column 'glucose' goes with 'ill' one way here"),
    ],
)
def test_two_wrong_sites_of_eight_name_their_mistake_and_the_others_find_none(kind, mistake, cause):
    tables = [rows_of(seed, 600) for seed in range(8)]
    found = found_in([*map(MISTAKES[mistake], tables[:2]), *tables[2:]], kind)
    assert list(found) == [0, 1] and cause in found[0]


@pytest.mark.parametrize("mistake", ["reversed", "units"])
def test_it_takes_a_majority_to_put_a_site_in_the_wrong(mistake):
    wrong, sound = MISTAKES[mistake](rows_of(0)), [rows_of(1), rows_of(2)]
    assert not found_in([wrong, sound[0]])
    assert list(found_in([wrong, *sound])) == [0]


def test_a_skewed_test_that_few_patients_get_may_differ_tenfold():
    def tested(seed, times, share):
        rng, rows = np.random.default_rng(seed), rows_of(seed, 900)
        return rows.assign(glucose=np.where(rng.random(900) < share, times * rng.lognormal(0, 1.3, 900), np.nan))

    for share, found in ((0.3, []), (0.9, [0])):
        assert list(found_in([tested(seed, 1 if seed else 10, share) for seed in range(5)])) == found


def test_chance_is_no_mistake_however_often_a_patient_is_repeated():
    def noise(seed):
        rows = rows_of(seed, 30)
        return pd.concat([rows.assign(ill=np.random.default_rng(seed).permutation(rows.ill))] * 20)

    assert not any(found_in([noise(seed + site) for site in range(5)]) for seed in range(0, 20, 5))


def images_found(mixes, inverted=()):
    """Classes 0 and 1 are light in the middle, and class 2 dark."""
    settings = validate(Settings, {"task": {"image": [1, 8, 8], "classes": list("abc")}, "sites": {"a": {}}})
    rng, portraits = np.random.default_rng(0), []
    for site, mix in enumerate(mixes):
        labels = np.repeat(range(3), mix)
        images = rng.integers(80, 100, (len(labels), 8, 8, 1))
        images[:, 2:6, 2:6] += np.where(labels < 2, 70, -70)[:, None, None, None]
        images = (255 - images if site in inverted else images).astype(np.uint8)
        train = Split(images, np.arange(len(labels)), labels, [])
        portraits.append(portrait_of_images(settings, {"train": train}, "a", 5))
    return found_by(portraits)


def test_inverted_images_are_told_from_a_site_whose_one_class_is_rightly_dark():
    found = images_found([(30, 30, 0)] * 8, inverted=(2, 5))
    assert list(found) == [2, 5] and "inverted" in found[2]
    assert not images_found([(0, 0, 40), *[(30, 30, 6)] * 5])


def federation(folder, wrong=None, names="abcde", **changes):
    """`wrong` has a mistake by site."""
    folder.mkdir(exist_ok=True)
    for name in names:
        rows = rows_of("abcde".index(name))
        rows = MISTAKES[wrong[name]](rows) if name in (wrong or {}) else rows
        rows = rows.replace({column: {0: "n", 1: "y"} for column in COLUMNS["categorical"]})
        rows.drop(columns=["days", "frail"]).to_csv(folder / f"{name}.csv", index=False)
    sites = {name: {"data": str(folder / f"{name}.csv")} | changes.pop(name, {}) for name in names}
    quick = {
        "rounds": 2,
        "twin": False,
        "analyses": [],
        "model": {"private": "linear"},
        "personalize": {"boosting": False},
    }
    quick["train"] = {"epochs": 1, "batches": 2}
    return validate(Settings, {"task": COLUMNS | TASKS["classification"], "sites": sites} | quick | changes)


def same_proxy(first, second):
    first, second = (load_file(out / "proxy.safetensors") for out in (first, second))
    return all(torch.allclose(first[key], second[key], atol=1e-5) for key in first)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [True, False])
def test_the_rest_get_the_proxy_that_they_would_have_by_themselves_and_no_table_lacks_a_site(tmp_path, secure):
    changes = {"privacy": {"secure-sum": secure}, "analyses": ["table1", "effects", "shared-model"]}
    result = run(out := tmp_path / "out", federation(tmp_path, {"b": "units"}, "abcd", **changes))
    run(rest := tmp_path / "rest", federation(tmp_path, None, "acd", **changes), twins=tmp_path / "twins")
    assert same_proxy(out, rest) and result["stayed_out"] == 1
    assert (rest / "tables/table1.csv").exists() and not [*out.glob("tables/*"), *out.glob("shared-model")]
    assert not any("totals/" in key for file in out.glob("checkpoints/*.safetensors") for key in load_file(file))
    write_run_report(out)
    for page in ("report.html", "paper.html"):
        assert "1 site(s) stayed out" in (out / page).read_text()
    for name in ("report.html", "verdict.json", "site.log"):
        assert [own.parent.name for own in out.glob(f"sites/*/{name}") if "other units" in own.read_text()] == ["b"]
    assert ("stays_out" in (out / "rounds.jsonl").read_text().replace("-", "_")) != secure


@pytest.mark.slow
def test_whoever_meets_the_site_or_its_model_is_told_that_it_stayed_out(tmp_path):
    result = run(out := tmp_path / "out", federation(tmp_path, {"b": "reversed"}, "abcd", twin=True))
    assert [name for name, site in result["sites"].items() if site["stayed_out"]] == ["b"]
    assert [line[0] for line in describe_result(result).splitlines() if line.endswith("stayed out")] == ["b"]
    write_run_report(out)
    assert (out / "report.html").read_text().count(">stayed out<") == 1
    assert "b stayed out: check its data" in (out / "sites/b/report.html").read_text()
    for name, suspect in (("a", False), ("b", True)):
        model, rows = out / "sites" / name / "model", tmp_path / f"{name}.csv"
        with collected_warnings() as warned:
            fedekd_app.predict(model, rows)
        told = warned, fedekd_app.threshold(model, balance=True).warnings, fedekd_app.evaluate(model, rows).warnings
        assert ["stayed out" in str(text) for text in (*told, (model / "card.md").read_text())] == [suspect] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"plus": {"solver": "admm"}, "folds": 2}, {"plus": {"consensus": False}, "twin": True}]
)
def test_every_kind_of_proxy_leaves_the_site_out(tmp_path, changes):
    for out, names in (("out", "abcd"), ("rest", "acd")):
        run(tmp_path / out, federation(tmp_path, {"b": "reversed"}, names, **changes), twins=tmp_path / out / "twins")
    assert same_proxy(tmp_path / "out", tmp_path / "rest")
    assert result_in(tmp_path / "out")["sites"]["b"]["delta"] == (0 if changes.get("twin") else None)


@pytest.mark.slow
def test_a_site_that_comes_late_stays_out_too_and_a_resume_keeps_the_count(tmp_path):
    settings = federation(tmp_path, {"a": "units", "e": "reversed"}, rounds=3)

    def late(message, context):
        if round_of(message) == 3:
            raise KeyboardInterrupt
        return None if site_of(context) == 4 and round_of(message) < 0 else app(message, context)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", settings, late, twins=tmp_path / "twins")
    assert run(tmp_path / "out", settings, resume=True, twins=tmp_path / "twins")["stayed_out"] == 2
    run(tmp_path / "rest", federation(tmp_path, None, "bcd", rounds=3), twins=tmp_path / "twins")
    assert same_proxy(tmp_path / "out", tmp_path / "rest")


def test_no_update_goes_into_a_sum_with_two_real_parts(tmp_path):
    rounds = set()

    def spy(message, context):
        rounds.add(round_of(message))
        return app(message, context)

    with pytest.raises(FederationError, match="stayed out, which leaves 2"):
        run(tmp_path / "out", federation(tmp_path, {"b": "units"}, "abc"), spy)
    assert max(rounds) == 0
    assert (
        "glucose: unlike the others"
        in json.loads((tmp_path / "out/sites/b/state/standing.json").read_text())["advice"][-2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"b": {"confirmed": ["glucose: unlike the others"]}}, {"privacy": {"epsilon": 8}}])
def test_nobody_stays_out_who_has_confirmed_its_data_or_under_epsilon(tmp_path, changes):
    settings = federation(tmp_path, {"b": "units"}, "abc", **changes)
    assert run(tmp_path / "out", settings, twins=tmp_path / "twins")["stayed_out"] == 0


@pytest.mark.slow
def test_a_column_stays_at_home_if_those_left_that_hold_it_may_be_too_few(tmp_path):
    lacking = {"c": {"lacks": ["walks"]}}
    run(out := tmp_path / "out", federation(tmp_path, {"b": "units"}, "abcd", **lacking), twins=tmp_path / "twins")
    weights = load_file(out / "proxy.safetensors")["1.weight"]
    assert weights[:, 4:6].all() and not weights[:, 7:].any()


@pytest.mark.slow
def test_across_machines_nothing_that_the_coordinator_reads_tells_which_site_stays_out(tmp_path, no_pages):
    settings, seen = federation(tmp_path, {"b": "reversed"}, "abcd"), {name: [] for name in "abcd"}
    cli("provision", "localhost", *seen, "--out", tmp_path, "--no-require-approval")
    files = [tmp_path / "sites" / name / "site.toml" for name in seen]
    for name, file in zip(seen, files, strict=True):
        file.write_text(file.read_text().replace('data = "data"', f'data = "{tmp_path / name}.csv"'))

    def spy(message, context):
        content = (reply := app(message, context)).content
        sizes = [array.shape for record in content.array_records.values() for array in record.values()]
        seen[content["site"]["name"]].append((dict(content["metrics"]), sizes))
        return reply

    grid = DirectGrid(spy, {node: {"site": file} for node, file in enumerate(files)})
    result = Experiment(settings, RunFolder(tmp_path / "out"), say=len).run(grid)
    assert result["stayed_out"] == 1 and seen["a"] == seen["b"] and "num-examples" not in str(seen)
    assert {site["stayed_out"] for site in result["sites"].values()} == {None}
    write_run_report(tmp_path / "out")
    assert "would show who stayed out" in (tmp_path / "out/report.html").read_text()
    assert ["other way round" in cli("status", file.parent) for file in files] == [False, True, False, False]
