"""Add one patient to any data: the sum before noise moves by at most 1 a fit, and no other reply changes."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Array
from support import TABLE_TASK, class_folders, round_of, run, table, table_experiment
from test_consent import Consortium

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.errors import DataError, FederationError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.site.configured.by_patient import by_patient
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.configured.warm_start import EarlierSite

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
IMAGES = {"task.image": [1, 12, 12], "task.classes": "a,b,c", "privacy.epsilon": 1}
MARKS = {"no column": None, "train": ["train"], "no test": ["train", "val"], "all": ["train", "train", "val", "test"]}


def patients(rng, names, marks, coarse):
    """One to three rows each. Coarse rows are often equal, within a split and across splits. Nobody has a dose."""
    rows = pd.DataFrame({"patient": names, "split": rng.choice(marks or [""], len(names))})
    rows = rows.loc[rows.index.repeat(rng.integers(1, 4, len(names)))].reset_index(drop=True)
    ages = rng.integers(40, 44, len(rows)).astype(float) if coarse else rng.uniform(20, 90, len(rows))
    ward, outcome = rng.choice(["east", "west"], len(rows)), rng.choice(["well", "ill"], len(rows))
    return rows.assign(age=ages, dose=np.nan, ward=ward, outcome=outcome)


def neighbours(rng, marks, ids):
    """Two months' tables without and with one patient, who may copy others' rows, be wild, or be corrected."""
    coarse = rng.random() < 0.4
    first = patients(rng, [f"p{number}" for number in range(70)], marks, coarse)
    second = pd.concat([first, patients(rng, [f"q{number}" for number in range(30)], marks, coarse)], ignore_index=True)
    if rng.random() < 0.3:
        second.loc[rng.choice(len(first), 3), "age"] += 0.5
    yield first, second
    for mark, kind in zip(
        rng.permutation(["train", "train", "test", "val"]), ("copy", "wild", "plain", "plain"), strict=True
    ):
        own = first.sample(5 if ids else 1, random_state=rng).assign(patient=f"x{rng.integers(1e6)}", split=mark)
        own = {"copy": own, "wild": own.assign(age=9e9, dose=-7e8), "plain": own.assign(age=33.3)}[kind]
        later = own if kind == "copy" else own.assign(age=own["age"] + 1)
        yield tuple(pd.concat(parts).sample(frac=1, random_state=rng) for parts in ((first, own), (second, later)))


def fingerprints(fit):
    """A sum in which each row's vector is long, and in a direction of its own."""
    rows = by_patient(fit, lambda _: None)

    def vectors(some):
        values = torch.cat([rows.inputs(some).double().nan_to_num(-1), rows.targets[some, None]], 1)
        mixing = torch.randn(values.shape[1], 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        return (50 * (values % 1000)[:, :, None] * mixing).sum(1).sin()

    return rows.clipped_sum(vectors)


def months(settings, tables, folder, unwanted, monkeypatch):
    """Each month's fits, where each goes on from the month before."""
    own = settings.sites["north"].model_copy(update={"patient": "patient" not in unwanted and "patient"})
    earlier = None
    for month, rows in enumerate(tables):
        rows.drop(columns=unwanted).to_csv(folder / "north.csv", index=False)
        site = ConfiguredSite("north", "x", settings, own, folder / str(month), folder, deployed=True)
        folds = [*range(settings.cross_validation), None]
        monkeypatch.setattr(site, "_earlier_fit", lambda index, e=earlier, f=folds: e and e.fit(f[index]))
        yield (fits := site.split())
        (site.home / "state").mkdir(parents=True, exist_ok=True)
        for fit, path in zip(fits, site._snapshots(site.home), strict=True):
            fit.save(path)
        earlier = EarlierSite(site.home)


def ways():
    quick = {("no column", False, "folds = 1"), ("no column", True, "folds = 3"), ("no test", True, "folds = 1")}
    for way in itertools.product(MARKS, (True, False), ("folds = 1", "folds = 3", 'data.test = "validation"')):
        yield pytest.param(*way, marks=() if way in quick else pytest.mark.slow)


@pytest.mark.parametrize(("marks", "ids", "setting"), list(ways()))
def test_one_more_patient_moves_only_their_own_part_of_the_sums(marks, ids, setting, tmp_path, monkeypatch):
    settings = load_settings(table_experiment(tmp_path, ["north"], f"privacy.epsilon = 1\n{setting}"))
    rng = np.random.default_rng(list(f"{marks}{ids}{setting}".encode()))
    unwanted = ["split"] * (not MARKS[marks]) + ["patient"] * (not ids)
    without, *others = (
        torch.stack(
            [
                torch.stack(list(map(fingerprints, fits)))
                for fits in months(settings, tables, tmp_path, unwanted, monkeypatch)
            ]
        )
        for tables in neighbours(rng, MARKS[marks], ids)
    )
    squares = (torch.stack(others) - without).square().sum(-1)  # by neighbour, month and fit
    assert 0.99 < squares.max() < 1 + 1e-6
    assert squares.sum(-1).max() == pytest.approx(settings.folds)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_the_only_image_of_a_split_folder_moves_no_other(split, tmp_path):
    settings = load_settings(None, expand(IMAGES | {"sites.north.data": str(tmp_path / "images")}))
    own, summed = settings.sites["north"].model_copy(update={"patient": False}), []
    for folder, classes, count, seed in (("train", "ab", 25, 0), (split, "c", 1, 1)):
        class_folders(tmp_path / "images" / folder, classes, count, seed)
        (fit,) = ConfiguredSite("north", "x", settings, own, tmp_path / "home", tmp_path, deployed=True).split()
        rows = by_patient(fit, lambda name, fit=fit: torch.from_numpy(fit.splits[name].targets))
        summed.append({image.numpy().tobytes() for image in rows.inputs(torch.arange(len(rows.of_row)))})
    assert len(summed[0]) > 30 and summed[0] <= summed[1] and len(summed[1] - summed[0]) <= (split != "test")


@pytest.mark.parametrize(("marks", "ids"), [("no column", False), ("no test", True), ("all", False)])
def test_nobody_is_tested_who_is_in_the_sum_or_was_learned_from(marks, ids, tmp_path, monkeypatch):
    settings = load_settings(table_experiment(tmp_path, ["north"], "privacy.epsilon = 1"))
    first = patients(np.random.default_rng(0), [f"p{number}" for number in range(70)], MARKS[marks], False)
    second = first.assign(age=first["age"] + 0.25 * (first.index % 3 == 0))
    unwanted = ["split"] * (not MARKS[marks]) + ["patient"] * (not ids)
    (before,), (after,) = months(settings, (first, second), tmp_path, unwanted, monkeypatch)
    tested, rows = after.splits["test"], by_patient(after, lambda _: None)
    assert len(tested) > 5 and set(tested.ids) <= set(before.splits["test"].ids)
    assert set(tested.numbers[:, 0].astype("f")).isdisjoint(rows.inputs(torch.arange(len(rows.of_row)))[:, 0].numpy())


def test_numbered_folds_are_refused_since_one_patient_could_decide_the_last(tmp_path, monkeypatch):
    settings = load_settings(table_experiment(tmp_path, ["north"], "privacy.epsilon = 1"))
    rows = patients(np.random.default_rng(0), [f"p{number}" for number in range(70)], ["1", "2", "3", "4"], False)
    with pytest.raises(DataError, match="with numbered folds"):
        next(months(settings, [rows], tmp_path, [], monkeypatch))


@pytest.mark.slow
def test_going_on_keeps_what_decides_who_is_in_the_sum(tmp_path):
    head = "privacy.epsilon = 1\nrounds = 1\nfolds = 2\ntwin = false\ntrain.epochs = 1"
    file = table_experiment(tmp_path, ["north"], head)
    run(tmp_path / "first", load_settings(file))
    for change in ({"seed": 1}, {"folds": 1}):
        with pytest.raises(SettingsError, match="keep seed = 0 and folds = 2"):
            run(tmp_path / "next", load_settings(file, change | {"earlier": {"dir": tmp_path / "first"}}))


REGRESSION = '[task]\nkind = "regression"\ntarget = "days"\nnumeric = ["age", "dose"]\nscale = { days = [1500, 200] }\n'


def without_noise(reply):
    """Of its arrays and its fresh key for the masks, only the names."""
    if reply.has_error():
        return reply.error.reason
    return {
        name: {key: None if name == "arrays" or key == "offer" else record[key] for key in record}
        for name, record in reply.content.items()
    }


def north_says(folder, extra, changes, handle=app):
    """Its replies and its log. After the closing it is greeted as if to go on from there."""
    sites, said, asked = Consortium(folder), [], []
    sites.file.write_text(sites.file.read_text().replace(TABLE_TASK, REGRESSION))
    with table(folder / "north.csv").open("a") as file:
        file.write(extra)

    def handler(message, context):
        if "north" not in str(context.node_config["site"]):
            return app(message, context)
        asked.append(message)
        replies = [handle(message, context)]
        if round_of(message) == 3:
            asked[0].content["config"]["fedekd-accepted"] = json.dumps({"north": 3})
            replies.append(app(asked[0], context))
        said.extend(map(without_noise, replies))
        return replies[0]

    sites.run({"privacy.epsilon": 1, "twin": True} | changes, handler)
    return said, next(sites.north.glob("state/2*/site.log")).read_text()


@pytest.mark.parametrize("method", ["fedekd-plus", pytest.param("local", marks=pytest.mark.slow)])
def test_a_patient_who_makes_every_arm_diverge_changes_no_reply(method, tmp_path):
    wild = "50,1,east,fine,ill,1e30\n"
    (without, quiet), (said, log) = (
        north_says(tmp_path / str(len(extra)), extra, {"method": method}) for extra in ("", wild)
    )
    assert said == without and len(said) >= 5 and all(isinstance(reply, dict) for reply in said)
    assert "arm failed" in log and "has no final model" in log and "failed" not in quiet


@pytest.mark.slow
def test_the_alone_arm_starts_from_the_sites_own_weights(tmp_path):
    def huge(message, context):
        for key, array in message.content.get("arrays", {}).items() if not round_of(message) else ():
            message.content["arrays"][key] = Array(np.full_like(array.numpy(), 3e38))
        return app(message, context)

    assert "failed" not in north_says(tmp_path, "", {}, huge)[1]


@pytest.mark.slow
def test_a_deployed_site_says_who_its_patients_are(tmp_path):
    sites = Consortium(tmp_path)
    (own := sites.north / "site.toml").write_text(own.read_text().replace("patient = false", ""))
    with pytest.raises(FederationError, match="north cannot work with these settings"):
        sites.run({"privacy.epsilon": 1})
    assert "set patient" in next(sites.north.glob("state/2*/site.log")).read_text()
