"""From `check` to `predict`."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import TABLE_TASK, class_folders, cli, fedekd, run, table_experiment

from fedekd_app import FedeKDError, predict
from fedekd_app.config.loading import load_settings
from fedekd_app.references import resolve

pytestmark = pytest.mark.usefixtures("no_pages")

IMAGES = """
method = "fedekd-plus"
rounds = 2
task = { classes = ["a", "b", "c"], image = [1, 12, 12], metric = "accuracy" }
model = { private = "cnn-small" }
sites.north = { data = "north", model = "own_net:build", unlabelled = "south" }
sites.south = { data = "south" }
"""
OWN = """
from torch import nn
class View(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)
def build(shape, n):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), View(), nn.Linear(200, n))
"""


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    class_folders(folder / "north", "abc", 20)
    class_folders(folder / "south", "ac", 30, seed=1)
    (folder / "own_net.py").write_text(OWN)
    (folder / "experiment.toml").write_text(IMAGES)
    return folder, run(folder / "out", load_settings(folder / "experiment.toml"))


def test_check_counts_by_split_and_class(images, tmp_path):
    lines = [
        line.split()
        for line in cli(
            "check", images[0] / "experiment.toml", "--site", "south", "--out", tmp_path / "out"
        ).splitlines()
    ]
    assert ["a", "18", "6", "6"] in lines and ["b", "0", "0", "0"] in lines
    assert ["warning:", "no", "training", "sample", "of", "b"] in lines
    assert not list(tmp_path.iterdir())


def test_check_refuses_a_key_that_does_not_count_and_an_unwritable_state(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / "data" / split, "ab", 6, seed=len(split))
    (tmp_path / "e.toml").write_text('task = { classes = ["a", "b"], image = [1, 12, 12] }\nsites.north.ignore = "x*"')
    (tmp_path / "site.toml").write_text('name = "north"\ndata = "data"\nstate = "state"')
    with pytest.raises(FedeKDError, match="not ready: north"):
        cli("check", tmp_path / "e.toml", "--site", tmp_path / "site.toml")
    (tmp_path / "site.toml").write_text('name = "north"\ndata = "data"\nstate = "state"\nignore = []')
    assert "1 site(s) ready" in cli("check", tmp_path / "e.toml", "--site", tmp_path / "site.toml")
    (tmp_path / "file").touch()
    with pytest.raises(FedeKDError, match="not ready: north"):
        cli("check", tmp_path / "e.toml", "--set", f"sites.north.data={tmp_path / 'data'}", "--out", tmp_path / "file")


@pytest.mark.slow
def test_a_moved_export_reproduces_the_logged_score_in_a_new_process(images, tmp_path):
    folder, result = images
    shutil.copytree(folder / "out/sites/north/model", tmp_path / "moved")
    fedekd("predict", "moved", folder / "north", "--out", "p.csv", "--code-dir", folder, cwd=tmp_path)
    predicted = {row["id"]: row for row in rows(tmp_path / "p.csv")}
    assert list(predicted["a/a0.png"]) == ["id", "prediction", "p_a", "p_b", "p_c", "outside"]
    hits = [predicted[row["id"]]["prediction"] == row["label"] for row in rows(folder / "out/sites/north/test.csv")]
    assert np.mean(hits) == result["sites"]["north"]["score"] > 0.5


def test_an_image_a_folder_and_an_array_agree(images, tmp_path):
    model, source = images[0] / "out/sites/south/model", images[0] / "south" / "c"
    whole = predict(model, source)
    np.save(tmp_path / "x.npy", [np.asarray(Image.open(source / name)) for name in whole.ids])
    array, single = predict(model, tmp_path / "x.npy"), predict(model, source / whole.ids[3])
    assert array.ids[:2] == ["0", "1"] and single.ids == [whole.ids[3]]
    np.testing.assert_allclose(array.probabilities, whole.probabilities)
    np.testing.assert_allclose(single.probabilities[0], whole.probabilities[3], atol=1e-5)


def test_missing_model_code_is_named_and_can_be_pointed_to(images, tmp_path):
    shutil.copytree(images[0] / "out/sites/north/model", tmp_path / "model")
    card = tmp_path / "model" / "model.json"
    card.write_text(card.read_text().replace("own_net", "gone_net"))
    with pytest.raises(FedeKDError, match=r"needs the code that built it.*--code-dir.*gone_net:build"):
        predict(tmp_path / "model", images[0] / "south", trust_code=True)
    (tmp_path / "gone_net.py").write_text(OWN)
    assert len(predict(tmp_path / "model", images[0] / "south", code_dir=tmp_path).ids) == 60
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format_version": 99}))
    with pytest.raises(FedeKDError, match="upgrade fedekd"):
        predict(tmp_path / "model", images[0] / "south")


@pytest.mark.parametrize("files", [["nets.py"], ["plain/nets.py"], ["proper/nets.py", "proper/__init__.py"]])
def test_each_folder_gives_its_own_module_of_a_name(files, tmp_path):
    for folder, file in itertools.product("ab", files):
        (tmp_path / folder / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / file).write_text(f"build = [{folder!r}]")
    found = [resolve(files[0].replace("/", ".").replace(".py", ":build"), tmp_path / folder) for folder in "abaa"]
    assert found == [["a"], ["b"], ["a"], ["a"]] and found[2] is found[3]


@pytest.mark.slow
def test_onnx_gives_the_same_probabilities(images, tmp_path):
    import onnxruntime

    model, source = images[0] / "out/sites/north/model", images[0] / "south/a/a0.png"
    cli("export", model, "--out", tmp_path / "m.onnx", "--code-dir", images[0])
    inputs = (np.asarray(Image.open(source), np.float32)[None, None] / 255 - 0.5) / 0.25
    odds = np.exp(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": inputs})[0])
    np.testing.assert_allclose(odds / odds.sum(), predict(model, source, code_dir=images[0]).probabilities, atol=1e-4)


@pytest.mark.parametrize("method", ["fedekd", "fedekd-plus", "fedavg-ft"])
def test_regression_is_in_the_targets_units(method, tmp_path):
    task = TABLE_TASK.replace('classes = ["well", "ill"]', 'kind = "regression"').replace("outcome", "days")
    file = table_experiment(tmp_path, head=f'method = "{method}"\nrounds = 4\ntrain.lr = 0.01', task=task)
    site = run(tmp_path / "out", load_settings(file))["sites"]["north"]
    cli("predict", tmp_path / "out/sites/north/model", tmp_path / "north.csv", "--out", tmp_path / "p.csv")
    predicted = rows(tmp_path / "p.csv")
    errors = [
        float(predicted[int(row["id"])]["prediction"]) - float(row["label"])
        for row in rows(tmp_path / "out/sites/north/test.csv")
    ]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(site["score"], rel=1e-4)
    assert np.mean(np.abs(errors)) == pytest.approx(site["mae"], rel=1e-4)
    assert 0.1 < site["score"] < 120  # the target's deviation is 200
    with pytest.raises(FedeKDError, match="not a file of earlier predictions"):
        cli("predict", tmp_path / "out/sites/north/model", tmp_path / "north.csv", "--out", tmp_path / "south.csv")
