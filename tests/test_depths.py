"""Features from several depths of an encoder."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import run, weights_in
from test_encoders import agrees_with_its_test_rows, experiment  # noqa: F401 (a fixture)
from test_resume import interrupted

from fedekd_app.config.loading import cache_dir, validate
from fedekd_app.config.settings import Settings
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.models import depths, encoders
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.training.engine import Engine

STAGED = """
from torch import nn
class Staged(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 5, 3), nn.Conv2d(5, 7, 3)
    def forward(self, images):
        early = self.first(images).relu()
        return {"early": early, "late": self.second(early).relu()}
"""


@pytest.mark.parametrize(("count", "places"), [(13, [3, 6, 9]), (5, [1, 2, 3]), (4, [0, 1, 2]), (2, [0]), (0, [])])
def test_the_earlier_depths_are_spread_out_and_never_the_last(count, places):
    assert depths.earlier(range(count)) == places


def test_each_depth_is_averaged_centred_and_scaled_apart():
    maps = torch.tensor([[[[2.0, 4.0]], [[4.0, 4.0]]]])  # (3, 4) on average
    tokens = torch.tensor([[[0.0, 0.0], [0.0, 900.0]]])
    found = depths.joined(depths.directions([maps, tokens]), torch.tensor([0.57, 0.76, 0.6, 0.2]))
    assert found[0].tolist() == pytest.approx([2**0.5 * x for x in (0.6, 0.8, -0.6, 0.8)], abs=1e-4)


def test_the_reference_images_never_change():
    """Sites work their centres out apart, and must agree."""
    pixels = depths.reference_images((3, 8, 8))
    assert pixels[[0, 31], 2, 3, 4].tolist() == pytest.approx([0.38233, 0.38959], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("test_resnet", 368), ("test_vit", 256), ("test_convnext", 168)])
def test_a_timm_model_gives_its_stages_and_then_its_usual_features(name, width, tmp_path):
    import timm

    save_file(timm.create_model(name).state_dict(), file := tmp_path / "weights.safetensors")
    last, deep = (encoders.fetch(f"timm/{name}", (1, 64, 64), file, None, version) for version in (2, 3))
    images = torch.randn(2, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    (usual,), several = (encoders.build(*one, None).directions(images) for one in (last, deep))
    assert len(several) == 4 and torch.allclose(several[-1], usual, atol=1e-6)
    assert deep[0].width == width and deep[0].fingerprint != last[0].fingerprint


@pytest.mark.slow
def test_an_own_encoder_names_its_depths_by_returning_them(experiment, tmp_path, no_pages):  # noqa: F811
    (tmp_path / "staged.py").write_text(STAGED)
    result = run(out := tmp_path / "out", settings := experiment({"model.encoder": "staged:Staged"}))
    assert result["summary"]["mean_score"] > 0.9 and agrees_with_its_test_rows(out / "sites/north", tmp_path / "north")
    images = np.random.default_rng(0).integers(0, 256, (3, 12, 12, 1), np.uint8)
    early, late = np.split(LocalEncoder.of(settings, cache_dir()).features(images, np.arange(3), Engine()), [5], 1)
    assert [*np.square(early).sum(1), *np.square(late).sum(1)] == pytest.approx([6] * 6)


@pytest.mark.slow
def test_a_stored_run_with_a_timm_encoder_goes_on_with_the_last_depth(experiment, tmp_path, no_pages):  # noqa: F811
    import timm

    save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path / "weights.safetensors")
    given = {"model.encoder": "timm/test_resnet", "model.encoder-weights": str(file), "task.image": [1, 64, 64]}
    run(tmp_path / "whole", old := experiment(given | {"model.encoder-version": 1}))
    interrupted(out := tmp_path / "out", old)
    stored = json.loads((out / "settings.json").read_text())
    del stored["config"]["model"]["encoder-version"]
    (out / "settings.json").write_text(json.dumps(stored))
    run(out, resumed := validate(Settings, RunFolder(out).settings()), resume=True)
    assert weights_in(out) == weights_in(tmp_path / "whole")
    assert [LocalEncoder.of(one, cache_dir()).card.width for one in (resumed, experiment(given))] == [96, 368]
