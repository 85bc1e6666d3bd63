"""Frozen encoders: features are computed once, the weights stay out of messages and checkpoints, and exports work."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import class_folders, cli, fedekd, result_in, run, weights_in
from test_resume import interrupted

from fedekd_app import load_model, predict
from fedekd_app.api.preflight import find_data
from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.data.features import features_of
from fedekd_app.datasets.copies import near_copies
from fedekd_app.errors import FederationError, ModelError, SettingsError, StateError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.models import encoders, hub
from fedekd_app.training.engine import Engine

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
CODE = """
from torch import nn
seen = []
def encoder(shape):
    model = nn.Sequential(nn.Conv2d(shape[0], 7, 3), nn.ReLU())
    model.register_buffer("ballast", __import__("torch").ones(300_000))
    model.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    return model
def network(shape, outputs):
    return nn.Sequential(nn.Conv2d(shape[0], 2, 12), nn.Flatten(), nn.Linear(2, outputs))
"""
RESNET, DINO = "timm/resnet18.a1_in1k", "hf/facebook/dinov2-small"


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDEKD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "nets.py").write_text(CODE)
    given = {"method": "fedekd-plus", "rounds": 3, "task.classes": "a,b", "task.image": [1, 12, 12]}
    given |= {"model.encoder": "nets:encoder", "model.code-dir": str(tmp_path), "runtime.precision": "float32"}
    given["task.metric"] = "accuracy"
    for seed, site in enumerate(("north", "south")):
        given[f"sites.{site}.data"] = str(class_folders(tmp_path / site, "ab", seed=seed))
    return lambda changes=(): load_settings(None, expand(given | dict(changes)))


def images_encoded():
    """Those of the checks, which are one at a time, apart."""
    import nets

    count, nets.seen[:] = sum(size for size in nets.seen if size > 1), []
    return count


def agrees_with_its_test_rows(home, images):
    found, tested = predict(home / "model", images, code_dir=images.parent), pd.read_csv(home / "test.csv")
    calls = dict(zip(found.ids, found.predictions, strict=True))
    return [calls[name] for name in tested["id"]] == tested["prediction"].tolist()


def test_each_image_is_encoded_once_and_only_an_export_holds_the_encoder(experiment, tmp_path):
    result = run(out := tmp_path / "out", experiment({"folds": 2}))
    assert images_encoded() == 60 and result["summary"]["mean_score"] > 0.9
    assert all(path.stat().st_size < 1.2e6 for path in out.glob("**/round-*.safetensors"))
    holders = {path.name for path in out.rglob("*.safetensors") if b"ballast" in path.read_bytes()}
    assert holders == {"encoder.safetensors"}
    for site in ("north", "south"):
        (tmp_path / site).rename(tmp_path / f"moved-{site}")
    class_folders(tmp_path / "moved-north" / "more", "ab", 2, seed=9)
    moved = {f"sites.{site}.data": str(tmp_path / f"moved-{site}") for site in ("north", "south")}
    for path in list((tmp_path / "moved-north" / "more").glob("*/*")):
        path.rename(tmp_path / "moved-north" / path.parent.name / f"new-{path.name}")
    run(tmp_path / "again", experiment(moved | {"method": "fedavg", "seed": 1, "rounds": 1}))
    assert images_encoded() <= 4


@pytest.mark.parametrize("changes", [{"sites.north.model": "nets:network"}, {"method": "fml", "model.private": "cnn"}])
def test_a_site_may_keep_its_own_network_beside_a_head(changes, experiment, tmp_path):
    run(out := tmp_path / "out", experiment(changes))
    assert images_encoded() == 60
    shutil.rmtree(tmp_path / "cache")
    assert all(agrees_with_its_test_rows(out / "sites" / site, tmp_path / site) for site in ("north", "south"))
    assert load_file(out / "sites/north/model/weights.safetensors")["private/0.weight"].dim() == 4
    assert load_model(out / "sites/north/model", code_dir=tmp_path)(torch.zeros(3, 1, 12, 12)).shape == (3, 2)


def test_a_run_resumes_to_the_same_weights_though_its_cache_is_gone(experiment, tmp_path):
    run(tmp_path / "whole", experiment())
    interrupted(tmp_path / "broken", experiment())
    shutil.rmtree(tmp_path / "cache")
    run(tmp_path / "broken", experiment(), resume=True)
    assert weights_in(tmp_path / "broken") == weights_in(tmp_path / "whole")


def test_encoders_that_differ_are_named_before_any_training(experiment, tmp_path):
    weights = encoders.fetch("nets:encoder", (1, 12, 12), None, tmp_path)[1]
    save_file(weights, tmp_path / "same.safetensors")
    save_file(weights | {"0.bias": weights["0.bias"] + 1e-6}, tmp_path / "other.safetensors")
    files = {"north": "same", "south": "other"}
    settings = experiment({f"sites.{k}.encoder-weights": str(tmp_path / f"{v}.safetensors") for k, v in files.items()})
    with pytest.raises(ModelError, match=r"site south: .* has the hash"):
        find_data([settings], cache_dir())
    with pytest.raises(FederationError, match="site south holds another encoder"):
        run(tmp_path / "out", settings)
    assert not result_in(tmp_path / "out")["rounds"] and not list(tmp_path.glob("out/sites/south/state/round*"))


def test_a_deployed_site_takes_its_own_copy_and_no_path_from_the_run(experiment, tmp_path):
    weights = encoders.fetch("nets:encoder", (1, 12, 12), None, tmp_path)[1]
    save_file(weights | {"0.bias": weights["0.bias"] + 1}, tmp_path / "tuned.safetensors")
    settings, nodes = experiment({"model.encoder-weights": str(tmp_path / "tuned.safetensors")}), {}
    for node, name in enumerate(settings.site_names):
        policy = 'policy = { require-approval = false, imports = ["nets:encoder"] }\n'
        (tmp_path / f"{name}.toml").write_text(f'name = "{name}"\ndata = "{name}"\nstate = "{name}-state"\n{policy}')
        nodes[node] = {"site": str(tmp_path / f"{name}.toml")}
    with pytest.raises(FederationError, match="holds another encoder"):
        run(tmp_path / "refused", settings, grid=DirectGrid(app, nodes))
    for file in tmp_path.glob("*.toml"):
        file.write_text(file.read_text() + 'encoder-weights = "tuned.safetensors"')
    assert run(tmp_path / "out", settings, grid=DirectGrid(app, nodes))["summary"]["mean_score"] > 0.9


def test_init_gives_large_images_an_encoder(tmp_path):
    for path in class_folders(tmp_path / "scans", "ab", 3).glob("*/*"):
        Image.open(path).resize((300, 260)).save(path)
    cli("init", tmp_path / "scans", "--accept-guesses", "--out", tmp_path / "experiment.toml")
    settings = load_settings(tmp_path / "experiment.toml")
    assert (settings.model.encoder, settings.task.image, settings.plus.consensus) == (DINO, (1, 224, 224), True)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (b"\x80\x04 a pickle", "damaged"), ("another", "cannot build")]
)
def test_a_bad_weights_file_is_named(content, cause, experiment, tmp_path):
    path = tmp_path / "weights.safetensors"
    if content:
        path.write_bytes(content) if isinstance(content, bytes) else save_file({content: torch.ones(1)}, path)
    with pytest.raises(ModelError, match=cause) as raised:
        find_data([experiment({"model.encoder-weights": str(path)})], cache_dir())
    assert str(path) in str(raised.value)


def test_a_hub_that_cannot_be_reached_is_named_with_the_way_on(monkeypatch):
    def unreachable(*_):
        raise OSError("no route to host")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(ModelError, match=r"no route to host.*encoder-weights"):
        hub.read_weights("nobody/nothing", None)


def test_changed_code_gets_new_features_and_no_longer_opens_an_export(experiment, tmp_path):
    run(out := tmp_path / "out", experiment({"rounds": 1}))
    (changed := tmp_path / "changed").mkdir()
    (changed / "nets.py").write_text(CODE.replace("ReLU", "Tanh"))
    with pytest.raises(ModelError, match="no longer gives the features"):
        load_model(out / "sites/north/model", code_dir=changed)
    run(tmp_path / "again", experiment({"rounds": 1, "model.code-dir": str(changed)}))
    assert images_encoded() == 60


def test_a_damaged_feature_store_is_named(tmp_path):
    (store := tmp_path / "features.sqlite").write_bytes(b"torn" * 99)
    with pytest.raises(StateError, match=r"features\.sqlite is damaged"):
        features_of(np.zeros((1, 2, 2, 1), np.uint8), np.arange(1), 4, store, len)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.encoder": "resnet18"}, "not timm/NAME"),
        ({"model.encoder": RESNET, "data.name": "diabetes"}, "needs images"),
        ({"model.encoder-weights": "file"}, "name the encoder"),
        ({"data.name": "breastmnist", "task.image": [1, 100, 100]}, r"comes as .*\[1, 224, 224\]"),
    ],
)
def test_settings_that_cannot_work_are_named(changes, cause):
    with pytest.raises(SettingsError, match=cause):
        load_settings(None, expand(changes))


def test_near_copies_are_one_group_and_a_common_frame_joins_nothing():
    images = np.random.default_rng(0).integers(0, 200, (4, 64, 64, 1), np.uint8)
    images[3], images[:, :10] = images[1] // 2 + 50, 255
    assert near_copies(images, 0.6).tolist() == [0, 1, 2, 1]


def downloaded(name):
    try:
        return hub.read_weights(name.removeprefix("hf/"), None)
    except ModelError as error:
        pytest.skip(f"{name} is not to be had here: {error}")


@pytest.mark.hub
@pytest.mark.parametrize("name", [RESNET, DINO])
def test_a_published_encoder_gives_its_own_librarys_features_also_from_a_local_copy(name, experiment, tmp_path):
    import timm
    import transformers
    from huggingface_hub import try_to_load_from_cache

    downloaded(name)
    settings = load_settings(
        None, expand({"model.encoder": name, "model.encoder-version": 2, "task.classes": "a,b", "sites.north": {}})
    )
    assert settings.task.image == (3, 224, 224)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
    inputs = torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(0, 3, 1, 2).float()
    with torch.no_grad():
        if name == RESNET:
            expected = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()(inputs)
        else:
            expected = transformers.AutoModel.from_pretrained(name.removeprefix("hf/"))(inputs).pooler_output
    encoder = LocalEncoder.of(settings, cache_dir())
    found = torch.tensor(encoder.features(pixels, np.arange(2), Engine()))
    assert torch.allclose(found, expected / expected.square().mean(1, True).sqrt(), atol=1e-3)
    file = tmp_path / "copy" / hub.WEIGHTS
    shutil.copytree(type(file)(try_to_load_from_cache(name.removeprefix("hf/"), hub.WEIGHTS)).parent, file.parent)
    assert LocalEncoder.of(settings, cache_dir(), file).card.fingerprint == encoder.card.fingerprint
    save_file(dict(list(load_file(file).items())[:-9]), cut := file.with_name("cut.safetensors"))
    with pytest.raises(ModelError, match=r"cut\.safetensors"):
        LocalEncoder.of(settings, cache_dir(), cut)


@pytest.mark.hub
def test_a_timm_transformer_is_built_for_the_tasks_size(tmp_path):
    import timm

    save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "vit.safetensors")
    card = encoders.fetch("timm/test_vit", (1, 96, 64), file, None)[0]
    assert (card.size, card.mean, card.width) == ((96, 64), (0.5, 0.5, 0.5), 64)
    assert encoders.fetch("timm/test_vit", (1, 28, 28), file, None)[0].size == (160, 160)


@pytest.mark.hub
@pytest.mark.parametrize("name", [RESNET, DINO])
def test_from_images_to_onnx_with_a_published_encoder(name, experiment, tmp_path):
    import onnxruntime

    downloaded(name)
    settings = experiment({"model.encoder": name, "task.image": [1, 70, 70]})
    out = tmp_path / "out"
    if name == RESNET:
        sites = "".join(f'{site}.data = "{site}"\n' for site in settings.site_names)
        (file := tmp_path / "experiment.toml").write_text(
            f'method = "fedekd-plus"\nrounds = 3\nmodel.encoder = "{name}"\ntask.classes = ["a", "b"]\n[sites]\n{sites}'
        )
        fedekd("run", file, "--out", out, "--set", "runtime.engine=ray")
    else:
        run(out, settings)
    assert agrees_with_its_test_rows(out / "sites/north", tmp_path / "north")
    model = out / "sites/north/model"
    cli("export", model, "--out", tmp_path / "model.onnx")
    channels, *size = json.loads((model / "model.json").read_text())["task"]["image"]
    pixels = np.random.default_rng(0).integers(0, 256, (3, *size, channels), np.uint8)
    inputs = ((pixels / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).astype(np.float32)
    logits = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": inputs})[0]
    assert torch.tensor(logits).softmax(1).numpy() == pytest.approx(predict(model, pixels).probabilities, abs=1e-3)
