"""FedeKD beside scikit-learn's best, alone and pooled, on the real tables that examples/*/prepare.py write.

Usage: hospitals.py stroke|columns|heart|sepsis SEED... Each seed draws two fifths of every site's rows to test on.
Under `columns`, each stroke hospital has eight shared columns and three of nine others.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler

from fedekd_app.config.loading import load_settings
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

EXAMPLES = Path(__file__).parents[1] / "examples"
OPTIONAL = ["RCONSC", "STYPE", "RATRIAL", "RVISINF", "RDEF2", "RDEF3", "RDEF4", "RDEF5", "RDEF6"]
FOLDS = StratifiedKFold(4, shuffle=True, random_state=0)


def additive(task, rows, curves):
    numbers = [name for name in task.numeric if name in rows and rows[name].nunique() > 1]
    parts = [
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (MissingIndicator(features="all"), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in task.categorical if name in rows]),
    ]
    if curves:
        spline = SplineTransformer(n_knots=7, degree=1, knots="quantile", handle_missing="zeros")
        parts.append((spline, [name for name in numbers if rows[name].nunique() > 7]))
    sites = (make_pipeline(OneHotEncoder(sparse_output=False), StandardScaler()), ["site"])
    return make_column_transformer(*parts, sites, sparse_threshold=0)


def logistic(train, labels, test):
    model = LogisticRegressionCV(
        Cs=np.logspace(-3, 0, 7), cv=FOLDS, scoring="neg_log_loss", max_iter=500, l1_ratios=(0,),
        use_legacy_attributes=False,
    )  # fmt: skip
    return model.fit(train, labels).predict_proba(test)[:, 1]


def boosted(train, labels, test):
    """Its depth and its number of trees are chosen by cross-validation."""

    def fitted(depth, trees, rows):
        model = HistGradientBoostingClassifier(
            learning_rate=0.08, max_iter=trees, max_depth=depth, l2_regularization=10, max_features=0.3,
            min_samples_leaf=10, max_bins=63, early_stopping=False, random_state=0,
        )  # fmt: skip
        return model.fit(train[rows], labels[rows])

    def losses(depth, fit, held):
        odds = np.array([*fitted(depth, 60 if len(labels) < 1500 else 200, fit).staged_decision_function(train[held])])
        return np.logaddexp(0, np.where(labels[held], -odds, odds)).sum(1)

    found = np.array([sum(losses(depth, *fold) for fold in FOLDS.split(train, labels)) for depth in (1, 3)])
    deep, trees = np.unravel_index(found.argmin(), found.shape)
    return fitted((1, 3)[deep], trees + 1, slice(None)).predict_proba(test)[:, 1]


def rivals(task, rows):
    """Each model's probabilities for the test rows."""
    train, test = rows[rows.split != "test"], rows[rows.split == "test"]
    found = {}
    for name, curves, learner in (("line", False, logistic), ("curves", True, logistic), ("boosting", False, boosted)):
        inputs = additive(task, train, curves).fit(train)
        found[name] = learner(inputs.transform(train), train.positive.to_numpy(), inputs.transform(test))
    return pd.DataFrame(found, index=test.index)


def joined(example, sites, lacks, seed):
    with tempfile.TemporaryDirectory() as scratch:
        entries = {name: {"data": f"{scratch}/{name}.csv", "lacks": lacks[name], "model": "mlp"} for name in sites}
        for name, rows in sites.items():
            rows.drop(columns=["site", "positive"]).to_csv(entries[name]["data"], index=False)
        changes = {"sites": entries, "seed": seed, "folds": 1, "task": {"metric": "log-loss"}}
        settings, out = load_settings(example, changes), Path(scratch, "out")
        experiment = Experiment(settings, RunFolder(out), workers=1, twins=out / "twins", say=len)
        result = experiment.run(DirectGrid.simulating(app, len(sites)))["sites"]
    return {
        f"FedeKD, {arm}": [[site[f"{prefix}auroc"], site[f"{prefix}log_loss"]] for site in result.values()]
        for arm, prefix in (("alone", "local_"), ("joined", ""))
    } | {"harmed": sum(site["verdict"] == "harmed" for site in result.values())}


def drawn(case, seed):
    folder = EXAMPLES / ("stroke" if case == "columns" else case)
    example, rng, sites, lacks = folder / f"{folder.name}.toml", np.random.default_rng(seed), {}, {}
    task = load_settings(example).task
    for file in sorted(folder.glob("data/*.csv")):
        lacks[file.stem] = list(rng.permutation(OPTIONAL)[3:]) if case == "columns" else []
        rows = pd.read_csv(file, dtype=dict.fromkeys([*task.categorical, task.target], str), na_values="?")
        rows = rows.sample(frac=1, random_state=rng).drop(columns=lacks[file.stem])
        place = rows.groupby(task.target).cumcount() % 20
        split = np.where(place % 5 >= 3, "test", np.where(place % 4 == 1, "validation", "train"))
        sites[file.stem] = rows.assign(split=split, site=file.stem, positive=rows[task.target] == task.classes[1])
    return example, task, sites, lacks


def scores(case, seed):
    example, task, sites, lacks = drawn(case, seed)
    ours, pool = joined(example, sites, lacks, seed), pd.concat(sites).reset_index(drop=True)
    shared = pool.drop(columns=OPTIONAL) if case == "columns" else pool
    alone = pd.concat(rivals(task, rows.dropna(axis=1, how="all")) for _, rows in pool.groupby("site"))
    chances = pd.concat([alone.add_suffix(", alone"), rivals(task, shared).add_suffix(", pooled")], axis=1)
    tests = [rows.positive for _, rows in pool[pool.split == "test"].groupby("site")]
    found = {
        name: [[measure(truth, own[truth.index]) for measure in (roc_auc_score, log_loss)] for truth in tests]
        for name, own in chances.items()
    }
    print(f"seed {seed}: {ours.pop('harmed')} site(s) harmed", file=sys.stderr)
    return pd.DataFrame({name: np.mean(own, 0) for name, own in (found | ours).items()}, ["AUROC", "log loss"]).T


if __name__ == "__main__":
    table = sum(scores(sys.argv[1], int(seed)) for seed in sys.argv[2:]) / len(sys.argv[2:])
    print(table.round(4).to_string())
    for metric, gains in (table * [1, -1]).items():
        alone, pooled = (gains.filter(regex=f"^[a-z]+, {arm}").max() for arm in ("alone", "pooled"))
        if pooled > alone:
            print(
                f"{metric}: {(gains['FedeKD, joined'] - alone) / (pooled - alone):.0%} of the way from alone to pooled"
            )
