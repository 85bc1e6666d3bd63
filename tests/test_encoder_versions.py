"""What release 0.2 made with a Hugging Face encoder keeps its features, and a new run never gets them."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import class_folders, cli, run, weights_in
from test_encoders import agrees_with_its_test_rows
from test_huggingface import SIDE, TOKENS, assert_same, encoded, first_token, images, mean_token, published
from test_resume import interrupted

from fedekd_app.config.loading import cache_dir, expand, load_settings, normalise, validate
from fedekd_app.config.settings import Settings
from fedekd_app.inference.local_encoder import WEIGHTS, LocalEncoder, read_encoder
from fedekd_app.models import encoders
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage import tensorfile
from fedekd_app.storage.manifest import MANIFEST
from fedekd_app.training.engine import Engine

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
OLD = {"model.encoder-version": 1}


@pytest.fixture
def model(tmp_path):
    """It has no class token, so release 0.2 took its first patch."""
    return published(tmp_path / "ijepa", "IJepaModel", TOKENS)[0]


@pytest.fixture
def given(model, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDEKD_CACHE_DIR", str(tmp_path / "cache"))
    given = {"method": "fedekd-plus", "rounds": 3, "task.classes": "a,b", "runtime.precision": "float32"}
    given |= {"model.encoder": "hf/tiny/model", "model.encoder-weights": str(tmp_path / "ijepa")}
    for seed, site in enumerate(("north", "south")):
        given[f"sites.{site}.data"] = str(class_folders(tmp_path / site, "ab", seed=seed))
    return given


@pytest.fixture
def experiment(given):
    return lambda changes=(): load_settings(None, expand(given | dict(changes)))


def without_the_version(out):
    (out / MANIFEST).unlink()
    for file in out.glob("*.json"):
        content = json.loads(file.read_text())
        del content["config"]["model"]["encoder-version"]
        file.write_text(json.dumps(content))


def card_in(home):
    return tensorfile.load(home / "model" / WEIGHTS)[1]


def test_a_card_that_names_no_pooling_keeps_the_first_patch(model, tmp_path):
    card, tensors = encoders.fetch("hf/tiny/model", (3, SIDE, SIDE), tmp_path / "ijepa", None, 1)
    keys = ("name", "image", "size", "mean", "deviation", "config", "fingerprint", "probe")
    tensorfile.save(tmp_path / WEIGHTS, tensors, {key: asdict(card)[key] for key in keys})
    found = encoders.build(*read_encoder(tmp_path, card.fingerprint), None)((images() / 255 - 0.5) / 0.25)
    assert_same(found, first_token(model, images() / 127.5 - 1))


def test_version_1_has_the_hash_that_release_0_2_gave(model, tmp_path):
    save_file(
        {key: torch.ones_like(value) for key, value in model.state_dict().items()}, tmp_path / "ijepa/model.safetensors"
    )
    assert encoded(tmp_path / "ijepa", images(), 1)[0].fingerprint == "c36d0683877d73b6a23abda56d86025a"


def test_a_new_run_takes_nothing_from_the_cache_of_an_old_one(model, experiment):
    pictures, pixels = images().permute(0, 2, 3, 1).contiguous().numpy(), images() / 127.5 - 1
    LocalEncoder.of(experiment(), cache_dir()).features(pictures, np.arange(8), Engine())
    for changes, reference in ((OLD, first_token), ({"model.encoder-version": 2}, mean_token), (OLD, first_token)):
        features = LocalEncoder.of(experiment(changes), cache_dir()).features(pictures, np.arange(8), Engine())
        assert_same(torch.tensor(features), reference(model, pixels))


def test_an_old_run_is_resumed_gone_on_from_and_adopted_with_its_own_features(given, experiment, tmp_path):
    run(tmp_path / "whole", experiment(OLD))
    interrupted(out := tmp_path / "out", experiment(OLD))
    without_the_version(out)
    run(out, validate(Settings, RunFolder(out).settings()), resume=True)
    assert weights_in(out) == weights_in(tmp_path / "whole")
    without_the_version(out)
    run(tmp_path / "next", settings_to_run(normalise(expand(given | {"earlier.dir": str(out)}), tmp_path)))
    west = class_folders(tmp_path / "west", "ab", seed=5)
    cli("adopt", out, west, "--out", tmp_path / "adopted", "--set", f"encoder-weights={tmp_path / 'ijepa'}")
    for home in (out / "sites/north", tmp_path / "next/sites/north", tmp_path / "adopted"):
        assert card_in(home)["pooling"] is None


def test_a_new_runs_model_says_which_features_it_takes(experiment, tmp_path):
    run(out := tmp_path / "out", experiment())
    assert experiment().identity() != experiment(OLD).identity(), "a study would take an old cell for a new one"
    assert card_in(out / "sites/north")["pooling"] == "mean over positions"
    assert agrees_with_its_test_rows(out / "sites/north", tmp_path / "north")
