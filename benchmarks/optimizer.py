"""Print the CPU seconds of a new process's first optimiser step, with `ours` or `torch`'s. Run by speed.py."""

import sys
import time

import torch

import fedekd_app.federation.client.handlers  # noqa: F401 (whatever a site imports anyway is not counted)
from fedekd_app.config.sections import Training
from fedekd_app.models.zoo import ZOO
from fedekd_app.training.optimizers import Fused

torch.set_num_threads(1)
model = ZOO["cnn-large"]((1, 28, 28), 10)
for weight in model.parameters():
    weight.grad = torch.randn_like(weight)
started = time.process_time()
if sys.argv[1] == "ours":
    Fused(model, Training()).step(1)
else:
    torch.optim.Adam(model.parameters(), fused=True).step()
print(time.process_time() - started)
