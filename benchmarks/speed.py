"""Print the speed table of docs/reference/speed.md. Give it a machine to itself: `make benchmark`."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from contenders import HERE, Timing, flower_app, fluke, ours
from torch.utils.flop_counter import FlopCounterMode

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.site import Site
from fedekd_app.datasets.selection import prepare
from fedekd_app.deploy.launch import cores
from fedekd_app.deploy.processes import quiet_environment
from fedekd_app.federation.wire import Request
from fedekd_app.models.build import Architecture
from fedekd_app.training.engine import Engine

WORK = load_settings(HERE / "work.toml")
Rows = Iterator[tuple[str, str, str]]


def interleaved(repeats: int, **runs: Callable[[], Timing]) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            timings[name].append(run())
            print(name, timings[name][-1], file=sys.stderr)
    return timings


def ratio(measure: str, above: list[float], below: list[float], unit: str = "s") -> tuple[str, str, str]:
    """The median of the ratios within each repeat."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return measure, f"{median(ratios):.2f}×{spread}", f"{median(above):.3g} {unit} / {median(below):.3g} {unit}"


def rivals(repeats: int, scratch: Path, fluke_python: Path) -> Rows:
    arrays = {}
    for index, name in enumerate(WORK.site_names):
        for key, split in prepare(WORK, name, Site(), cache_dir()).splits.items():
            arrays |= {f"{index}-{key}-images": split.array[split.rows, ..., 0], f"{index}-{key}-labels": split.targets}
    np.savez(images := scratch / "images.npz", **arrays)
    automatic = Engine.resolve(WORK.runtime, images=True).precision
    precisions = dict.fromkeys([automatic, "float32"])
    runs = interleaved(
        repeats,
        fluke=lambda: fluke(fluke_python, images),
        **{name: partial(ours, "method=fedavg", f"runtime.precision={name}") for name in precisions},
        plain=lambda: flower_app("plain_app", images=str(images)),
        fedekd=lambda: ours(),
        empty=lambda: flower_app("empty_app"),
    )
    rounds = {name: [timing.round for timing in timings] for name, timings in runs.items()}
    for precision in precisions:
        yield ratio(f"fluke's FedAvg round / ours in {precision}", rounds["fluke"], rounds[precision])
    yield ratio("The plain app's FedeKD round / ours", rounds["plain"], rounds["fedekd"])
    fedekd, fedavg = (median(timing.overhead for timing in runs[name]) for name in ("fedekd", automatic))
    yield "A FedeKD round's time outside training and scoring", f"{fedekd:.1%}", f"FedAvg: {fedavg:.1%}"
    yield ratio(
        "From the command to round 1 / an empty app",
        *([t.start_up for t in runs[name]] for name in ("fedekd", "empty")),
    )
    yield ratio(
        "Bytes up in a FedeKD round / FedAvg's",
        *([runs[name][0].bytes_up / 1e6] for name in ("fedekd", automatic)),
        "MB",
    )
    work = flops(len(arrays["0-train-labels"]), len(arrays["0-validation-labels"])) * 6
    for precision in precisions:
        achieved, rate = work / median(rounds[precision]), matrix_rate(getattr(torch, precision)) * min(cores(), 6)
        yield (
            f"A FedAvg round's FLOP/s / the matrix-product rate, in {precision}",
            f"{achieved / rate:.0%}",
            f"{achieved / 1e9:.0f} / {rate / 1e9:.0f} GFLOP/s",
        )


def flops(train: int, validation: int) -> int:
    model, image = Architecture(WORK.model.private[0]).build(WORK.task), torch.zeros(1, *WORK.task.image)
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


def cpu_seconds(*arguments: str | Path) -> float:
    """Of a Python process, less any that it prints."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *arguments], env=quiet_environment(), capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]) - float(done.stdout or 0)


def messages(repeats: int, scratch: Path, _: Path) -> Rows:
    (site := scratch / "site.toml").write_text('name = "site-0"\nstate = "state"')
    request = Request(experiment="benchmark", plan=WORK.model_copy(update={"rounds": repeats}).model_dump(mode="json"))
    (scratch / "request.json").write_text(json.dumps(request.config()))
    np.savez(scratch / "proxy.npz", **Architecture(WORK.model.proxy).build(WORK.task).state_dict())
    cpu_seconds(HERE / "message.py", site, "0")
    pairs = [
        (cpu_seconds(HERE / "message.py", site, str(round + 1)), cpu_seconds("-c", "import torch, flwr"))
        for round in range(repeats)
    ]
    yield ratio(
        "A deployed message's CPU time outside training / importing torch and flwr",
        *map(list, zip(*pairs, strict=True)),
    )


def optimizers(repeats: int, *_: Path) -> Rows:
    def timed(whose: str) -> list[float]:
        command = [sys.executable, HERE / "optimizer.py", HERE / "work.toml", whose]
        return [float(word) for word in subprocess.check_output(command, env=quiet_environment()).split()]

    mine, theirs = np.array([(timed("ours"), timed("torch")) for _ in range(repeats)]).transpose(1, 2, 0).tolist()
    yield ratio("A new process's first step with `torch.optim.Adam` / with ours", theirs[0], mine[0])
    yield ratio("A later step with `torch.optim.Adam` / with ours", theirs[1], mine[1])


def growth(repeats: int, *_: Path) -> Rows:
    def sized(samples: int, sites: int, **options: int) -> Timing:
        return ours(f"data.samples={samples}", f"data.sites={sites}", **options)

    runs = interleaved(
        repeats, tenth=lambda: sized(6000, 10), ten=lambda: sized(60_000, 10), hundred=lambda: sized(60_000, 100)
    )
    rounds = {name: [timing.round for timing in timings] for name, timings in runs.items()}
    yield ratio("A round with 60,000 images / 6,000", rounds["ten"], rounds["tenth"])
    yield ratio("A round with 100 sites / 10", rounds["hundred"], rounds["ten"])


def memory(*_: object) -> Rows:
    """Measured once and apart, since watching memory costs time and its readings hardly vary."""
    hundred, ten = (
        ours("data.samples=60000", f"data.sites={sites}", memory=True).peaks[2] / 1e9 for sites in (100, 10)
    )
    yield ratio("Peak memory with 100 sites / 10", [hundred], [ten], "GB")
    peaks = ours("data.samples=3000", "data.sites=20", rounds=50, memory=True).peaks
    yield ratio("Peak memory by round 50 / by round 5", [peaks[50] / 1e9], [peaks[5] / 1e9], "GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rivals, messages, optimizers, growth, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--fluke", type=Path, default=HERE.parent / ".venv/fluke/bin/python", help="a Python with fluke"
    )
    options = parser.parse_args()
    print("| Measure | Result | From |\n|---|--:|--:|")
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            for row in parts[name](options.repeats, Path(scratch), options.fluke):
                print("| " + " | ".join(row) + " |", flush=True)
