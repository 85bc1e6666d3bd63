"""Sites that hold different columns: each uses all that it has, and the federation hears only of the task's."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from support import run

from fedekd_app import predict
from fedekd_app.config.loading import load_settings
from fedekd_app.data.questions import collected_warnings
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.inference.external_validation import evaluate
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.configured.site_samples import read_samples

pytestmark = pytest.mark.usefixtures("no_pages")

EXPERIMENT = """
rounds = 3
train.epochs = 1
model.private = "mlp-small"

[task]
classes = ["well", "ill"]
target = "outcome"
metric = "auroc"
numeric = ["age", "dose"]
categorical = { ward = ["east", "west"] }

[sites.north]
data = "north.csv"
lacks = ["dose"]
own-columns = ["troponin", "gait"]

[sites.south]
data = "south.csv"

[sites.west]
data = "west.csv"
"""
HELD = {"north": ["age", "ward", "troponin", "gait"], "south": ["age", "dose", "ward"], "west": ["age", "dose", "ward"]}


def patients(seed, rows=120):
    """Troponin all but decides the outcome, and the dose has a say."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(60, 10, rows), "dose": rng.normal(9, 1, rows)}).round(2)
    frame["ward"], frame["gait"] = rng.choice(["east", "west"], rows), rng.choice(["steady", "poor", "none"], rows)
    frame["troponin"] = rng.normal(50, 5, rows).round(2)
    risk = (frame["troponin"] - 50) / 2 + frame["dose"] - 9 + rng.normal(0, 0.8, rows)
    return frame.assign(outcome=np.where(risk > 0, "ill", "well"))


def written(folder):
    for seed, (name, columns) in enumerate(HELD.items()):
        patients(seed)[[*columns, "outcome"]].to_csv(folder / f"{name}.csv", index=False)
    (folder / "e.toml").write_text(EXPERIMENT)
    return folder / "e.toml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    file = written(folder := tmp_path_factory.mktemp("columns"))
    return folder, run(folder / "out", load_settings(file))


def test_both_arms_use_the_sites_own_columns(finished):
    north = finished[1]["sites"]["north"]
    assert north["score"] > 0.8 and north["local_score"] > 0.8
    task = json.loads((finished[0] / "out/sites/north/model/model.json").read_text())["task"]
    assert task["numeric"] == ["age", "dose", "troponin"] and task["categorical"]["gait"] == ["none", "poor", "steady"]


def test_the_coordinators_results_name_no_own_column(finished):
    for name in ("result.json", "rounds.jsonl"):
        assert "troponin" not in (finished[0] / "out" / name).read_text()
    assert finished[1]["config"]["sites"]["north"]["lacks"] == ["dose"]


def test_predict_asks_for_the_columns_that_the_site_has_and_no_others(finished, tmp_path):
    model, new = finished[0] / "out/sites/north/model", patients(9)
    for name, columns in {"all": new.columns, "held": [*HELD["north"], "outcome"], "short": ["age", "ward"]}.items():
        new[columns].to_csv(tmp_path / f"{name}.csv", index=False)
    with collected_warnings() as said:
        assert predict(model, tmp_path / "all.csv").columns == predict(model, tmp_path / "held.csv").columns
    assert sum("'dose'" in text for text in said) == 1
    assert len(evaluate(model, tmp_path / "held.csv", {}).scored) == len(new)
    with pytest.raises(DataError, match="has no column 'troponin'"):
        predict(model, tmp_path / "short.csv")


def test_a_column_that_two_sites_hold_is_in_no_secure_sum_and_they_still_use_it(finished, tmp_path):
    assert finished[1]["config"]["privacy"]["secure-sum"]
    proxy = load_file(finished[0] / "out/proxy.safetensors")
    assert proxy["1.weight"].shape == (2, 7) and proxy["1.weight"][:, 0].all()
    assert not proxy["1.weight"][:, [1, 3]].any() and not proxy["centre"][[1, 3]].any()
    patients(9).iloc[[0, 0]].assign(dose=[8, 10]).to_csv(tmp_path / "new.csv", index=False)
    low, high = predict(finished[0] / "out/sites/south/model", tmp_path / "new.csv").probabilities[:, 1]
    assert high > low + 0.1


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"lacks": ["dos"]}, SettingsError, "sites.north: lacks names 'dos'.*did you mean 'dose'"),
        ({"own-columns": ["Age"]}, SettingsError, "own-columns names 'Age', which the task has"),
        ({"lacks": []}, DataError, "has no column 'dose'.*add it to the site's lacks"),
        ({"own-columns": ["tropnin"]}, DataError, "has no column 'tropnin': correct the site's own-columns"),
        ({"own-columns": ["blank"]}, DataError, "column 'blank' is empty"),
        ({"own-columns": ["name"]}, DataError, "column 'name' has 120 different texts"),
    ],
)
def test_a_column_that_is_not_as_declared_is_named(keys, error, message, tmp_path):
    file, north = written(tmp_path), pd.read_csv(tmp_path / "north.csv")
    north.assign(blank=None, name=[f"Mx {at}th" for at in north.index]).to_csv(tmp_path / "north.csv", index=False)
    with pytest.raises(error, match=message):
        settings = load_settings(file, {"sites": {"north": keys}})
        read_samples(settings, "north", settings.sites["north"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"method": "fedekd", "model": {"proxy": "mlp-small"}},
        {"method": "fedavg"},
        {"method": "pooled"},
        {"privacy": {"epsilon": 8}},
        {"folds": 2, "privacy": {"secure-sum": False}},
    ],
    ids=str,
)
def test_every_kind_of_run_exports_a_model_of_the_sites_columns(changes, tmp_path):
    fast = {"rounds": 2, "train": {"lr": 0.03, "epochs": 3}}
    result = run(tmp_path / "out", load_settings(written(tmp_path), changes | fast))
    assert result["sites"]["north"]["local_score"] > 0.75
    whole = changes.get("method") in ("fedavg", "pooled")  # its one model is the federation's
    assert (result["sites"]["north"]["score"] > 0.75) != whole
    patients(9)[["age", "ward"] if whole else HELD["north"]].to_csv(tmp_path / "new.csv", index=False)
    assert len(predict(tmp_path / "out/sites/north/model", tmp_path / "new.csv").ids) == 120


def test_under_epsilon_a_new_category_of_an_own_column_moves_no_other_patient(tmp_path):
    settings = load_settings(written(tmp_path), {"privacy": {"epsilon": 1}})

    def tested():
        return set(read_samples(settings, "north", settings.sites["north"], tmp_path)[0]["test"][1]) - {120}

    before = tested()
    with (tmp_path / "north.csv").open("a") as file:
        file.write("61,east,50,aided,ill\n")  # which comes first among the categories
    assert tested() == before


def test_under_epsilon_only_what_is_summed_reaches_a_patients_row(tmp_path):
    settings = load_settings(written(tmp_path), {"privacy": {"epsilon": 1, "secure-sum": True}})
    for name in ("north", "south"):  # one lacks the dose, and the other keeps it at home
        site = ConfiguredSite(name, "", settings, settings.sites[name], tmp_path / name, tmp_path)
        site.read()
        rows = site.participant(print).setup.folds[0].patients().inputs(slice(None))
        assert rows.isnan().all(0).tolist() == [False, True, False, True, False, False, False]
