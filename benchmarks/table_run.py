"""A whole run on the stroke hospitals' tables, beside a plain scikit-learn script. Give it a machine to itself.

It needs the hospitals' files, in $FEDEKD_DATA_DIR/stroke or where examples/stroke/prepare.py writes them.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from ratios import Row, in_turns, ratio, show

from fedekd_app.tasks.task import MAX_ALL_CATEGORIES, MAX_CATEGORIES

HERE = Path(__file__).parent
EXAMPLE = HERE.parent / "examples/stroke"
WIDE_SITES, WIDE_ROWS = 4, 20_000


class Timing(NamedTuple):
    seconds: float
    to_round_1: float
    #: Of its largest process.
    gigabytes: float


def timed(*command, fails=False):
    started, to_round_1, said = time.perf_counter(), 0.0, []
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for line in process.stdout:
        said.append(line)
        if line.startswith("starting with"):
            to_round_1 = time.perf_counter() - started
    _, status, usage = os.wait4(process.pid, 0)
    if bool(status) != fails:
        sys.exit("".join(said))
    return Timing(time.perf_counter() - started, to_round_1, usage.ru_maxrss / 2**20)


def ours(file, *changes, **expected):
    options = [word for change in changes for word in ("--set", change)]
    return timed("fedekd", "run", file, "--out", tempfile.mkdtemp(dir=file.parent), *options, **expected)


def script(file):
    return timed(sys.executable, HERE / "plain_tables.py", file)


def codes(folder, columns):
    """Columns of as many categories as one may have, of which a few are common, as diagnoses are."""
    rng, names = np.random.default_rng(0), [f"c{place}" for place in range(MAX_CATEGORIES)]
    shares = 1 / np.arange(10, 10 + len(names))
    drawn = rng.choice(len(names), (WIDE_ROWS, columns), p=shares / shares.sum())
    age = rng.normal(70, 10, WIDE_ROWS).round()
    odds = rng.normal(0, 0.7, len(names))[drawn].sum(1) + (age - 70) / 10 + rng.logistic(size=WIDE_ROWS)
    frame = pd.DataFrame(np.array(names)[drawn]).add_prefix("code").assign(age=age, outcome=1 * (odds > 1))
    folder.mkdir()
    for site in range(WIDE_SITES):
        frame[site::WIDE_SITES].to_csv(folder / f"s{site}.csv", index=False)
    lines = ['[task]\ntarget = "outcome"\nclasses = ["0", "1"]\nnumeric = ["age"]']
    lines += [f"categorical.code{column} = {json.dumps(names)}" for column in range(columns)]
    lines += [f'[sites.s{site}]\ndata = "s{site}.csv"' for site in range(WIDE_SITES)]
    (folder / "codes.toml").write_text("\n".join(lines))
    return folder / "codes.toml"


def rows():
    with tempfile.TemporaryDirectory() as temporary:
        scratch, data = Path(temporary), Path(os.environ.get("FEDEKD_DATA_DIR", EXAMPLE), "stroke")
        shutil.copytree(data if data.exists() else EXAMPLE / "data", scratch / "data")
        file = Path(shutil.copy(EXAMPLE / "stroke.toml", scratch))
        runs = in_turns(3, script=lambda: script(file), ours=lambda: ours(file, "folds=1"))
        plain, whole = ([run.seconds for run in own] for own in runs.values())
        yield ratio("A run on eight hospitals' tables / a scikit-learn script", whole, plain, target="2×")
        yield ratio("With five folds / that script", [ours(file).seconds], plain[-1:], target="4×")
        start = np.median([run.to_round_1 for run in runs["ours"]])
        yield Row("From the command to round 1", f"{start:.1f} s", target="5 s")

        most = MAX_ALL_CATEGORIES // MAX_CATEGORIES
        widest = ours(file := codes(scratch / "widest", most))
        row = ratio(f"The widest table, of {WIDE_ROWS:,} rows / the script", [widest.seconds], [script(file).seconds])
        yield row._replace(source=f"{row.source}, in {widest.gigabytes:.1f} GB a process")
        yield Row("Refusing a wider one", f"{ours(codes(scratch / 'wider', 20), fails=True).seconds:.1f} s")


if __name__ == "__main__":
    show(rows())
