"""How often `fedekd init` asks a question about a table that needs none.

    python benchmarks/questions.py

It tries scikit-learn's bundled tables and, where FEDEKD_DATA_DIR holds them, the stroke and heart hospitals: each
alone, each pair, all together, and each mapped onto a task that the others gave. Every question is printed.
"""

import itertools
import os
import tempfile
import tomllib
from pathlib import Path

import pandas as pd
from sklearn import datasets
from typer.testing import CliRunner

from fedekd_app.cli.main import app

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


def main(folder):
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
