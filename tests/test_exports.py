"""An exported model predicts as the one that was scored, whichever release exported it."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, table

from fedekd_app import FedeKDError, load_model, predict
from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.plan import Plan
from fedekd_app.config.site import Site
from fedekd_app.data.site_data import SiteData
from fedekd_app.datasets.selection import prepare
from fedekd_app.inference.export import Origin, export
from fedekd_app.models.build import Architecture
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.storage import tensorfile
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.regression import Regression

IMAGES = Classification(classes=("a", "b"), image=(1, 1, 2))
NETS = """
import random, torch
class Net(torch.nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(2, outputs)
        self.register_buffer("turn", torch.rand(2) + random.random(), persistent=False)
        self.register_buffer("mask", torch.tensor([[0, -torch.inf], [0, 0]]))
        self.gain = 1
    def forward(self, x):
        return super().forward((x.flatten(1) * self.turn) @ self.mask.softmax(1)) * self.gain
def unsteady(shape, outputs):
    net = Net(shape, outputs)
    net.gain = next(GAINS)
    return net
GAINS = iter(range(10, 1000, 10))
"""


def exported(folder, task=IMAGES, name="linear", scaling=None):
    architecture = Architecture(name, folder)
    model = architecture.build(task, seed=7).eval()
    origin = Origin({"private": architecture}, scaling or {})
    export(folder / "model", "north", Plan(task=task), Blend({"private": Member(model)}), origin)
    return model


def as_first_released(folder):
    card = json.loads((folder / "model" / "model.json").read_text())
    del card["reader_version"]
    (folder / "model" / "model.json").write_text(json.dumps(card | {"format_version": 1}))


def test_buffers_are_exported_as_they_were_scored(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    inputs, model = torch.randn(3, 1, 1, 2), exported(tmp_path, name="nets:Net")
    assert torch.equal(load_model(tmp_path / "model", code_dir=tmp_path)(inputs), model(inputs))
    assert np.isfinite(
        predict(tmp_path / "model", np.full((2, 1, 2), 99, np.uint8), code_dir=tmp_path).probabilities
    ).all()


def test_a_model_that_cannot_be_rebuilt_says_so(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    with pytest.raises(FedeKDError, match="does not give the outputs of the one that was scored"):
        exported(tmp_path, name="nets:unsteady")


def test_a_sites_keys_for_reading_go_with_its_model_and_its_paths_do_not(tmp_path):
    site = Site(
        data=tmp_path, image_dir=tmp_path, model="linear", sheet="March", image_column="file", rename={"Alter": "age"}
    )
    blend = Blend({"private": Member(torch.nn.Linear(2, 2))})
    export(tmp_path, "north", Plan(task=IMAGES), blend, Origin(reading=site))
    reading = json.loads((tmp_path / "model.json").read_text())["reading"]
    assert reading == {"image-column": "file", "rename": {"Alter": "age"}, "encoding": "utf-8-sig"}


def test_a_large_target_keeps_its_precision(tmp_path):
    task = Regression(target="t", numeric=("x",))
    model = exported(tmp_path, task, scaling={"x": (0, 1), "t": (1.7e9, 3)})
    (tmp_path / "t.csv").write_text("x\n1\n2\n")
    inputs = torch.tensor([[1.0, 0], [2, 0]])
    expected = 3 * model(inputs).detach()[:, 0]
    np.testing.assert_allclose(
        np.array(predict(tmp_path / "model", tmp_path / "t.csv").predictions) - 1.7e9, expected, atol=1e-4
    )
    np.testing.assert_allclose(load_model(tmp_path / "model")(inputs).detach()[:, 0] - 1.7e9, expected, atol=1e-4)


def test_a_first_release_model_says_which_images_are_now_read_otherwise(tmp_path, caplog):
    exported(tmp_path)
    Image.fromarray(np.array([[32896, 65535]], np.uint16)).save(tmp_path / "x.png")
    now = predict(tmp_path / "model", tmp_path / "x.png").probabilities
    assert "release 0.1" not in caplog.text
    as_first_released(tmp_path)
    assert np.array_equal(predict(tmp_path / "model", tmp_path / "x.png").probabilities, now)
    assert "release 0.1" in caplog.text and "DICOM" in caplog.text


def test_a_first_release_model_gets_the_categories_that_it_was_trained_on(tmp_path):
    exported(tmp_path, Classification(classes=("a", "b"), target="y", categorical={"code": ("250", "250.0")}))
    (tmp_path / "t.csv").write_text("code\n250\n250.0\n")
    first, second = predict(tmp_path / "model", tmp_path / "t.csv").probabilities.tolist()
    as_first_released(tmp_path)
    assert predict(tmp_path / "model", tmp_path / "t.csv").probabilities.tolist() == [second, second] != [first, second]


def test_a_first_release_run_goes_on_with_the_splits_that_it_stored(tmp_path):
    task = {"classes": ["well", "ill"], "target": "outcome", "numeric": ["age"]}
    settings = load_settings(None, {"task": task, "sites": {"a": {"data": str(table(tmp_path / "t.csv"))}}})
    snapshot, data = tmp_path / "data.safetensors", prepare(settings, "a", settings.sites["a"], cache_dir())
    data.save(snapshot)
    assert SiteData.resumed(snapshot, lambda: data) is data
    tensors, note = tensorfile.load(snapshot)
    del note["reader_version"]
    tensorfile.save(snapshot, tensors, note | {"checksum": "then"})
    SiteData.resumed(snapshot, lambda: data).save(snapshot)
    assert SiteData.resumed(snapshot, lambda: data).checksum == "then"
    note["splits"]["train"]["file"] = str(tmp_path / "gone.npy")
    tensorfile.save(snapshot, tensors, note | {"checksum": "then"})
    with pytest.raises(
        FedeKDError, match=r"earlier release began this run.*reads their pixels or patients differently"
    ):
        SiteData.resumed(snapshot, lambda: data)


def test_predict_names_a_dark_image_and_replaces_only_its_own_file(tmp_path):
    exported(tmp_path)
    (tmp_path / "new").mkdir()
    for name, value in (("dark", 2000), ("fine", 40000)):
        Image.fromarray(np.full((1, 2), value, np.uint16)).save(tmp_path / "new" / f"{name}.png")
    out = tmp_path / "p.csv"
    command = ("predict", tmp_path / "model", tmp_path / "new", "--out", out)
    assert "warning: 1 of 2 images are nearly black or all white, such as dark.png;" in cli(*command)
    assert "dark.png" not in cli(*command, "--window", 0, 4095)
    for theirs in (b"id,prediction\r\n1,0.5\r\n", out.read_bytes().replace(b"\r\n", b",seen\r\n")):
        out.write_bytes(theirs)
        with pytest.raises(FedeKDError, match=r"p\.csv exists and is not a file of earlier predictions"):
            cli(*command)
        assert out.read_bytes() == theirs
    (tmp_path / "theirs.onnx").write_text("a model")
    with pytest.raises(FedeKDError, match=r"theirs\.onnx exists"):
        cli("export", tmp_path / "model", "--out", tmp_path / "theirs.onnx")


def test_large_images_are_predicted_a_few_at_a_time(tmp_path):
    exported(tmp_path, Classification(classes=("a", "b"), image=(1, 512, 512)))
    tracemalloc.start()
    assert len(predict(tmp_path / "model", np.full((40, 1, 1), 99, np.uint8)).ids) == 40
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 512 * 512


@pytest.mark.slow
def test_a_transformer_is_built_for_the_tasks_images():
    model = Architecture("timm/test_vit").build(Classification(classes=("a", "b"), image=(1, 32, 32)))
    assert model(torch.zeros(3, 1, 32, 32)).shape == (3, 2)
