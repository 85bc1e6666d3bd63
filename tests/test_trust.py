"""A folder that someone sent imports no code unasked, and a folder that we write names no path."""

import json
import shutil
import sys

import pytest
import torch
from support import ROOT, cli, run, table_experiment

from fedekd_app import FedeKDError, load_model, predict
from fedekd_app.config.loading import load_settings
from fedekd_app.inference.trust import outside_code
from fedekd_app.storage import tensorfile
from fedekd_app.storage.manifest import record

pytestmark = pytest.mark.usefixtures("no_pages")

CODE = """
from pathlib import Path
from torch import nn
Path(__file__).with_name("ran").touch()
def build(shape, outputs):
    return nn.Linear(shape[0], outputs)
"""
REFUSAL = r"needs the code 'sent_net:build'.*--trust-code.*trust_code=True"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sender")
    (folder / "sent_net.py").write_text(CODE)
    head = 'rounds = 1\nmethod = "fedekd"\nmodel.private = "sent_net:build"\ntrain.epochs = 1'
    run(folder / "out", load_settings(table_experiment(folder, ("north",), head)))
    return folder


@pytest.fixture
def sent(finished, tmp_path, monkeypatch):
    """The model's folder, with its code in it, at a receiver who has never imported that code."""
    monkeypatch.delitem(sys.modules, "sent_net", raising=False)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.startswith(str(tmp_path.parent))])
    monkeypatch.chdir(tmp_path)
    shutil.copy(finished / "north.csv", tmp_path)
    folder = shutil.copytree(finished / "out/sites/north/model", tmp_path / "sent")
    shutil.copy(finished / "sent_net.py", folder)
    return folder


def edit(folder, **changes):
    card = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(card | {"members": [card["members"][0] | changes]}))
    record(folder / "model.json", folder / "model.json")  # as its sender could


@pytest.mark.parametrize(
    "command",
    [
        ("predict", "sent", "north.csv", "--out", "p.csv"),
        ("evaluate", "sent", "north.csv", "--out", "there"),
        ("threshold", "sent", "--balance", "--data", "north.csv"),
        ("export", "sent", "--out", "m.onnx"),
    ],
    ids=lambda command: command[0],
)
def test_no_command_imports_a_folders_code_unasked(command, sent):
    edit(sent, found_in=str(sent))
    with pytest.raises(FedeKDError, match=REFUSAL):
        cli(*command)
    assert not (sent / "ran").exists()
    if command[0] in ("predict", "threshold"):
        cli(*command, "--trust-code")
        assert (sent / "ran").exists()


@pytest.mark.parametrize("place", ["sent", ".", "recorded"])
def test_trusted_code_is_sought_where_it_was_then_with_the_model_then_here(place, sent, tmp_path):
    (tmp_path / place).mkdir(exist_ok=True)
    (sent / "sent_net.py").rename(tmp_path / place / "sent_net.py")
    edit(sent, found_in=str(tmp_path / "recorded"))
    with pytest.raises(FedeKDError, match=REFUSAL):
        load_model(sent)
    assert load_model(sent, trust_code=True)(torch.zeros(1, 7)).shape == (1, 2)
    assert (tmp_path / place / "ran").exists()


def test_a_code_dir_vouches_for_its_own_modules_only(sent, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    for name in ("sent_net:build", "torch.nn:Linear", f"{sent}.sent_net:build", "timm/hf-hub:someone/model"):
        edit(sent, architecture=name)
        with pytest.raises(FedeKDError, match="--trust-code"):
            predict(sent, "north.csv", code_dir=mine)
    edit(sent, architecture="sent_net:build")
    shutil.copy(sent / "sent_net.py", mine)
    assert len(predict(sent, "north.csv", code_dir=mine).ids) == 60
    assert (mine / "ran").exists() and not (sent / "ran").exists()


@pytest.mark.parametrize(
    "card", [{"name": "sent_net:build"}, {"name": "sent_net"}, {"name": "hf/a/b", "config": {"auto_map": {"A": "b.C"}}}]
)
def test_an_encoders_own_card_is_checked_whatever_model_json_says(card, sent):
    model = json.loads((sent / "model.json").read_text())
    encoder = {"name": "timm/resnet18", "fingerprint": "f", "features": 0, "found_in": str(sent)}
    (sent / "model.json").write_text(json.dumps(model | {"encoder": encoder}))
    tensorfile.save(sent / "encoder.safetensors", {}, {"image": [1, 8, 8], "size": [8, 8], "fingerprint": "f", **card})
    with pytest.raises(FedeKDError, match=r"needs the code .(sent_net|auto_map)"):
        load_model(sent, private=torch.nn.Linear(7, 2))
    assert not (sent / "ran").exists()


def test_a_hugging_face_config_is_searched_to_the_bottom():
    assert not list(outside_code({"model_type": "vit", "_attn_implementation": "sdpa", "backbone": None}))
    assert list(outside_code({"vision_config": {"attn_implementation": "a/b"}})) == ["attn_implementation = a/b"]


@pytest.mark.parametrize("key", ["method", "gate.energy", "model.proxy", "model.private"])
def test_adopt_imports_nothing_that_a_runs_settings_name_unasked(key, finished, sent, tmp_path):
    shutil.copy(sent / "sent_net.py", tmp_path)
    shutil.copy(finished / "out/proxy.safetensors", sent)
    stored = json.loads((finished / "out/settings.json").read_text())
    config = stored["config"]
    config["model"]["private"] = ["mlp"]
    *table, name = key.split(".")
    (config[table[0]] if table else config)[name] = "sent_net:build"
    (sent / "settings.json").write_text(json.dumps(stored))
    command = ("adopt", sent, "north.csv", "--name", "east", "--out", "east")
    with pytest.raises(FedeKDError, match=REFUSAL):
        cli(*command)
    assert not (tmp_path / "ran").exists()
    if key == "model.private":
        cli(*command, "--trust-code")
        assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_report_is_rebuilt_without_the_runs_code(finished, sent, tmp_path):
    shutil.copytree(finished / "out", tmp_path / "run")
    (finished / "ran").unlink()
    cli("report", "run")
    assert not (finished / "ran").exists() and "sent_net" not in sys.modules


def test_a_model_folder_names_no_path(finished):
    files = list((finished / "out/sites/north/model").iterdir())
    assert len(files) == 4 and not any(bytes(finished.parent) in file.read_bytes() for file in files)


@pytest.mark.slow
def test_an_onnx_file_names_no_path(sent, tmp_path):
    cli("export", sent, "--out", "m.onnx", "--trust-code")
    content = (tmp_path / "m.onnx").read_bytes()
    assert b"model card" in content and not any(path in content for path in (bytes(ROOT), bytes(tmp_path), b".py"))
