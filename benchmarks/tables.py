"""What `fedekd check` costs on a large table, beside pandas' `read_csv` on the same file.

    python benchmarks/tables.py [ROWS [COLUMNS]]

Each runs in its own process, imports included. Fails if the check takes over 5 times the CPU or 3 times the memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_CPU, MOST_MEMORY = 5, 3
REPEATS = 3

# Written by another process, because a child's peak memory starts from its parent's.
WRITE = """
import sys, numpy as np, pandas as pd
rows, columns, rng = int(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0)
values = rng.normal(100, 20, (rows, columns)).round(3)
values[rng.random(values.shape) < 0.02] = np.nan
frame = pd.DataFrame(values).add_prefix("x")
frame.insert(0, "patient", [f"P{row // 2}" for row in range(rows)])
frame["ward"], frame["outcome"] = rng.choice(["east", "west"], rows), rng.choice(["well", "ill"], rows)
frame.to_csv("table.csv", index=False)
"""
SETTINGS = """
[task]
classes = ["well", "ill"]
target = "outcome"
numeric = {numeric}
categorical = {{ ward = ["east", "west"] }}

[sites.a]
data = "table.csv"
"""


def cost(folder, code, *arguments):
    """CPU seconds and peak megabytes."""
    with subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {code}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(rows="200000", columns="100"):
    with tempfile.TemporaryDirectory() as folder:
        cost(folder, WRITE, rows, columns)
        numeric = json.dumps([f"x{column}" for column in range(int(columns))])
        Path(folder, "experiment.toml").write_text(SETTINGS.format(numeric=numeric))
        commands = {
            "read_csv": ["import pandas; pandas.read_csv('table.csv')"],
            "fedekd check": ["from fedekd_app.cli.main import main; main()", "check", "experiment.toml"],
        }
        costs = {name: min(cost(folder, *command) for _ in range(REPEATS)) for name, command in commands.items()}
    for name, (seconds, megabytes) in costs.items():
        print(f"{name:13} {seconds:5.1f} CPU-seconds {megabytes:5.0f} MB")
    cpu, memory = (ours / theirs for theirs, ours in zip(*costs.values(), strict=True))
    print(f"{int(rows):,} rows by {columns} columns: {cpu:.1f} times the CPU, {memory:.1f} times the memory")
    sys.exit(cpu > MOST_CPU or memory > MOST_MEMORY)


if __name__ == "__main__":
    main(*sys.argv[1:])
