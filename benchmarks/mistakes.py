"""How often the screening leaves a sound site out, how often it finds a mistake, and what that is worth.

    python benchmarks/mistakes.py found CASE... [--seeds 0 100]    # the votes alone, with no rounds
    python benchmarks/mistakes.py gains CASE... [--seeds 0 3]      # whole runs

A case is one of `TABLES` or `IMAGES`, or a survival table as benchmarks/survival.py takes it. The tables are those
that examples/*/prepare.py write. Each seed draws the sites, their rows, and the quarter of them that make the mistake.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

from fedekd_app.config.loading import cache_dir, expand, load_settings, validate
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.site_data import Split
from fedekd_app.datasets.selection import select
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.methods.screening.mistakes import mistakes_of
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.site.configured.portraits import portrait_of_images, portrait_of_table
from fedekd_app.training.engine import Engine

ROOT = Path(__file__).parents[1]
#: Each one's example, how many of its sites are drawn, and the most rows at each.
TABLES = {
    "stroke": ("stroke", 8, None),
    "stroke-tiny": ("stroke", 8, 40),
    "stroke-three": ("stroke", 3, None),
    "heart": ("heart", 4, None),
    "sepsis": ("sepsis", 8, None),
}
_SMALL = {"data.sites": 8, "data.samples": 3200, "data.test": "split"}
IMAGES = {
    "fashion-0.1": _SMALL | {"data.name": "fashion-mnist", "data.alpha": 0.1},
    "fashion-0.5": _SMALL | {"data.name": "fashion-mnist", "data.alpha": 0.5},
    "fashion-inputs": _SMALL | {"data.name": "fashion-mnist", "data.alpha": 0.1, "data.partition": "inputs"},
    "cifar-0.1": _SMALL | {"data.name": "cifar-10", "data.alpha": 0.1},
    "cifar-inputs": _SMALL | {"data.name": "cifar-10", "data.alpha": 0.1, "data.partition": "inputs"},
    "retina-0.1": {"data.name": "retinamnist", "data.sites": 8, "data.alpha": 0.1},
    "breast-0.5": {"data.name": "breastmnist", "data.sites": 8, "data.alpha": 0.5},
}
IMAGES["fashion-encoder"] = IMAGES["fashion-0.5"] | {"model.encoder": "timm/resnet18.a1_in1k", "data.samples": 1600}
#: By example: a number in other units, with the factor, and two pairs of columns to swap.
COLUMNS = {
    "stroke": (("RSBP", 1 / 7.5), ("AGE", "RSBP"), ("RDEF2", "RDEF5")),
    "heart": (("chol", 1 / 38.67), ("age", "thalach"), ("sex", "fbs")),
    "sepsis": (("Glucose", 1 / 18), ("HR", "Resp"), None),
}


def table_sites(case, seed):
    """The task, and each site's rows."""
    rng = np.random.default_rng(seed)
    if case not in TABLES:
        rows = pd.read_csv(case, dtype={"event": str, "centre": str})
        inputs = rows.drop(columns=["centre", "time", "event"])
        numeric = list(inputs.select_dtypes("number"))
        levels = {name: sorted(own.dropna().unique()) for name, own in inputs.drop(columns=numeric).items()}
        task = {"kind": "survival", "time": "time", "event": "event", "horizons": [float(rows.time.median())]}
        task, most = task | {"numeric": numeric, "categorical": levels}, None
        sites = {f"c{name}": own.drop(columns="centre") for name, own in rows.groupby("centre") if len(own) >= 10}
    else:
        example, count, most = TABLES[case]
        task = load_settings(ROOT / "examples" / example / f"{example}.toml").task
        texts = dict.fromkeys([*task.categorical, task.target], str)
        files = rng.choice(sorted((ROOT / "examples" / example).glob("data/*.csv")), count, replace=False)
        sites = {file.stem: pd.read_csv(file, dtype=texts, na_values="?") for file in files}
        task = task.model_dump(exclude={"scale", "metric"})
    return task, {name: own.sample(frac=1, random_state=rng)[:most] for name, own in sites.items()}


def table_mistakes(case, task):
    outcome, codes = task.target_name, dict(zip(task.classes, task.classes[::-1], strict=True))
    made = {"outcome reversed": lambda rows: rows.replace({outcome: codes})}
    if case in TABLES:
        (column, factor), *pairs = COLUMNS[TABLES[case][0]]
        made[f"{column} in other units"] = lambda rows: rows.assign(**{column: rows[column] * factor})
        for a, b in filter(None, pairs):
            made[f"{a} and {b} swapped"] = lambda rows, a=a, b=b: rows.rename(columns={a: b, b: a})
    return made


def table_portrait(settings, name, rows):
    task = settings.task

    def coded(column, levels):
        return rows[column].map({level: code for code, level in enumerate(levels)}) if levels else rows[column]

    outcomes = {name: levels and task.classes for name, levels in task.outcomes.items()}
    inputs, targets = (
        torch.tensor(np.column_stack([coded(*one) for one in columns.items()]).astype(float))
        for columns in (dict.fromkeys(task.numeric) | task.categorical, outcomes)
    )
    order = torch.arange(len(rows))
    targets = targets[:, 0].long() if task.exclusive else targets
    return portrait_of_table(settings, Cohort(name, inputs, len(task.numeric), targets, 2 * (order % 5 == 4), order))


def image_sites(settings):
    encoder, sites = LocalEncoder.of(settings, cache_dir()), {}
    for name in settings.site_names:
        parts = select(settings, name, Site(), cache_dir())[0]
        sites[name] = {
            split: Split(pool.inputs[rows], np.arange(len(rows)), pool.targets[rows], [])
            for split, (pool, rows, _) in parts.items()
        }

    def portrait(name, splits):
        if encoder:
            engine = Engine.resolve(settings.runtime, images=True)
            splits = {
                key: replace(own, features=encoder.features(own.array, own.rows, engine=engine, threads=1))
                for key, own in splits.items()
                if key != "test"
            }
        return portrait_of_images(settings, splits, name, 5)

    return sites, portrait


def image_mistakes(task):
    last = len(task.classes) - 1 if task.classes else 4
    return {
        "outcome reversed": lambda splits: {key: replace(s, targets=last - s.targets) for key, s in splits.items()},
        "images inverted": lambda splits: {key: replace(s, array=255 - s.array) for key, s in splits.items()},
    }


def drawn(case, seed):
    """The settings, each site's data, what makes its portrait, the mistakes, and the sites that make them."""
    if case in IMAGES:
        settings = load_settings(None, expand(IMAGES[case] | {"seed": seed}))
        (sites, portrait), made = image_sites(settings), image_mistakes(settings.task)
    else:
        task, sites = table_sites(case, seed)
        given = {"seed": seed, "task": task, "sites": {name: {} for name in sites}, "privacy": {"secure-sum": True}}
        made = table_mistakes(case, (settings := validate(Settings, given)).task)

        def portrait(name, rows):
            return table_portrait(settings, name, rows)

    wrong = np.random.default_rng(seed).choice(sorted(sites), max(1, len(sites) // 4), replace=False)
    return settings, sites, portrait, made, set(wrong)


def staying_out(voted):
    total = {key: sum(ballot[key] for _, ballot in voted.values()) for key in next(iter(voted.values()))[1]}
    found = {name: mistakes_of(own, {k: total[k] - ballot[k] for k in total}) for name, (own, ballot) in voted.items()}
    return {name: own for name, own in found.items() if own}


def found(case, seeds):
    caught, made_at, alarms = Counter(), Counter(), Counter()
    for seed in seeds:
        _, sites, portrait, made, wrong = drawn(case, seed)

        def vote(name, data, portrait=portrait):
            return (own := portrait(name, data)), own.ballot()

        sound = {name: vote(name, data) for name, data in sites.items()}
        for mistake, make in {"none": None, **made}.items():
            spoiled = {name: vote(name, make(sites[name])) for name in wrong} if make else {}
            out = staying_out(sound | spoiled)
            caught[mistake] += len(out.keys() & spoiled.keys())
            made_at[mistake] += len(spoiled)
            alarms[mistake] += bool(falsely := out.keys() - spoiled.keys())
            for name in falsely if not make else ():
                print(f"  seed {seed}, {name}: {out[name][0].text}")
    for mistake in made_at:
        at = f"found at {caught[mistake]} of {made_at[mistake]} sites; " * bool(made_at[mistake])
        print(f"{case}, {mistake}: {at}a sound site left out in {alarms[mistake]} of {len(seeds)} runs", flush=True)


def run(settings, sites, *, screen):
    """Each site's gain over its alone arm, and how many stayed out."""
    # As across machines, nothing but the screening compares the sites. Nor does a site's own check ask questions.
    unasked = mock.patch("fedekd_app.data.validation.validate_samples", return_value=[])
    with tempfile.TemporaryDirectory() as scratch, unasked:
        entries = {name: {"data": saved(Path(scratch, name), data)} for name, data in sites.items()}
        task = settings.task.model_dump(exclude={"metric"} if settings.task.columns else ())
        model = {"private": "mlp-small"} | {"encoder": settings.model.encoder}
        changes = {"seed": settings.seed, "task": task, "sites": entries, "plus": {"screen": screen}, "model": model}
        if task["image"] and not settings.model.encoder:
            changes |= load_small_sites()
        given, out = validate(Settings, changes), Path(scratch, "out")
        experiment = Experiment(given, RunFolder(out), workers=1, twins=out / "twins", say=len)
        result = experiment.run(DirectGrid.simulating(app, len(sites)))
    sign = -1 if result["metric"] in ("log-loss", "rmse") else 1
    return pd.Series({name: sign * site["delta"] for name, site in result["sites"].items()}), result["stayed_out"]


def load_small_sites():
    still = {"shift": 0, "flip": False}
    return {"rounds": 10, "model": {"private": "mlp", "proxy": "mlp-small"}, "train": still, "proxy": still}


def saved(stem, data):
    if isinstance(data, pd.DataFrame):
        data.to_csv(file := stem.with_suffix(".csv"), index=False)
        return str(file)
    arrays = {}
    for split, own in data.items():
        key = {"validation": "val"}.get(split, split)
        arrays |= {f"{key}_images": own.array, f"{key}_labels": own.targets}
    np.savez(file := stem.with_suffix(".npz"), **arrays)
    return str(file)


def gains(case, seeds):
    rows = []
    for seed in seeds:
        settings, sites, _, made, wrong = drawn(case, seed)
        rest = sorted(sites.keys() - wrong)
        alone, _ = run(settings, {name: sites[name] for name in rest}, screen=False)
        for mistake, make in made.items():
            spoiled = sites | {name: make(sites[name]) for name in wrong}
            row = {"mistake": mistake, "the rest by themselves": alone.mean()}
            for label, screen in (("unscreened", False), ("screened", True)):
                gain, out = run(settings, spoiled, screen=screen)
                row |= {f"the rest, {label}": gain[rest].mean(), f"the wrong, {label}": gain[sorted(wrong)].mean()}
            rows.append(row | {"stayed out": out})
    print(case, pd.DataFrame(rows).groupby("mistake", sort=False).mean().round(4).T.to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["found", "gains"])
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 20], help="the first, and one past the last")
    arguments = parser.parse_args()
    for name in arguments.cases:
        (found if arguments.what == "found" else gains)(name, range(*arguments.seeds))
