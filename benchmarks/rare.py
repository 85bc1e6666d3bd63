"""Print what a goal does for a rare class, for docs/reference/models.md. Usage: rare.py examples/stroke/data."""

import json
import sys
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

STROKE = tomllib.loads((Path(__file__).parents[1] / "examples/stroke/stroke.toml").read_text())
SEEDS, SITES, SHARE = range(5), 3, 0.08
GOAL = {"sensitivity": 0.8, "positive": "good"}


def sites(source: Path, folder: Path, seed: int) -> dict[str, dict[str, str]]:
    """Hospitals in fours, so that each site has enough to validate on once most good outcomes are dropped."""
    files = sorted(source.glob("h*.csv"))
    for site in range(SITES):
        rows = pd.concat(pd.read_csv(file, dtype=str) for file in files[site::SITES])
        poor, good = rows[rows.outcome == "poor"], rows[rows.outcome == "good"]
        kept = good.sample(round(len(poor) * SHARE / (1 - SHARE)), random_state=seed)
        pd.concat([poor, kept]).to_csv(folder / f"{site}.csv", index=False)
    return {f"s{site}": {"data": str(folder / f"{site}.csv")} for site in range(SITES)}


def measured(source: Path, method: str, goal: dict[str, object] | None, seed: int) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        given = {"method": method, "rounds": 8, "folds": 1, "twin": False, "seed": seed, "goal": goal}
        settings = validate(Settings, STROKE | given | {"sites": sites(source, Path(scratch), seed)})
        Experiment(settings, RunFolder(out), workers=1, say=len).run(DirectGrid.simulating(app, SITES))
        rows = []
        for home in out.glob("sites/*"):
            scores = json.loads((home / "verdict.json").read_text())["scores"]["final"]
            rates = [scores["per_class"]["good"][key] for key in ("sensitivity", "specificity")]
            rows.append([*rates, scores["auroc"], scores["log_loss"], pd.read_csv(home / "test.csv").p_good.mean()])
        return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        "| Method | Goal | Sensitivity | Specificity | AUROC | Log loss | Mean probability |\n|---|---"
        + "|--:" * 5
        + "|"
    )
    for method in ("fedekd", "fedekd-plus"):
        for goal in (None, GOAL):
            rows = [row for seed in SEEDS for row in measured(Path(sys.argv[1]), method, goal, seed)]
            cells = " | ".join(f"{fmean(column):.3f}" for column in zip(*rows, strict=True))
            print(f"| `{method}` | {'sensitivity 0.8' if goal else 'none'} | {cells} |", flush=True)
