"""fluke's FedAvg on the benchmark's work. Run by speed.py, in an environment that has fluke-fl."""

import sys
import time

import numpy as np
import torch
from fluke import DDict, FlukeENV
from fluke.algorithms.fedavg import FedAVG
from fluke.data import DataSplitter, DummyDataContainer, FastDataLoader
from fluke.evaluation import ClassificationEval
from fluke.utils.log import Log
from plain_network import network


class Timed(Log):
    def end_round(self, round: int) -> None:
        super().end_round(round)
        print("round ended at", time.time(), file=sys.__stdout__, flush=True)


def batches(site: int, split: str) -> FastDataLoader:
    images, labels = (torch.from_numpy(arrays[f"{site}-{split}-{part}"]) for part in ("images", "labels"))
    return FastDataLoader(
        (images[:, None] / 255 - 0.5) / 0.25, labels, num_labels=10, batch_size=64, shuffle=split == "train"
    )


arrays, rounds = np.load(sys.argv[1]), int(sys.argv[2])
FlukeENV().set_seed(0)
FlukeENV().set_evaluator(ClassificationEval(eval_every=1, n_classes=10))
FlukeENV().set_eval_cfg(pre_fit=True, post_fit=False, server=False, locals=False)
data = DummyDataContainer(*([batches(site, split) for site in range(6)] for split in ("train", "validation")), None, 10)
client = DDict(
    batch_size=64,
    local_epochs=1,
    loss="CrossEntropyLoss",
    optimizer=DDict(name="Adam", lr=3e-3),
    scheduler=DDict(gamma=1, step_size=1),
)
algorithm = FedAVG(
    6, DataSplitter(data), DDict(client=client, server=DDict(weighted=True), model=network((32, 64, 128), 128))
)
algorithm.set_callbacks([Timed()])
algorithm.run(rounds, 1.0)
