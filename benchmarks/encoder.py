"""The speed of frozen encoders, beside a plain loop. Give it a machine to itself: `make benchmark`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from ratios import Row, in_turns, ratio, show
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from fedekd_app.config.loading import load_settings
from fedekd_app.config.sections import Runtime
from fedekd_app.config.site import Site
from fedekd_app.data.images.image_files import read_images
from fedekd_app.deploy.launch import cores
from fedekd_app.federation.startup import keep_freed_memory
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.models import depths
from fedekd_app.training.engine import Engine

RESNET, DINO, SITES, FEW = "timm/resnet18.a1_in1k", "hf/facebook/dinov2-small", 6, 120
#: Both were trained on ImageNet's.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Network = Callable[[Tensor], Tensor]


class Run(NamedTuple):
    seconds: float
    start_up: float
    #: Of the command's own process, which decodes and encodes.
    peak_gigabytes: float


class Pass(NamedTuple):
    seconds: float
    features: np.ndarray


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
    (file := folder / "run.toml").write_text(f'method = "fedekd-plus"\nmodel.encoder = "{RESNET}"\n{task}\n{sites}')
    return file


def plain_network(name: str) -> Network:
    if name == RESNET:
        return timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    model = transformers.AutoModel.from_pretrained(name.removeprefix("hf/")).eval()
    return lambda images: model(images).pooler_output


def plain_pass(network: Network, files: list[Path], precision: str) -> Pass:
    """As its library's documentation has it, on every core."""
    torch.set_num_threads(cores())
    started, features = time.perf_counter(), []
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bfloat16"):
        for start in range(0, len(files), 32):
            images = [to_tensor(Image.open(file).convert("RGB")) for file in files[start : start + 32]]
            features.append(network(normalize(torch.stack(images), MEAN, DEVIATION)))
    return Pass(time.perf_counter() - started, torch.cat(features).float().numpy())


@cache
def our_encoder(file: Path, name: str) -> LocalEncoder:
    return LocalEncoder.of(load_settings(file, {"model": {"encoder": name}}), file.parent / "passes")


def our_pass(file: Path, name: str, files: list[Path], precision: str) -> Pass:
    """From the files to the stored features, with nothing cached."""
    torch.set_num_threads(1)
    encoder = our_encoder(file, name)
    for store in encoder.cache.glob("features/*.sqlite"):
        store.unlink()
    with tempfile.TemporaryDirectory() as decoded:
        started = time.perf_counter()
        pixels = read_images(files[0].parents[2], files, (3, 224, 224), Site(), Path(decoded)).pixels
        features = encoder.features(pixels, np.arange(len(pixels)), Engine(precision=precision), cores())
        return Pass(time.perf_counter() - started, features)


def passes(apart: Executor, file: Path, name: str, count: int, repeats: int) -> Iterator[tuple[Row, float]]:
    """Each row, with the plain loop's seconds for an image. The first is in float32."""
    files = sorted(file.parent.glob("*/*/*.jpg"))[:count]
    encoder, network, exact = our_encoder(file, name), plain_network(name), None
    for precision in dict.fromkeys(["float32", Engine.resolve(Runtime(device="cpu"), images=True).precision]):
        sides = {
            "plain": partial(plain_pass, network),
            "ours": lambda *given: apart.submit(our_pass, file, name, *given).result(),
        }
        for side in sides.values():
            side(files[:4], precision)  # loads and warms up
        runs = in_turns(repeats, **{key: partial(side, files, precision) for key, side in sides.items()})
        plain, ours = ([one.seconds for one in runs[key]] for key in sides)
        exact = torch.tensor(runs["plain"][0].features) if exact is None else exact
        # The plain loop gives only the last depth, and does not centre it.
        width, centre = exact.shape[1], torch.tensor(encoder.card.centre)
        expected = depths.joined(depths.directions(exact), centre[-width:])
        cosine = torch.cosine_similarity(torch.tensor(runs["ours"][0].features[:, -width:]), expected).min()
        measure = f"A plain loop / our pass, with {name.rpartition('/')[2]} in {precision}"
        row = ratio(measure, plain, ours, target="≥ 2×" if name == RESNET else "")
        yield row._replace(source=f"{row.source}; cosine {cosine:.5f}"), median(plain) / len(files)


def run(file: Path, cache: Path, *options: str) -> Run:
    command = ["fedekd", "run", file, "--out", tempfile.mkdtemp(dir=file.parent), "--set", "runtime.precision=float32"]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started, start_up, said = time.perf_counter(), 0.0, []
    process = subprocess.Popen([*command, *options], env=os.environ | {"FEDEKD_CACHE_DIR": str(cache)}, **piped)
    for line in process.stdout:
        said.append(line)
        if line.startswith("starting with"):
            start_up = time.perf_counter() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(said))
    return Run(time.perf_counter() - started, start_up, usage.ru_maxrss / 1e6)


def rows(images: int = 2000, repeats: int = 3) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        many, few = experiment(scratch / "many", images), experiment(scratch / "few", FEW)
        # Start-up is what a run on a few images takes to reach round 1, when they are new and when they are cached.
        few_cold, few_warm = (run(few, scratch / "few-cache", "--set", "rounds=1") for _ in range(2))
        cold, warm = (run(many, scratch / "cache") for _ in range(2))
        # Ours gets a process of its own, whose allocator is set as the command sets it.
        with ProcessPoolExecutor(1, get_context("spawn"), keep_freed_memory) as apart:
            found = [*passes(apart, many, RESNET, min(96, images // 20), repeats)]
            found += passes(apart, many, DINO, min(32, images // 60), repeats)
    yield from (row for row, _ in found)
    plain = [found[0][1] * images]
    yield ratio(f"A whole run on {images:,} images / one plain loop", [cold.seconds - few_cold.start_up], plain)
    yield ratio(
        "A rerun on cached features / one plain loop", [warm.seconds - few_warm.start_up], plain, target="≤ 0.2×"
    )
    yield ratio(f"Peak memory with {images:,} images / {FEW}", [cold.peak_gigabytes], [few_cold.peak_gigabytes], "GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    show(rows(**vars(parser.parse_args())))
