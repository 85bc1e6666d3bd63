"""What a statistician would write with every site's file at hand: each site's log loss, fitted alone and pooled."""

import sys
import tomllib
from pathlib import Path

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

file = Path(sys.argv[1])
settings = tomllib.loads(file.read_text())
task = settings["task"]
sites = {name: pd.read_csv(file.parent / site["data"]).assign(site=name) for name, site in settings["sites"].items()}
splits = [
    train_test_split(rows, test_size=0.2, stratify=rows[task["target"]], random_state=0) for rows in sites.values()
]


def fitted(rows):
    inputs = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), task["numeric"]),
        (OneHotEncoder(handle_unknown="ignore"), [*task["categorical"], "site"]),
    )
    model = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000, l1_ratios=(0,), use_legacy_attributes=False)
    return make_pipeline(inputs, model).fit(rows, rows[task["target"]])


pooled = fitted(pd.concat(train for train, _ in splits))
for name, (train, test) in zip(sites, splits, strict=True):
    losses = [log_loss(test[task["target"]], model.predict_proba(test)) for model in (fitted(train), pooled)]
    print(f"{name}: {losses[0]:.3f} alone, {losses[1]:.3f} pooled")
