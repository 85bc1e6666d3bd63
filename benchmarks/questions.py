"""How often `fedekd init` asks a question about a table that needs none.

    python benchmarks/questions.py

It tries invented consortia, scikit-learn's bundled tables and, where FEDEKD_DATA_DIR holds them, the stroke and heart
hospitals: each alone, each pair, all together, and each mapped onto the task that the others gave.
"""

import itertools
import os
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from typer.testing import CliRunner

from fedekd_app.cli.main import app

SEEDS = range(200, 260)
HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal diagnosis"


def questions(folder, *arguments):
    (out := folder / "out.toml").unlink(missing_ok=True)
    CliRunner().invoke(app, ["init", *map(str, arguments), "--out", str(out)], catch_exceptions=False)
    return tomllib.loads(out.read_text()).get("questions", {})


def report(label, found):
    print(f"{label}: {sum(map(bool, found))} of {len(found)} raised a question")
    for key, text in {key: text for own in found for key, text in own.items()}.items():
        print(f"    {key}: {text[:150]}")


def hospitals(label, folder, files):
    report(f"{label}, alone", [questions(folder, file) for file in files])
    report(f"{label}, in pairs", [questions(folder, *pair) for pair in itertools.combinations(files, 2)])
    report(f"{label}, together", [questions(folder, *files)])
    mapped, task = [], folder / "task.toml"
    for file in files:
        others = [str(other) for other in files if other != file]
        CliRunner().invoke(app, ["init", *others, "--out", str(task), "--accept-guesses"], catch_exceptions=False)
        mapped.append({f"{file.stem}, {key}": text for key, text in questions(folder, "--task", task, file).items()})
    report(f"{label}, onto the others' task", mapped)


def invented(rng, rows):
    """A hospital with 25 usual inputs, and a mix of patients of its own."""
    shift = rng.normal(0, 0.4)
    ill = rng.normal(shift, 1, rows)

    def normal(mean, deviation, digits=0, link=0.3):
        return (mean + deviation * (link * ill + (1 - link**2) ** 0.5 * rng.normal(size=rows))).round(digits)

    def skewed(median, spread, digits):
        return np.maximum(np.exp(normal(np.log(median), spread, 9)).round(digits), 10.0**-digits)

    def flag(share):
        return np.where(rng.random(rows) < share * np.exp(0.3 * ill), "yes", "no")

    weight, height = normal(78, 14, 1, 0).clip(38), normal(169, 9, 0, 0)
    table = pd.DataFrame({
        "id": np.arange(rows) + 1, "age": normal(66, 14).clip(18, 100), "sex": rng.choice(["F", "M"], rows),
        "weight": weight, "height": height, "bmi": (weight / height**2 * 1e4).round(1), "sbp": normal(138, 22) // 5 * 5,
        "pulse": normal(86, 15), "temp": normal(37.2, 0.7, 1), "spo2": (101 - skewed(4, 0.6, 0)).clip(60, 100),
        "gcs": (16 - skewed(1, 0.8, 0)).clip(3, 15), "sodium": normal(138, 4), "creatinine": skewed(90, 0.45, 0),
        "crp": skewed(25, 1.3, 0), "troponin": skewed(0.03, 1.8, 2), "ferritin": skewed(250, 1.1, 0),
        "platelets": skewed(230, 0.4, 0), "base_excess": normal(-1, 4, 1), "admissions": rng.poisson(1.2, rows),
        "pack_years": skewed(20, 0.7, 0) * (rng.random(rows) < 0.4), "dose": rng.choice([0, 5, 10, 20, 40, 80], rows),
        "nyha": rng.choice([1, 2, 3, 4], rows), "diabetes": flag(0.2), "dialysis": flag(0.03), "cancer": flag(0.1),
        "smoker": rng.choice(["never", "former", "current"], rows), "outcome": (rng.logistic(1.5 * ill) > 1.5) * 1,
    })  # fmt: skip
    table.loc[rng.random(rows) < 0.3, ["crp", "troponin", "ferritin", "base_excess"]] = np.nan
    return table


def main(folder):
    found = []
    for seed in SEEDS:
        rng, files = np.random.default_rng(seed), [folder / f"site{number}.csv" for number in range(3)]
        for file in files:
            invented(rng, rng.choice([80, 200, 600, 2000])).to_csv(file, index=False)
        found.append(questions(folder, *files))
    report("three invented hospitals", found)
    found = []
    for name in ("breast_cancer", "diabetes", "digits", "iris", "wine"):
        load = getattr(datasets, f"load_{name}")
        for options in ({"scaled": False}, {}) if name == "diabetes" else ({},):
            load(as_frame=True, **options).frame.to_csv(folder / f"{name}.csv", index=False)
            found.append(questions(folder, folder / f"{name}.csv"))
    report("scikit-learn", found)
    data = Path(os.environ.get("FEDEKD_DATA_DIR", folder))
    if files := sorted(data.glob("stroke/*.csv")):
        hospitals("stroke", folder, files)
    if files := sorted(data.glob("heart/processed.*.data")):
        tables = [folder / f"{file.name.split('.')[1]}.csv" for file in files]
        for file, table in zip(files, tables, strict=True):
            frame = pd.read_csv(file, names=HEART.split(), na_values="?")
            frame.assign(diagnosis=frame["diagnosis"].clip(0, 1)).to_csv(table, index=False)
        hospitals("heart", folder, tables)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDEKD_CACHE_DIR"] = scratch
        main(Path(scratch))
