"""What `fedekd init` and `fedekd check` cost on a large table, beside pandas' `read_csv` on the same file.

    python benchmarks/tables.py [ROWS [COLUMNS]]

The table is read clean, and as a laboratory would export it, with limits such as <60 in a tenth of its columns.
Each command runs in its own process, imports included. Fails if one takes over 5 times the CPU of `read_csv`.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fedekd_app

MOST_CPU = 5
REPEATS = 3

# Written by another process, because a child's peak memory starts from its parent's.
WRITE = """
import sys, numpy as np, pandas as pd
rows, columns, rng = int(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0)
values = rng.normal(100, 20, (rows, columns)).round(3)
values[rng.random(values.shape) < 0.02] = np.nan
frame = pd.DataFrame(values).add_prefix("x")
for name in frame.columns[::10] if sys.argv[3] == "with limits" else ():
    frame[name] = frame[name].astype(object).mask(frame[name] < 60, "<60")
frame.insert(0, "patient", [f"P{row // 2}" for row in range(rows)])
frame["ward"], frame["outcome"] = rng.choice(["east", "west"], rows), rng.choice(["well", "ill"], rows)
frame.to_csv("table.csv", index=False)
"""
FEDEKD = "from fedekd_app.cli.main import main; main()"
COMMANDS = {
    "read_csv": ["import pandas, warnings; warnings.simplefilter('ignore'); pandas.read_csv('table.csv')"],
    "fedekd init": [FEDEKD, "init", "table.csv", "--accept-guesses"],
    "fedekd check": [FEDEKD, "check", "experiment.toml"],
}


def cost(folder, code, *arguments):
    """CPU seconds and peak megabytes."""
    if "init" in arguments:
        Path(folder, "experiment.toml").unlink(missing_ok=True)
    with subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {code} {' '.join(arguments)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(rows="50000", columns="100"):
    compileall.compile_dir(Path(fedekd_app.__file__).parent, quiet=1)  # as installing it does
    ratios = []
    for table in ("clean", "with limits"):
        with tempfile.TemporaryDirectory() as folder:
            cost(folder, WRITE, rows, columns, table)
            costs = {name: min(cost(folder, *command) for _ in range(REPEATS)) for name, command in COMMANDS.items()}
        print(f"{int(rows):,} rows by {columns} columns, {table}")
        for name, (seconds, megabytes) in costs.items():
            ratios.append(seconds / costs["read_csv"][0])
            print(f"  {name:13} {seconds:5.1f} CPU-seconds {ratios[-1]:4.1f} times {megabytes:5.0f} MB")
    sys.exit(max(ratios) > MOST_CPU)


if __name__ == "__main__":
    main(*sys.argv[1:])
