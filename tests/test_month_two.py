"""Going on from an earlier run, and learning from one's proxy after it has ended."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TABLE_TASK, class_folders, cli, round_of, run, same, scores, table, table_experiment

from fedekd_app import FedeKDError, predict
from fedekd_app.api.preflight import going_on
from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import expand, load_settings, written
from fedekd_app.data.pool import SPLITS
from fedekd_app.data.site_data import SiteData
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.errors import EarlierError
from fedekd_app.federation.client import app
from fedekd_app.federation.wire import Request
from fedekd_app.inference.export import Exported
from fedekd_app.methods.consensus import ConsensusMethod, totals_for
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.storage import tensorfile

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
#: A consensus is fitted afresh, so only this method's proxy goes on from the earlier one.
GATED = 'method = "fedekd"\nrounds = 2'


def test_totals_come_to_the_published_proxy():
    proxy = {"1.weight": torch.randn(2, 3), "1.bias": torch.randn(2)}
    proxy |= {"centre": torch.tensor([60.0, 0, -2]).double(), "scale": torch.tensor([12.0, 1, 0.1]).double()}
    settings = load_settings(
        None, expand({"method": "fedekd-plus", "data.name": "diabetes", "task.kind": "regression"})
    )
    method = ConsensusMethod(ConsensusMethod.Config.of(settings).model_copy(update={"task": CLASSIFICATION}))
    again = method.published(totals_for(CLASSIFICATION, proxy))
    assert all(torch.allclose(again[key], value, atol=1e-5) for key, value in proxy.items())


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def grown(path, rows, seed):
    """New rows come first, so that no row keeps its number."""
    old = pd.read_csv(path)
    pd.concat([pd.read_csv(table(path, rows, seed)), old]).to_csv(path, index=False)


def ids(home, split):
    return SiteData.load(home / "state/data.safetensors").splits[split].ids


def month(file, out, earlier=None, changes=None, **options):
    changes = merge(expand(changes or {}), {"earlier": {"dir": str(earlier)}} if earlier else {})
    return run(out, settings_to_run(written(file, changes)), **options)


@pytest.mark.slow
def test_more_patients_a_new_site_and_one_fewer_and_then_its_return(tmp_path):
    file = table_experiment(tmp_path, head=GATED, task=TABLE_TASK + 'metric = "accuracy"\n')
    month(file, first := tmp_path / "first", changes={"goal.balance": True})
    before, sent = contents(first), []
    file.write_text(file.read_text().replace("south", "west"))
    table(tmp_path / "west.csv", seed=5)
    grown(tmp_path / "north.csv", 20, 9)

    def watching(message, context):
        sent.append((round_of(message), Request.of(message).weights(message)))
        return app(message, context)

    result = month(file, second := tmp_path / "second", first, handler=watching)
    assert contents(first) == before
    for split in SPLITS:
        old, new = ({int(row) for row in ids(run / "sites/north", split)} for run in (first, second))
        assert {row - 20 for row in new if row >= 20} == old and min(new) < 20
    proxy = load_file(first / "proxy.safetensors")
    assert all(same(weights, proxy) == (round == 1) for round, weights in sent), "the alone arms must not get it"

    tested = pd.read_csv(second / "sites/north/test.csv")
    assert json.loads((second / "sites/north/model/model.json").read_text())["operating_point"]["goal"] == {
        "balance": True
    }
    chances = predict(first / "sites/north/model", tmp_path / "north.csv").probabilities[tested.id, 1]
    assert scores(result, "previous_score") == {
        "north": np.mean((chances > 0.5) == (tested.label == "ill")),
        "west": None,
    }

    file.write_text(file.read_text().replace("sites.west", "sites.south").replace("west.csv", "south.csv"))
    grown(tmp_path / "south.csv", 10, 3)
    month(file, third := tmp_path / "third", second)
    assert {int(row) - 10 for row in ids(third / "sites/south", "train")} >= set(
        map(int, ids(first / "sites/south", "train"))
    )


@pytest.mark.slow
def test_each_arm_starts_from_its_own_earlier_model(tmp_path):
    month(file := table_experiment(tmp_path, head=GATED), tmp_path / "first")
    started = {}

    def watching(message, context):
        reply = app(message, context)
        if not round_of(message) and not started:
            started.update(tensorfile.load(tmp_path / "second/sites/north/state/round-0.safetensors")[0])
        return reply

    month(file, tmp_path / "second", tmp_path / "first", handler=watching)
    ended = tensorfile.load(tmp_path / "first/sites/north/state/round-2.safetensors")[0]
    for part in ("joined/private/model", "alone/private/model", "twin/private/model", "alone/broadcast"):
        assert tensorfile.group(ended, part) and same(tensorfile.group(started, part), tensorfile.group(ended, part))


@pytest.mark.parametrize("method", ["fedekd", "fedekd-plus"])
@pytest.mark.slow
def test_a_site_keeps_the_previous_model_only_if_the_new_one_is_worse(tmp_path, method):
    head = f'rounds = 4\nmethod = "{method}"\ntrain.lr = 0.01'
    file = table_experiment(tmp_path, head=head, task=TABLE_TASK + 'metric = "accuracy"\n')
    month(file, tmp_path / "first")
    for name, rows in (("north", 0), ("south", 200)):
        grown(tmp_path / f"{name}.csv", rows, 7)
    data = pd.read_csv(tmp_path / "north.csv")
    trained = list(map(int, ids(tmp_path / "first/sites/north", "train")))
    data.loc[trained, "outcome"] = data.outcome[trained].map({"ill": "well", "well": "ill"})
    data.to_csv(tmp_path / "north.csv", index=False)
    result = month(file, tmp_path / "second", tmp_path / "first")
    assert result["sites"]["north"]["kept_previous"] and result["sites"]["north"]["score"] > 0.8
    previous, now = (
        predict(tmp_path / f"{run}/sites/north/model", tmp_path / "south.csv") for run in ("first", "second")
    )
    assert np.array_equal(previous.probabilities, now.probabilities)
    record = json.loads((tmp_path / "second/sites/north/verdict.json").read_text())
    assert record["since_previous"]["delta"] < 0 and record["scores"]["new"]["accuracy"] < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("folds", [1, 2])
def test_keeping_the_previous_model_is_no_gain_from_joining(tmp_path, folds):
    """Nothing is distilled, so the arms are the same, and the second month's training ruins both."""
    head = f'method = "fedekd"\nrounds = 3\nfolds = {folds}\ngate.lambda-kd = 0\ntrain.lr = 0.02'
    file = table_experiment(tmp_path, head=head)
    month(file, tmp_path / "first", changes={"task.metric": "log-loss"})
    grown(tmp_path / "north.csv", 30, 7)
    data = pd.read_csv(tmp_path / "north.csv")
    data.assign(dose=data.dose + 3 * (data.index < 30)).to_csv(tmp_path / "north.csv", index=False)
    ruinous = {"task.metric": "log-loss", "train.weight-decay": 5, "train.optimizer": "sgd", "train.lr": 0.1}
    result = month(file, tmp_path / "second", tmp_path / "first", ruinous)
    assert all(scores(result, "kept_previous").values())
    assert scores(result, "delta") == {"north": 0, "south": 0}
    before, now = (Exported.open(tmp_path / run / "sites/north/model") for run in ("first", "second"))
    assert before.card["ranges"] == now.card["ranges"]


@pytest.mark.slow
def test_samples_that_were_learned_from_unlabelled_are_not_tested_once_they_have_labels(tmp_path):
    file = table_experiment(tmp_path)
    pd.read_csv(table(tmp_path / "waiting.csv", 30, 9)).drop(columns="outcome").to_csv(tmp_path / "waiting.csv")
    month(file, tmp_path / "first", changes={"sites.north.unlabelled": str(tmp_path / "waiting.csv")})
    month(file, tmp_path / "second", tmp_path / "first")
    grown(tmp_path / "north.csv", 30, 9)
    month(file, tmp_path / "third", tmp_path / "second")
    assert set(map(int, ids(tmp_path / "third/sites/north", "train"))) >= set(range(30))


def test_a_site_under_a_new_name_is_refused(earlier, tmp_path):
    (renamed := earlier / "renamed.toml").write_text(
        (earlier / "experiment.toml").read_text().replace("sites.north", "sites.northern")
    )
    with pytest.raises(EarlierError, match=r"site northern: 48 of its samples were learned from at the site north"):
        going_on(load_settings(renamed, {"earlier": {"dir": str(earlier / "first")}}), tmp_path)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"task.classes": ["ill", "well"]}, 'task.classes was ."well", "ill". and is now ."ill", "well".'),
        ({"task.numeric": ["age"]}, "task.numeric was"),
        ({"method": "fedavg"}, 'method was "fedekd-plus"'),
        ({"sites.north.model": "linear"}, "site north: .* the private model was 'mlp' and is now 'linear'"),
        ({"sites.north.data": "south.csv"}, "site north: only 0 of the earlier run's 60 samples"),
        ({"plus.consensus": False}, "plus.consensus was"),
        ({"earlier.dir": "."}, "choose a folder outside it"),
        ({"earlier.dir": "first/sites"}, "is not a finished run"),
        ({"folds": 2}, "folds was 1, and with 2"),
    ],
)
def test_what_no_longer_fits_is_named_and_nothing_changes(earlier, monkeypatch, changes, cause):
    monkeypatch.chdir(earlier)
    before = contents(earlier)
    with pytest.raises(FedeKDError, match=cause):
        going_on(load_settings("experiment.toml", expand({"earlier.dir": "first"} | changes)), Path("second"))
    assert contents(earlier) == before


@pytest.fixture(scope="module")
def earlier(tmp_path_factory, no_pages):
    folder = tmp_path_factory.mktemp("earlier")
    month(table_experiment(folder), folder / "first")
    return folder


def test_a_released_run_keeps_its_splits_and_its_model_gets_a_threshold(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("released") / "folders-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    old = pd.read_csv("north.csv")
    pd.concat([old.assign(age=old.age + 0.5)[:20], old]).to_csv("north.csv", index=False)
    result = month("experiment.toml", tmp_path / "next", tmp_path / "finished")
    was, now = ({int(row) for row in ids(Path(run, "sites/north"), "test")} for run in ("finished", "next"))
    assert {row - 20 for row in now if row >= 20} == was and result["sites"]["north"]["previous_score"] is not None
    with pytest.raises(FedeKDError, match="--data"):
        cli("threshold", "finished/sites/north/model", "--balance")
    before = predict("finished/sites/north/model", "south.csv")
    cli("threshold", "finished/sites/north/model", "--sensitivity", 0.9, "--data", "south.csv")
    after, ill = predict("finished/sites/north/model", "south.csv"), pd.read_csv("south.csv").outcome == "ill"
    assert np.array_equal(before.probabilities, after.probabilities)
    assert 0.9 <= np.mean(np.array(after.predictions)[ill] == "ill") < 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedekd", "fedekd-plus"])
def test_under_folds_a_patient_keeps_their_fold_and_each_fold_its_models(tmp_path, method):
    file = table_experiment(tmp_path, head=f'rounds = 2\nfolds = 3\nmethod = "{method}"')
    file.write_text(file.read_text().replace("[task]", '[task]\nmetric = "log-loss"'))
    first = month(file, tmp_path / "first")
    grown(tmp_path / "north.csv", 30, 8)
    sent = {}

    def watching(message, context):
        sent[round_of(message)] = Request.of(message).weights(message)
        return app(message, context)

    second = month(file, tmp_path / "second", tmp_path / "first", handler=watching)
    for fold in (1, 2, 3):
        old, new = (
            set(
                map(
                    int,
                    SiteData.load(tmp_path / run / f"sites/north/state/data-fold-{fold}.safetensors")
                    .splits["test"]
                    .ids,
                )
            )
            for run in ("first", "second")
        )
        assert {row - 30 for row in new if row >= 30} == old
    assert sorted(pd.read_csv(tmp_path / "second/sites/north/test.csv").id) == list(range(90))
    # South has no new patient, so its previous folds score just what they did.
    assert second["sites"]["south"]["previous_score"] == pytest.approx(first["sites"]["south"]["score"], abs=1e-6)
    ended = tensorfile.group(tensorfile.load(tmp_path / "first/checkpoints/round-2.safetensors")[0], "weights")
    assert same(sent[1], ended) == (method == "fedekd")


DAYS = '[task]\nkind = "regression"\ntarget = "days"\nnumeric = ["age", "dose"]'


@pytest.mark.slow
@pytest.mark.parametrize(
    "head, task, first",
    [
        ('method = "fedekd-plus"', DAYS, {}),
        ('method = "fedekd-plus"', TABLE_TASK, {"folds": 2}),
        ('method = "fedekd-plus"\nprivacy.epsilon = 8', TABLE_TASK, {}),
        ('method = "fedavg"', TABLE_TASK, {}),
        ('method = "local"', TABLE_TASK, {}),
    ],
)
def test_nobody_once_trained_on_is_tested_on_whatever_the_earlier_run(tmp_path, head, task, first):
    month(file := table_experiment(tmp_path, head=f"rounds = 3\n{head}", task=task), tmp_path / "first", changes=first)
    trained = set(map(int, ids(tmp_path / "first/sites/north", "train")))
    for name in ("north", "south"):
        grown(tmp_path / f"{name}.csv", 30, 8)
    result = month(file, tmp_path / "second", tmp_path / "first")
    tested = set(pd.read_csv(tmp_path / "second/sites/north/test.csv").id - 30)
    assert tested and not tested & trained and len(trained) > 25
    record = json.loads((tmp_path / "second/sites/north/verdict.json").read_text())
    previous, new = record["validation_scores"]
    assert result["sites"]["north"]["kept_previous"] == (previous < new)


IMAGES = """
rounds = 1
model = { encoder = "flat:build", private = "linear" }
task = { classes = ["a", "b"], image = [1, 12, 12] }
sites.north.data = "north"
"""
FLAT = """
import torch
def build(*_):
    return torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.Flatten())
"""


@pytest.mark.slow
def test_renamed_images_keep_their_split_and_only_new_ones_are_encoded(tmp_path, monkeypatch):
    from fedekd_app.inference import local_encoder

    (tmp_path / "flat.py").write_text(FLAT)
    (file := tmp_path / "experiment.toml").write_text(IMAGES)
    class_folders(tmp_path / "north", "ab")
    month(file, tmp_path / "first")
    for image in list((tmp_path / "north").rglob("*.png")):
        image.rename(image.with_name(f"old{image.name}"))
    for image in class_folders(tmp_path / "more", "ab", 5, seed=1).rglob("*.png"):
        image.rename(tmp_path / "north" / image.parent.name / image.name)
    encoded, features_of = [], local_encoder.features_of

    def counted(images, rows, width, store, encode):
        return features_of(images, rows, width, store, lambda some: encoded.append(len(some)) or encode(some))

    monkeypatch.setattr(local_encoder, "features_of", counted)
    month(file, tmp_path / "second", tmp_path / "first")
    for split in SPLITS:
        old, new = (ids(tmp_path / run / "sites/north", split) for run in ("first", "second"))
        assert {name.replace("old", "") for name in new if "old" in name} == set(old)
    assert sum(encoded) == 10
    model, dark = tmp_path / "second/sites/north/model", np.random.default_rng(0).integers(0, 9, (3, 12, 12), np.uint8)
    assert predict(model, dark, code_dir=tmp_path).outside.all()
    assert not predict(model, tmp_path / "north", code_dir=tmp_path).outside.any()
    assert "distance from the usual image" in json.loads((model / "model.json").read_text())["ranges"]["bounds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", ['method = "fedekd-plus"\nfolds = 2', 'method = "fedekd-plus"\nplus.consensus = false']
)
def test_a_late_site_gains_from_the_published_proxy_and_not_from_a_blank_one(tmp_path, head):
    weights = np.random.default_rng(0).normal(size=30)

    def hospital(name, rows):
        inputs = np.random.default_rng(rows).normal(size=(rows, 30))
        data = pd.DataFrame(inputs).add_prefix("x").assign(y=np.where(inputs @ weights > 0, "b", "a"))
        data.to_csv(tmp_path / f"{name}.csv", index=False)
        return f'sites.{name}.data = "{name}.csv"\n'

    columns = [f"x{number}" for number in range(30)]
    task = f'task = {{ classes = ["a", "b"], target = "y", metric = "log-loss", numeric = {columns} }}'
    (tmp_path / "run.toml").write_text(
        f"rounds = 8\ntrain.batch-size = 128\n{head}\n{task}\n{hospital('north', 600)}{hospital('south', 601)}"
    )
    month(tmp_path / "run.toml", tmp_path / "first")
    hospital("late", 100)
    (published := tmp_path / "published").mkdir()
    for name in ("proxy.safetensors", "settings.json"):
        shutil.copy(tmp_path / "first" / name, published)

    def gain(out):
        cli("adopt", published, tmp_path / "late.csv", "--out", tmp_path / out)
        metrics = json.loads((tmp_path / out / "verdict.json").read_text())["metrics"]
        return metrics["local-score"] - metrics["score"]

    assert gain("adopted") > 0.08
    assert predict(tmp_path / "adopted/model", tmp_path / "north.csv").outside.mean() < 0.04
    proxy = load_file(published / "proxy.safetensors")
    blank = {key: value * ("weight" not in key) for key, value in proxy.items()}
    save_file(blank, published / "proxy.safetensors", {"format_version": "1"})
    assert abs(gain("placebo")) < 0.03
    with pytest.raises(FedeKDError, match="north took part"):
        cli("adopt", published, tmp_path / "north.csv", "--out", tmp_path / "again")
