"""Print the figures of docs/reference/effects.md. Usage: effects.py examples/stroke/data."""

import sys
import tempfile
import time
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.methods.statistics.analyses import rehearse
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.regressions.effects import Effects
from fedekd_app.methods.statistics.regressions.pooled_model import SharedModel
from fedekd_app.reporting.folder import RunFolder

STROKE = tomllib.loads((Path(__file__).parents[1] / "examples/stroke/stroke.toml").read_text())
UNSEEN = {"validation": "leave-one-site-out"}
KINDS = {
    "classification": {"classes": ["0", "1"], "target": "y"},
    "regression": {"kind": "regression", "target": "y"},
    "survival": {"kind": "survival", "time": "t", "event": "y", "horizons": [1]},
}
COLUMNS, SITES, ROWS, MOST_GROWTH = 10, 3, 4_000, 12


def made_up(kind: str, sites: int, rows: int, intercept: float = 0, seed: int = 0) -> tuple[Settings, list[Cohort]]:
    """The linear predictor's deviation is 1.3."""
    task, names = KINDS[kind] | {"numeric": [f"x{at}" for at in range(COLUMNS)]}, {f"s{at}": {} for at in range(sites)}
    rng, cohorts = np.random.default_rng(seed), []
    for name in names:
        risk = (inputs := rng.normal(size=(rows, COLUMNS))) @ np.linspace(-0.65, 0.65, COLUMNS) + intercept
        targets = {
            "classification": 1 * (rng.logistic(size=rows) < risk),
            "regression": rng.normal(risk),
            "survival": np.column_stack([rng.exponential(np.exp(-risk)), rng.random(rows) < 0.7]),
        }[kind]
        splits, patients = torch.zeros(rows, dtype=torch.long), torch.arange(rows)
        cohorts.append(Cohort(name, torch.from_numpy(inputs), COLUMNS, torch.from_numpy(targets), splits, patients))
    return validate(Settings, {"task": task, "sites": names, "privacy": {"secure-sum": True}}), cohorts


def seconds(kind: str, rows: int) -> float:
    """Of CPU time for the effects, the shared model and its validation, at all sites and the server."""
    settings, cohorts = made_up(kind, SITES, rows)
    start = time.process_time()
    for analysis in (Effects, SharedModel):
        rehearse(analysis(settings.model_copy(update=UNSEEN)), cohorts)
    return time.process_time() - start


def against_ridge(sites: int, rows: int, intercept: float, seed: int) -> float:
    """The slope of the shared model's linear predictor on that of a pooled fit with the same penalty."""
    settings, cohorts = made_up("classification", sites, rows, intercept, seed)
    (chapter,) = rehearse(SharedModel(settings), cohorts)
    penalty = float(chapter.parts[0].split("penalty, of ")[1].split()[0])
    inputs, targets = (torch.cat([getattr(one, name) for one in cohorts]).numpy() for name in ("inputs", "targets"))
    scaled, free_intercepts = inputs / inputs.std(0), 100 * np.eye(sites).repeat(rows, 0)
    pooled = LogisticRegression(C=1 / penalty, solver="newton-cholesky")
    pooled.fit(np.column_stack([scaled, free_intercepts]), targets)
    return np.polyfit(scaled @ pooled.coef_[0, :COLUMNS], inputs @ chapter.model.coefficients[0, :COLUMNS], 1)[0]


def exchanges(source: Path, out: Path, **keys: object) -> int:
    sites = {name: {"data": str(source.absolute() / f"{name}.csv")} for name in STROKE["sites"]}
    settings, count = validate(Settings, STROKE | {"folds": 1, "twin": False, "sites": sites} | keys), 0

    def counting(message, context):
        nonlocal count
        count += 1
        return app(message, context)

    Experiment(settings, RunFolder(out), workers=1, say=len).run(DirectGrid.simulating(counting, len(sites)))
    return count // len(sites)


def against_pooling(source: Path, out: Path) -> None:
    task = STROKE["task"]
    rows = pd.concat({name: pd.read_csv(source / f"{name}.csv") for name in STROKE["sites"]}, names=["site", None])
    rows = rows.reset_index("site").reset_index(drop=True)
    levels = {f"{name} {level}": rows[name] == level for name, own in task["categorical"].items() for level in own[1:]}
    design, poor = rows[task["numeric"]].assign(**levels).astype(float), 1.0 * (rows.outcome == "poor")
    complete = rows[[*task["numeric"], *task["categorical"]]].notna().all(axis=1)
    sites = pd.get_dummies(rows.site, dtype=float)
    fit = sm.Logit(poor[complete], design.join(sites)[complete]).fit(disp=0)
    ours = pd.read_csv(out / "tables/effects.csv").query("note != 'reference'")[["coefficient", "standard_error"]]
    errors = ours.to_numpy() / np.column_stack([fit.params, fit.bse])[: len(ours)] - 1
    print(
        f"{ours.coefficient.count()} of {len(ours)} effects are within {np.nanmax(np.abs(errors)):.0e} of statsmodels"
    )

    design["no RATRIAL"] = 1.0 * rows.RATRIAL.isna()
    found = {}
    for name in sites:
        own = rows.site == name
        fit = sm.Logit(poor[~own], design.join(sites.drop(columns=name))[~own]).fit(disp=0)
        intercept = np.average(fit.params[design.shape[1] :], weights=sites.drop(columns=name).sum())
        linear = design[own] @ fit.params[: design.shape[1]] + intercept
        slope = sm.Logit(poor[own], sm.add_constant(linear)).fit(disp=0).params.iloc[1]
        brier, ratio = np.mean((poor[own] - expit(linear)) ** 2), poor[own].sum() / expit(linear).sum()
        found[name] = roc_auc_score(poor[own], linear), brier, slope, ratio
    keys = ["c_statistic", "brier", "calibration_slope", "observed_expected"]
    ours = pd.read_csv(out / "tables/validation.csv", index_col="site")[keys]
    pooled = pd.DataFrame.from_dict(found, "index", columns=keys)
    compared = {
        "shared model": ours.mean(),
        "pooled, unpenalised": pooled.mean(),
        "most apart": (ours - pooled).abs().max(),
    }
    print(pd.DataFrame(compared).T.round(3))


def on_stroke(source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for rounds in (1, 8):
            without = exchanges(source, Path(scratch, f"none-{rounds}"), analyses=[], rounds=rounds)
            added = exchanges(source, out := Path(scratch, f"all-{rounds}"), rounds=rounds, **UNSEEN) - without
            # Under the secure sum an exchange is two messages to each site: one for its key, and one for its part.
            print(f"to {rounds} round(s) the analyses add {added // 2} exchanges, or {added} messages to each site")
        with warnings.catch_warnings(action="ignore"):  # one level is separated, which statsmodels does not name
            against_pooling(source, out)


def on_made_up_sites() -> None:
    for case in ((4, 300, 0), (6, 300, -3.5), (20, 30, 0)):
        slopes = [against_ridge(*case, seed) for seed in range(100, 105)]
        print("{} sites of {}, intercept {}:".format(*case), f"slopes from {min(slopes):.2f} to {max(slopes):.2f}")
    growths = []
    for kind in KINDS:
        few, many = (min(seconds(kind, rows) for _ in range(2)) for rows in (ROWS, 10 * ROWS))
        growths.append(many / few)
        print(f"{kind}: {few:.2f} s for {ROWS:,} rows a site, and {many / few:.1f} times that for ten times the rows")
    if max(growths) > MOST_GROWTH:
        sys.exit(f"ten times the rows cost more than {MOST_GROWTH} times as much")


if __name__ == "__main__":
    on_stroke(Path(sys.argv[1]))
    on_made_up_sites()
