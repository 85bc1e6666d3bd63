"""What boosting adds to each arm, beside scikit-learn's tuned models alone, for docs/reference/models.md.

    python benchmarks/boosting.py [SEED [examples/stroke/data]]

With no folder, the tables are made up: four sites, each tested on 2,000 more rows. Figures are mean log losses.
"""

import sys
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

STROKE = tomllib.loads((Path(__file__).parents[1] / "examples/stroke/stroke.toml").read_text())
COLUMNS = [f"x{number}" for number in range(10)]
SIGNALS = {
    "a line": lambda x: x @ np.linspace(-0.8, 0.8, 10),
    "interactions": lambda x: x @ np.linspace(-0.8, 0.8, 10) + 2 * (x[:, 0] > 0) * np.sign(x[:, 4]) + x[:, 3] * x[:, 5],
}
RIVAL = {"rounds": 1, "twin": False, "train": {"epochs": 1}}
CONTENDERS = {
    "linear": RIVAL | {"method": "fedekd_app.methods.rivals:Linear"},
    "boosting": RIVAL | {"method": "fedekd_app.methods.rivals:Boosting"},
    "without": {"personalize": {"boosting": False}},
    "with": {},
}


def made_up(folder, signal, rows, seed):
    rng, sites = np.random.default_rng([seed, rows]), {}
    for site in "abcd":
        inputs = rng.normal(size=(rows + 2000, len(COLUMNS)))
        frame = pd.DataFrame(inputs, columns=COLUMNS).round(3)
        frame["y"] = np.where(signal(inputs) + rng.logistic(size=len(frame)) > 0, "yes", "no")
        frame["split"] = ["train"] * (rows - rows // 4) + ["validation"] * (rows // 4) + ["test"] * 2000
        frame.to_csv(folder / f"{site}.csv", index=False)
        sites[site] = {"data": str(folder / f"{site}.csv"), "split-column": "split"}
    return {"task": {"classes": ["no", "yes"], "target": "y", "numeric": COLUMNS, "metric": "log-loss"}, "sites": sites}


def row(label, given, seed):
    found, seconds = {}, {}
    for name, own in CONTENDERS.items():
        settings, start = validate(Settings, merge(given, own, {"seed": seed})), time.process_time()
        with tempfile.TemporaryDirectory() as out:
            # Given a folder for twins, a run is a study's cell, and writes no models or pages.
            experiment = Experiment(settings, RunFolder(Path(out, "run")), workers=1, twins=Path(out), say=len)
            found[name] = experiment.run(DirectGrid.simulating(app, len(settings.sites)))["summary"]
        seconds[name] = time.process_time() - start
    losses = [found[name]["mean_score"] for name in ("linear", "boosting")]
    losses += [found[name][key] for key in ("mean_local_score", "mean_score") for name in ("without", "with")]
    cells = [label, *(f"{loss:.3f}" for loss in losses), "{without:.0f} → {with:.0f}".format(**seconds)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(seed="1", stroke=None):
    torch.set_num_threads(1)
    print("| | Tuned linear | Tuned boosting | Alone, no trees | Alone | Joined, no trees | Joined | CPU-seconds |")
    if stroke:
        sites = {name: {"data": str(Path(stroke, f"{name}.csv"))} for name in STROKE["sites"]}
        return row("Stroke", STROKE | {"sites": sites}, int(seed))
    for name, signal in SIGNALS.items():
        for rows in (60, 500):
            with tempfile.TemporaryDirectory() as folder:
                row(f"{rows} rows, {name}", made_up(Path(folder), signal, rows, int(seed)), int(seed))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
