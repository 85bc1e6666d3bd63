"""Which of an encoder's features suit a linear model, at each site alone and on all sites' rows.

It reads BUSI and OCT from the data folder: see docs/reference/data.md. Its seeds are those that chose the default.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.datasets.selection import select
from fedekd_app.inference.local_encoder import LocalEncoder, read_encoder
from fedekd_app.models import depths, encoders
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs

SEEDS, PENALTIES, RELU_UNITS = (100, 101, 102, 103), (4, 16, 64), 4096


def passes(settings: Settings) -> tuple[list[Tensor], Tensor]:
    """Every image's outputs by depth, with maps brought down to 2×2, and the encoder's centre."""
    local = LocalEncoder.of(settings, cache_dir())
    encoder, batches = encoders.build(*read_encoder(local.folder, local.card.fingerprint), None), []

    def keep(_: object, __: object, outputs: list[Tensor]) -> None:
        batches.append([functional.adaptive_avg_pool2d(x.float(), 2) if x.dim() == 4 else x.float() for x in outputs])

    encoder.network.register_forward_hook(keep)
    frozen = Engine.resolve(settings.runtime, images=True).frozen(encoder)
    for some in torch.tensor(select(settings, "site-0", Site(), cache_dir())[0]["train"][0].inputs).split(16):
        frozen(to_inputs(some))
    return [torch.cat(depth) for depth in zip(*batches, strict=True)], encoder.centre


def candidates(outputs: list[Tensor], centre: Tensor) -> Iterator[tuple[str, Tensor]]:
    means = depths.directions(outputs)
    yield "The last depth", means[-1]
    yield "Four depths, not centred", torch.cat(means, 1)
    yield "Four depths: the default", (default := depths.joined(means, centre))
    projection = torch.randn(default.shape[1], RELU_UNITS, generator=torch.Generator().manual_seed(0))
    yield "The default, through random ReLU units", ((default - default.mean(0)) @ projection).relu()
    if outputs[0].dim() == 4:
        grids = [functional.normalize(depth.flatten(1)) for depth in outputs]
        yield "The earlier depths on a 2×2 grid", torch.cat([functional.normalize(x - x.mean(0)) for x in grids], 1)


def accuracies(settings: Settings, features: Tensor) -> np.ndarray:
    """Alone and pooled × penalties. The features are first turned onto their principal axes, which changes no fit."""
    centred = (features - features.mean(0)).double()
    squares, axes = torch.linalg.eigh(centred @ centred.T)
    kept = min(features.shape)
    rows = (axes * squares.clamp(min=0).sqrt() * 16 / centred.norm(dim=1).mean())[:, -kept:].float().numpy()
    found = []
    for seed in SEEDS:
        own = settings.model_copy(update={"seed": seed})
        sites = [select(own, name, Site(), cache_dir())[0] for name in own.site_names]
        labels, flags = sites[0]["train"][0].targets, 10 * np.eye(len(sites), dtype=np.float32)
        inputs = [np.hstack([rows, np.tile(flag, (len(rows), 1))]) for flag in flags]
        known = [np.concatenate([site["train"][1], site["validation"][1]]) for site in sites]
        parts = [(inputs[index][at], labels[at]) for index, at in enumerate(known)]
        pooled = [fitted(*map(np.concatenate, zip(*parts, strict=True)), penalty) for penalty in PENALTIES]
        for site, x, part in zip(sites, inputs, parts, strict=True):
            (_, test, weights), alone = site["test"], [fitted(*part, penalty) for penalty in PENALTIES]
            found.append([[model.score(x[test], labels[test], weights) for model in arm] for arm in (alone, pooled)])
    return 100 * np.mean(found, 0)


def fitted(inputs: np.ndarray, labels: np.ndarray, penalty: float) -> LogisticRegression | DummyClassifier:
    model = LogisticRegression(C=1 / penalty, max_iter=500) if len(set(labels)) > 1 else DummyClassifier()
    return model.fit(inputs, labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="timm/resnet18.a1_in1k")
    encoder, table = parser.parse_args().encoder, {}
    for preset in ("busi", "oct-dme"):
        settings = load_settings(preset, {"model": {"encoder": encoder}})
        for name, features in candidates(*passes(settings)):
            cells = table.setdefault(name, [f"{features.shape[1]:,}"])
            cells += [f"{best:.1f}" for best in accuracies(settings, features).max(1)]
    print("| Features | Width | BUSI, alone | Pooled | OCT, alone | Pooled |\n|---|--:|--:|--:|--:|--:|")
    for name, cells in table.items():
        print("|", " | ".join([name, *cells]), "|")
