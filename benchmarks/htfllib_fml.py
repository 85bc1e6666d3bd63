"""HtFLlib's FML on the benchmark's work. Run by speed.py in an empty folder, with a checkout's `system` on the path."""

import os
import sys
import time
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import numpy as np
from flcore.servers.serverfml import FML
from flcore.trainmodel import models
from plain_network import network
from torch import nn


class Timed(FML):
    def aggregate_parameters(self) -> None:
        super().aggregate_parameters()
        print("round ended at", time.time(), flush=True)


def with_head(widths: tuple[int, ...], hidden: int) -> nn.Module:
    """It evaluates a model's name in its own module, and puts a head of its own in the place of `fc`."""
    *body, head = network(widths, hidden)
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), fc=head))


arrays, rounds = np.load(sys.argv[1]), int(sys.argv[2])
for ours, theirs in (("train", "train"), ("validation", "test")):
    (folder := Path("dataset/work", theirs)).mkdir(parents=True)
    for site in range(6):
        images, labels = (arrays[f"{site}-{ours}-{part}"] for part in ("images", "labels"))
        np.savez(folder / f"{site}.npz", data={"x": (images[:, None] / np.float32(255) - 0.5) / 0.25, "y": labels})
Path("system").mkdir()
os.chdir("system")  # it looks for its data in ../dataset
models.with_head = with_head
options = Namespace(
    algorithm="FML", dataset="work", device="cpu", goal="test", num_classes=10, num_clients=6, join_ratio=1.0,
    models=["with_head((32, 64, 128), 128)"], global_model="with_head((16, 32), 32)", feature_dim=128,
    global_rounds=rounds - 1, local_epochs=1, batch_size=64, local_learning_rate=0.01, alpha=0.5, beta=0.5,
    eval_gap=1, save_folder_name="temp", models_folder_name="", few_shot=0, random_join_ratio=False,
    time_select=False, time_threthold=10_000, top_cnt=100, auto_break=False,
    client_drop_rate=0.0, train_slow_rate=0.0, send_slow_rate=0.0,
)  # fmt: skip
Timed(options, 0).train()
