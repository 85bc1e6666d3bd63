"""Print the CPU seconds of a new process's first optimiser step, and of a later one. Run by speed.py."""

import sys
import time
from functools import partial

import torch

import fedekd_app.federation.client.handlers  # noqa: F401 (whatever a site imports anyway is not counted)
from fedekd_app.config.loading import load_settings
from fedekd_app.models.build import Architecture
from fedekd_app.training.optimizers import Fused

STEPS = 500
torch.set_num_threads(1)
settings = load_settings(sys.argv[1])
model = Architecture(settings.model.private[0]).build(settings.task)
gradients = {weight: torch.randn_like(weight) for weight in model.parameters()}


def seconds(step, times):
    started = time.process_time()
    for _ in range(times):
        for weight, gradient in gradients.items():
            weight.grad = gradient
        step()
    return (time.process_time() - started) / times


started = time.process_time()
if sys.argv[2] == "ours":
    step = partial(Fused(model, settings.train).step, 1)
else:
    step = torch.optim.Adam(model.parameters(), settings.train.lr, fused=True).step
print(time.process_time() - started + seconds(step, 1), seconds(step, STEPS))
