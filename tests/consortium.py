"""Made-up hospitals as one table, and an analysis of them with no federation."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.evaluation.exhibits import Table
from fedekd_app.methods.statistics.analyses import Analyses, Inquiry, added
from fedekd_app.methods.statistics.cohort import Cohort

WARDS = ["east", "west", "south"]
COLUMNS = {"numeric": ["age", "dose"], "categorical": {"ward": WARDS}}
TASKS = {
    "classification": {"classes": ["well", "ill"], "target": "ill"},
    "regression": {"kind": "regression", "target": "stay"},
    "survival": {"kind": "survival", "time": "days", "event": "died", "horizons": [6, 12]},
}
_TARGETS = {"classification": "ill", "regression": "stay", "survival": ["days", "died"]}


def hospitals(sites=4, rows=150, seed=0, strength=1.0, intercept=0.0):
    rng, size = np.random.default_rng(seed), sites * rows
    site = np.repeat(np.arange(sites), rows)
    frame = pd.DataFrame({"site": [f"s{at}" for at in site], "patient": np.arange(size)})
    frame["age"] = rng.normal(60 + 3 * (site % 4), 10).round()
    frame["dose"] = rng.gamma(4, 0.5, size) + frame.age / 30
    frame["ward"] = rng.choice(3, size, p=[0.4, 0.35, 0.25]).astype(float)
    signal = 0.06 * (frame.age - 64) - 0.5 * (frame.dose - 4) + np.array([-0.2, 0.7, -0.5])[frame.ward.astype(int)]
    risk = strength * signal + intercept + rng.normal(0, 0.4, sites)[site]
    frame["ill"] = (rng.logistic(size=size) < risk).astype(int)
    frame["stay"] = 20 + 3 * risk + rng.normal(0, 4, size)
    times, censored = rng.exponential(15 * np.exp(-risk)), rng.uniform(1, 40, size)
    frame["days"], frame["died"] = np.ceil(np.minimum(times, censored)), (times <= censored).astype(int)
    return frame


def analysed(analysis, frame, kind="classification", *, secure=True, targets=None, task=None, smallest=5, **keys):
    """Its tables by name, its text, and each stage's request and the sites' answers."""
    given = {"task": TASKS[kind] | COLUMNS | (task or {}), "sites": {name: {} for name in frame.site.unique()}}
    settings = validate(Settings, given | {"privacy": {"secure-sum": secure}, **keys})
    cohorts = [
        Cohort(
            name,
            torch.tensor(own[list(settings.task.columns)].to_numpy(float)),
            len(settings.task.numeric),
            torch.tensor(own[targets or _TARGETS[kind]].to_numpy()),
            torch.zeros(len(own), dtype=torch.long),
            torch.tensor(own.patient.to_numpy()),
            smallest_cell=smallest,
            exposed=not secure,
        )
        for name, own in frame.groupby("site", sort=False)
    ]
    inquiry, stages = Inquiry(analyses := Analyses({"it": analysis(settings)}, settings.site_names), {}), []
    while request := inquiry.request:
        stages.append(answers := [analyses.answer(request, cohort) for cohort in cohorts])
        inquiry.take(added(answers))
    parts = [part for chapter in inquiry.finished["it"] for part in chapter.parts]
    return SimpleNamespace(
        tables={part.name: part.frame for part in parts if isinstance(part, Table)},
        text=" ".join(part for part in parts if isinstance(part, str)),
        equation=inquiry.finished["it"][0].model,
        chapters=inquiry.finished["it"],
        stages=stages,
        settings=settings,
    )


def dummies(frame, columns=("age", "dose", "ward")):
    numbers = frame[[name for name in columns if name != "ward"]].astype(float)
    return numbers.assign(**{name: 1.0 * (frame.ward == WARDS.index(name)) for name in WARDS[1:] if "ward" in columns})


def by_hand(equation, frame, horizon=None):
    """The linear predictor, as a reader of tables/equation.csv would add it up."""
    total = np.zeros(len(frame))
    for column, level, centre, coefficient, *_ in equation.fillna({"level": ""}).itertuples(index=False):
        if column == "(intercept)" or (column == "(baseline)" and float(level) == horizon):
            total += coefficient
        elif level == "(missing)":
            total += coefficient * frame[column].isna()
        elif column == "ward":
            total += coefficient * (frame.ward == WARDS.index(level))
        elif column in frame:
            total += coefficient * (frame[column] - centre).fillna(0)
    return np.asarray(total)
