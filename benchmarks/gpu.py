"""Check a device's results against the CPU's, and time it. Needs no Flower: python benchmarks/gpu.py"""

import argparse
import sys
import time

import numpy as np
import torch

from fedekd_app.config.sections import Runtime, Training
from fedekd_app.distill import gated_loss
from fedekd_app.errors import FedeKDError
from fedekd_app.models.build import Architecture
from fedekd_app.tasks.classification import Classification
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.samples import ArraySamples

TASK = Classification(classes=tuple("0123456789"), image=(1, 28, 28))
TOLERANCE = {"float32": 0.01, "bfloat16": 0.05}


def gated_training(runtime: Runtime, model: str, count: int) -> tuple[float, float]:
    """The mean loss of a first epoch, and images a second in a second one."""
    engine, rng = Engine.resolve(runtime, images=True), np.random.default_rng(0)
    labels = rng.integers(10, size=count)
    images = (rng.integers(256, size=(10, 28, 28, 1))[labels] // 2 + rng.integers(128, size=(count, 28, 28, 1))).astype(
        np.uint8
    )
    samples = ArraySamples(images, np.arange(count), torch.from_numpy(labels), engine.device)
    private = Learner.fresh(engine.place(Architecture(model).build(TASK)), Training(batch_size=64, lr=1e-4), engine)
    proxy = engine.frozen(engine.place(Architecture("cnn-small").build(TASK)))

    def epoch(index: int) -> float:
        return fit(
            [private],
            samples,
            lambda b: gated_loss(private(b.inputs), b.teacher_outputs, b.targets),
            LocalEpochs(index, index, 2, 1),
            teacher=proxy,
        )

    loss, started = epoch(0), time.perf_counter()
    epoch(1)  # ends by reading the loss, which waits for the device
    return loss, count / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--model", default="cnn-large")
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, with CUDA graphs on a GPU")
    options = parser.parse_args()
    expected, speed = gated_training(Runtime(device="cpu", precision="float32"), options.model, options.images)
    print(f"reference  cpu float32  loss {expected:.4f}  {speed:,.0f} images/s")
    for precision, tolerance in TOLERANCE.items():
        runtime = Runtime(device=options.device, precision=precision, compile=options.compile)
        try:
            loss, speed = gated_training(runtime, options.model, options.images)
        except FedeKDError as error:
            sys.exit(f"error: {error}")
        print(f"checked    {options.device} {precision}  loss {loss:.4f}  {speed:,.0f} images/s")
        if abs(loss / expected - 1) > tolerance:
            sys.exit(f"error: that loss is more than {tolerance:.0%} from the reference")
