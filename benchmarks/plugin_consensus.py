"""An app's linear proxy, fitted by consensus and averaged: the sites' mean test log loss, on two bundled data sets."""

import logging
import tempfile
from statistics import fmean

import numpy as np
import torch
from flwr.app import Context, Message
from sklearn.datasets import load_breast_cancer, load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, respond
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.reporting.pages import site_report

SITES, TRAINING_ROWS, SEEDS = 4, 80, (1, 2, 3)


def log_loss(inputs: torch.Tensor, targets: torch.Tensor, seed: int, rounds: int, consensus: bool) -> float:
    width, classes = inputs.shape[1], len(targets.unique())
    shares = np.array_split(np.random.default_rng(seed).permutation(len(targets)), SITES)

    def answer(message: Message, context: Context) -> Message:
        own = shares[int(context.node_config["partition-id"])]
        train, test = (TensorDataset(inputs[rows], targets[rows]) for rows in np.split(own, [TRAINING_ROWS]))
        torch.manual_seed(seed)
        private = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, classes))
        loaders = {"train": DataLoader(train, 16, shuffle=True), "test": DataLoader(test, 256)}
        return respond(message, context, private=private, proxy=nn.Linear(width, classes), state_dir=state, **loaders)

    settings = {"plus.consensus": consensus, "task.metric": "log-loss", "train.lr": 1e-3, "twin": False, "seed": seed}
    with tempfile.TemporaryDirectory() as state:
        torch.manual_seed(seed)
        strategy = FedeKD(min_available_nodes=SITES, settings=settings)
        strategy.start(DirectGrid.simulating(answer, SITES), nn.Linear(width, classes), rounds)
    return fmean(site["score"] for site in strategy.site_results.values())


if __name__ == "__main__":
    logging.disable()
    torch.set_num_threads(1)
    site_report.write_site_report = lambda home: None
    (cancer, diagnosis), (pixels, digit) = load_breast_cancer(return_X_y=True), load_digits(return_X_y=True)
    data = {
        "Breast cancer, standardised": ((cancer - cancer.mean(0)) / cancer.std(0), diagnosis),
        "Breast cancer, in its own units": (cancer, diagnosis),
        "Digits": (pixels / 16, digit),
    }
    print("| Inputs | Rounds | Averaged | Consensus |\n|---|---|---|---|")
    for name, (rows, labels) in data.items():
        for rounds in (3, 10):
            given = torch.tensor(rows).float(), torch.tensor(labels)
            means = [fmean(log_loss(*given, seed, rounds, consensus) for seed in SEEDS) for consensus in (False, True)]
            print(f"| {name} | {rounds} | {means[0]:.3f} | {means[1]:.3f} |", flush=True)
