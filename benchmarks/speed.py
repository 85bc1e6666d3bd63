"""The speed of training from scratch, beside fluke and HtFLlib. Give it a machine to itself: `make benchmark`.

HTFLLIB names your own checkout of HtFLlib. Without it, that row is left out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from contenders import HERE, ours, rival
from ratios import Row, in_turns, ratio, show
from torch.utils.flop_counter import FlopCounterMode

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.datasets.selection import prepare
from fedekd_app.deploy.launch import cores
from fedekd_app.models.build import Architecture
from fedekd_app.training.engine import Engine

#: A Python with fluke and h5py, which `make benchmark` installs.
RIVALS_PYTHON = Path(os.environ.get("RIVALS_PYTHON", HERE.parent / ".venv/fluke/bin/python")).absolute()
WHOLE_ROUNDS = 5


def rivals(repeats: int, scale: float) -> Iterator[Row]:
    samples = round(load_settings(HERE / "work.toml").data.samples * scale)
    work, sized = (
        load_settings(HERE / "work.toml", {"data": {"samples": samples}}),
        partial(ours, f"data.samples={samples}"),
    )
    arrays = {}
    for index, name in enumerate(work.site_names):
        for key, split in prepare(work, name, Site(), cache_dir()).splits.items():
            arrays |= {f"{index}-{key}-images": split.array[split.rows, ..., 0], f"{index}-{key}-labels": split.targets}
    automatic = Engine.resolve(work.runtime, images=True).precision
    targets = {"float32": "≥ 2.5×"} | ({"bfloat16": "≥ 4×"} if automatic == "bfloat16" else {})
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(images := Path(scratch, "images.npz"), **arrays)
        contenders = {
            **{name: partial(sized, "method=fedavg", f"runtime.precision={name}", rounds=3) for name in targets},
            "fluke": partial(rival, RIVALS_PYTHON, "fluke_fedavg.py", images, WHOLE_ROUNDS),
            "default": partial(sized, "method=fedekd-plus", "twin=true", rounds=WHOLE_ROUNDS, to_the_end=True),
        }
        if checkout := os.environ.get("HTFLLIB"):
            # It keeps its models on disk as pickles, which torch reads only when told to.
            found = {"PYTHONPATH": str(Path(checkout, "system").absolute()), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
            contenders["htfllib"] = partial(rival, RIVALS_PYTHON, "htfllib_fml.py", images, 2, **found)
            contenders["fml"] = partial(sized, "method=fml", "runtime.precision=float32", rounds=2)
        runs = in_turns(repeats, **contenders)
    rounds, wholes, outside = (
        {name: [getattr(timing, figure) for timing in timings] for name, timings in runs.items()}
        for figure in ("round", "whole", "overhead")
    )
    for name, target in targets.items():
        yield ratio(f"fluke's FedAvg round / ours in {name}", rounds["fluke"], rounds[name], target=target)
    if checkout:
        yield ratio("HtFLlib's FML round / ours in float32", rounds["htfllib"], rounds["fml"])
    default = f"A default round in {automatic}, with its alone arm and twin"
    yield ratio(f"{default} / fluke's FedAvg round", rounds["default"], rounds["fluke"], target="≤ 1×")
    whole = f"That whole run of {WHOLE_ROUNDS} rounds, from the command to its reports / fluke's"
    yield ratio(whole, wholes["default"], wholes["fluke"], target="≤ 1×")
    shares = f"{median(outside['default']):.1%}", f"FedAvg: {median(outside[automatic]):.1%}"
    yield Row("A default round's time outside training and scoring", *shares, "< 3%")
    total = flops(work, len(arrays["0-train-labels"]), len(arrays["0-validation-labels"])) * 6
    for name in targets:
        achieved, rate = total / median(rounds[name]), matrix_rate(getattr(torch, name)) * min(cores(), 6)
        source = f"{achieved / 1e9:.0f} / {rate / 1e9:.0f} GFLOP/s"
        yield Row(f"A FedAvg round's FLOP/s / the matrix-product rate, in {name}", f"{achieved / rate:.0%}", source)


def flops(work: Settings, train: int, validation: int) -> int:
    model, image = Architecture(work.model.private[0]).build(work.task), torch.zeros(1, *work.task.image)
    with FlopCounterMode(display=False) as counter:
        outputs = model(image)
        forward = counter.get_total_flops()
        outputs.sum().backward()
    return train * counter.get_total_flops() + validation * forward


def matrix_rate(dtype: torch.dtype) -> float:
    """One core's best, by either of torch's two libraries: the default one is slow on some makers' processors."""
    torch.set_num_threads(1)
    square, seconds = torch.randn(1024, 1024).to(dtype), []
    for matrix in [square, square.to_mkldnn()] * 10:
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(seconds)


def growth(repeats: int, scale: float) -> Iterator[Row]:
    images, sites, last = round(60_000 * scale), max(10, round(100 * scale)), max(6, round(15 * scale))

    def sized(samples: int, sites: int, *weighed: int) -> partial:
        return partial(ours, f"data.samples={samples}", f"data.sites={sites}", rounds=weighed[-1], weighed=weighed)

    runs = in_turns(
        repeats, tenth=sized(images // 10, 10, 5, last), ten=sized(images, 10, 2), many=sized(images, sites, 2)
    )
    rounds = {name: [timing.round for timing in timings] for name, timings in runs.items()}

    def memory(name: str, round: int) -> list[float]:
        return [timing.memory[round] for timing in runs[name]]

    yield ratio(f"A round with {images:,} images / {images // 10:,}", rounds["ten"], rounds["tenth"])
    yield ratio(f"A round with {sites} sites / 10", rounds["many"], rounds["ten"], target="≤ 1.15×")
    yield ratio(f"Memory with {sites} sites / 10", memory("many", 2), memory("ten", 2), "GB")
    yield ratio(f"Memory after round {last} / after round 5", memory("tenth", last), memory("tenth", 5), "GB")


def optimizer(*_: float) -> Iterator[Row]:
    theirs, mine = (
        [float(subprocess.check_output([sys.executable, HERE / "optimizer.py", whose]))] for whose in ("torch", "ours")
    )
    yield ratio("A new process's first step with `torch.optim.Adam` / with ours", theirs, mine)


PARTS = {part.__name__: part for part in (rivals, growth, optimizer)}


def rows(repeats: int = 2, scale: float = 1.0, only: tuple[str, ...] = tuple(PARTS)) -> Iterator[Row]:
    for name in only:
        yield from PARTS[name](repeats, scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the work, to see that it runs")
    show(rows(**vars(parser.parse_args())))
