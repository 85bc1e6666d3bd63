"""100,000 rows by 200 columns over 20 sites, beside scikit-learn's cross-validated fit of the pooled rows."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SITES, ROWS, COLUMNS = 20, 5000, 200


def write(folder):
    rng, names = np.random.default_rng(0), [f"x{place}" for place in range(COLUMNS)]
    mixing, weights = rng.normal(size=(10, COLUMNS)), rng.normal(0, 0.05, COLUMNS)
    for site in range(SITES):
        values = (rng.normal(size=(ROWS, 10)) @ mixing / 2 + rng.normal(size=(ROWS, COLUMNS))).round(3)
        outcome = (values @ weights + rng.logistic(size=ROWS) > 1).astype(int)
        pd.DataFrame(values, columns=names).assign(y=outcome).to_csv(folder / f"s{site}.csv", index=False)
    task = f'[task]\ntarget = "y"\nclasses = ["0", "1"]\nmetric = "log-loss"\nnumeric = {json.dumps(names)}\n'
    sites = "".join(f's{site}.data = "s{site}.csv"\n' for site in range(SITES))
    (folder / "wide.toml").write_text(f"{task}[sites]\n{sites}")


def pooled_seconds(folder):
    started = time.process_time()
    rows = pd.concat(map(pd.read_csv, folder.glob("*.csv")))
    search = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000, l1_ratios=(0,), use_legacy_attributes=False)
    make_pipeline(StandardScaler(), search).fit(rows.drop(columns="y"), rows["y"])
    return time.process_time() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch))
        changes = [word for change in ("runtime.workers=1", *sys.argv[1:]) for word in ("--set", change)]
        subprocess.run(["fedekd", "run", "wide.toml", "--out", "out", *changes], cwd=folder, check=True)
        used, pooled = resource.getrusage(resource.RUSAGE_CHILDREN), pooled_seconds(folder)
    ours = used.ru_utime + used.ru_stime
    print(f"CPU seconds: {ours:.0f} for the whole run, and {pooled:.0f} pooled, which is {ours / pooled:.1f} times")
    print(f"peak memory, with the server and every site in one process: {used.ru_maxrss / 2**20:.2f} GB")
