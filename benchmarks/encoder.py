"""Print the encoder table of docs/reference/speed.md. Give it a machine to itself."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from fedekd_app.config.loading import load_settings
from fedekd_app.config.site import Site
from fedekd_app.data.images.image_files import read_images
from fedekd_app.deploy.launch import cores
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.training.engine import Engine

MODEL, SITES, FEW = "resnet18.a1_in1k", 6, 120


class Run(NamedTuple):
    seconds: float
    start_up: float
    #: Of the command's own process, which decodes and encodes.
    peak_megabytes: float


def experiment(folder: Path, count: int) -> Path:
    """Blurred noise in three tints, as JPEGs of the encoder's own size."""
    rng = np.random.default_rng(count)
    for index in range(count):
        label = index // SITES % 3
        coarse = rng.integers(0, 240, (28, 28, 3), np.uint8) + 4 * np.eye(3, dtype=np.uint8)[label]
        (path := folder / f"s{index % SITES}" / "abc"[label] / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((224, 224)).save(path)
    sites = "".join(f'sites.s{site}.data = "s{site}"\n' for site in range(SITES))
    task = 'task = { classes = ["a", "b", "c"], image = [3, 224, 224] }'
    (file := folder / "run.toml").write_text(f'method = "fedekd-plus"\nmodel.encoder = "timm/{MODEL}"\n{task}\n{sites}')
    return file


def plain_pass(files: list[Path]) -> tuple[float, torch.Tensor]:
    """As timm's documentation has it, on every core."""
    torch.set_num_threads(cores())
    model = timm.create_model(MODEL, pretrained=True, num_classes=0).eval()
    mean, deviation, started, features = model.pretrained_cfg["mean"], model.pretrained_cfg["std"], time.time(), []
    with torch.no_grad():
        for start in range(0, len(files), 32):
            images = [to_tensor(Image.open(file).convert("RGB")) for file in files[start : start + 32]]
            features.append(model(normalize(torch.stack(images), mean, deviation)))
    return time.time() - started, torch.cat(features)


def our_pass(
    file: Path, files: list[Path], cache: Path, precision: str | None = None, version: int = 3
) -> tuple[float, torch.Tensor]:
    torch.set_num_threads(1)
    settings = load_settings(file, {"model": {"encoder-version": version}})
    encoder = LocalEncoder.of(settings, cache)
    engine = Engine(precision=precision) if precision else Engine.resolve(settings.runtime, images=True)
    encoder.features(np.zeros((1, 224, 224, 3), np.uint8), np.arange(1), engine)  # loads the network
    started = time.time()
    pixels = read_images(file.parent, files, settings.task.image, Site(), cache).pixels
    features = encoder.features(pixels, np.arange(len(pixels)), engine, cores())
    return time.time() - started, torch.from_numpy(features)


def run(file: Path, cache: Path, *options: str) -> Run:
    command, started, start_up = ["fedekd", "run", file, "--out", tempfile.mkdtemp(dir=file.parent)], time.time(), 0.0
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([*command, *options], env=os.environ | {"FEDEKD_CACHE_DIR": str(cache)}, **piped)
    for line in process.stdout:
        print(f"{time.time() - started:6.1f} {line}", end="", file=sys.stderr)
        if line.startswith("starting with"):
            start_up = time.time() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("fedekd run failed")
    return Run(time.time() - started, start_up, usage.ru_maxrss / 1e3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        many, few = experiment(scratch / "many", count), experiment(scratch / "few", FEW)
        files = sorted(many.parent.glob("*/*/*.jpg"))
        # Start-up is what a run on a few images takes to reach round 1, when they are new and when they are cached.
        few_cold, few_warm = (run(few, scratch / "few-cache", "--set", "rounds=1") for _ in range(2))
        cold = run(many, scratch / "cache")
        bare, expected = plain_pass(files)
        warm = run(many, scratch / "cache")
        sample = files[: count // 5]
        plain, ours = plain_pass(sample)[0], our_pass(many, sample, scratch / "pass")[0]
        # The plain pass gives only the last depth.
        found, halved = (our_pass(many, files[:8], scratch / "pass", one, 2)[1] for one in (None, "bfloat16"))
    print("| Measure | Result | From |\n|---|--:|--:|")
    for measure, above, below, unit in (
        (f"A whole run on {count:,} images / one plain pass", cold.seconds - few_cold.start_up, bare, "s"),
        ("A rerun on cached features / one plain pass", warm.seconds - few_warm.start_up, bare, "s"),
        (f"A plain pass over {len(sample)} images / ours", plain, ours, "s"),
        (f"Peak memory with {count:,} images / {FEW}", cold.peak_megabytes, few_cold.peak_megabytes, "MB"),
    ):
        print(f"| {measure} | {above / below:.2f}× | {above:.0f} {unit} / {below:.0f} {unit} |")
    least = [float(torch.cosine_similarity(own, expected[: len(own)]).min()) for own in (found, halved)]
    print(f"| Least cosine between our features and the plain pass's | {least[0]:.5f} | in bfloat16: {least[1]:.5f} |")
