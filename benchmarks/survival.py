"""How far a federation gets from a ridge Cox model at each centre alone to one on all centres' rows.

    python benchmarks/survival.py FILE.csv HORIZON [--seeds 0 1 2] [--fewest 20] [--set KEY=VALUE]

The file has the columns centre, time and event. Any other is an input: a number, or a category if it holds text.
All three models learn from the same rows, keep a baseline hazard for each centre, and are scored on the same others.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy import stats

from fedekd_app.config.loading import parse_overrides, validate
from fedekd_app.config.settings import Settings
from fedekd_app.evaluation import concordance, hazards
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

PENALTIES, FOLDS, STEPS = 4.0 ** np.arange(-1, 7), 5, 6
PAGE = "fedekd_app.reporting.pages.site_report.write_site_report"  # it takes longer to draw than a centre to train
OUTCOME = ["time", "event"]


def ridge(strata, penalty):
    weights = np.zeros(strata[0][0].shape[1])
    for _ in range(STEPS):
        _, gradient, hessian = map(
            sum, zip(*(hazards.partial_likelihood(*one, weights) for one in strata), strict=True)
        )
        step = np.linalg.solve(penalty * np.eye(len(weights)) - hessian, gradient - penalty * weights)
        weights += step / max(1, np.abs(step).max())
    return weights


def tuned(strata, rng):
    """By Verweij and van Houwelingen's cross-validated likelihood."""
    folds, merits = [rng.permutation(len(design)) % FOLDS for design, _ in strata], np.zeros(len(PENALTIES))
    for fold in range(FOLDS):
        kept = [(x[own != fold], y[own != fold]) for (x, y), own in zip(strata, folds, strict=True)]
        for place, penalty in enumerate(PENALTIES):
            weights = ridge(kept, penalty)
            for sign, some in ((1, strata), (-1, kept)):
                merits[place] += sign * sum(hazards.partial_likelihood(*one, weights).value for one in some)
    return ridge(strata, PENALTIES[merits.argmax()])


def negatives(numbers):
    """They are real, as a loss of weight can be, and no codes for a missing value."""
    return [f"{name}: {value:g}" for name, column in numbers.items() for value in column[column < 0].unique()]


def federated(table, task, seed, changes):
    """The test rows, with the risk and the chance that each one's centre gave it."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch(PAGE):
        table.to_csv(file := Path(scratch, "table.csv"), index=False)
        given = {
            "seed": seed,
            "task": task,
            "model": {"private": "mlp-small"},
            "analyses": [],
            "source": {"data": str(file), "confirmed": negatives(table[task["numeric"]])},
            "data": {"partition": "column", "column": "centre", "sites": table.centre.nunique(), "min-samples": 5},
        }
        run = Experiment(validate(Settings, given | changes), RunFolder(Path(scratch, "out")), workers=1, say=len)
        run.run(DirectGrid.simulating(app, table.centre.nunique()))
        return pd.concat(pd.read_csv(one, index_col="id") for one in Path(scratch).glob("out/sites/*/test.csv"))


def scored(tests, horizon):
    """Harrell's C over the pairs within centres, the partial likelihood's gain over no model, and the Brier score."""
    right = judged = gain = events = errors = patients = 0
    for targets, risk, chance in tests:
        ones = np.ones(len(risk))
        pairs = concordance.pairs(targets, risk, ones, ones).sum(1)
        with_it, without = (hazards.partial_likelihood(risk[:, None], targets, np.full(1, x)).value for x in (1, 0))
        right, judged, gain, events = (
            right + pairs[0],
            judged + pairs[1],
            gain + with_it - without,
            events + targets[:, 1].sum(),
        )
        if targets[:, 0].max() >= horizon and not np.isnan(chance).any():
            happened, weights = hazards.known_by(targets, horizon)
            errors, patients = errors + weights @ (happened - chance) ** 2, patients + len(risk)
    return {
        "Harrell's C": right / judged,
        "log-likelihood gained an event": gain / events,
        "Brier score": errors / patients,
    }


def measured(table, horizon, seed, changes):
    inputs, rng = table.drop(columns=["centre", *OUTCOME]), np.random.default_rng(seed)
    numeric = list(inputs.select_dtypes("number"))
    levels = {name: sorted(inputs[name].dropna().unique()) for name in inputs if name not in numeric}
    task = {"kind": "survival", "time": "time", "event": "event", "horizons": [horizon]}
    ours = federated(table, task | {"numeric": numeric, "categorical": levels}, seed, changes)
    assert ours.time.equals(table.time[ours.index].astype(float).set_axis(ours.index))

    centres = table.groupby("centre").groups
    tested = {name: rows.intersection(ours.index) for name, rows in centres.items()}
    learned = {name: rows.difference(ours.index) for name, rows in centres.items()}
    known = inputs.loc[np.concatenate(list(learned.values())), numeric]
    numbers = ((inputs[numeric] - known.mean()) / known.std()).fillna(0)
    design = pd.get_dummies(inputs.assign(**numbers), dtype=float)

    def arrays(rows):
        return design.loc[rows].to_numpy(float), table.loc[rows, OUTCOME].to_numpy(float)

    pooled = tuned([arrays(rows) for rows in learned.values()], rng)
    tests = {"alone": [], "fedekd-plus": [], "pooled": []}
    for name in centres:
        (x, y), (new, targets) = arrays(learned[name]), arrays(tested[name])
        tests["fedekd-plus"].append((targets, *ours.loc[tested[name], ["risk", f"p_{horizon:g}"]].to_numpy().T))
        for arm, weights in (("alone", tuned([(x, y)], rng)), ("pooled", pooled)):
            log_hazards = new @ weights + hazards.log_baseline(y, x @ weights, [horizon])
            tests[arm].append((targets, new @ weights, -np.expm1(-np.exp(log_hazards))))
    return pd.DataFrame({arm: scored(own, horizon) for arm, own in tests.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("horizon", type=float)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--fewest", type=int, default=20, help="smaller centres are left out")
    parser.add_argument("--set", action="append", default=[], help="a setting of the run")
    given = parser.parse_args()
    torch.set_num_threads(1)
    table = (
        pd.read_csv(given.file).groupby("centre").filter(lambda rows: len(rows) >= given.fewest).reset_index(drop=True)
    )
    print(f"{len(table):,} patients with {table.event.sum():,} events at {table.centre.nunique()} centres")
    seeds = []
    for seed in given.seeds:
        seeds.append(measured(table, given.horizon, seed, parse_overrides(given.set)))
        print(f"\nseed {seed}\n{seeds[-1].round(4)}", flush=True)
    mean, t = sum(seeds) / len(seeds), stats.t.ppf(0.975, len(seeds) - 1)
    shown, gain = mean.round(4), mean.pooled - mean.alone
    for arm in ("alone", "pooled"):
        gaps = pd.concat([one["fedekd-plus"] - one[arm] for one in seeds], axis=1)
        shown[f"less {arm}"] = [f"{gap.mean():+.4f} ± {t * gap.sem():.4f}" for _, gap in gaps.iterrows()]
    share = ((mean["fedekd-plus"] - mean.alone) / gain).map("{:.0%}".format)
    shown["share"] = share.where(gain * [1, 1, -1] > 0, "pooling loses")
    print(f"\nmean, with half a 95% interval over seeds\n{shown.to_string()}")


if __name__ == "__main__":
    main()
