"""The table of docs/reference/speed.md: `make benchmark`. Give it a machine to itself."""

import subprocess
import sys
from pathlib import Path

PARTS = ("table_run", "reuse", "deployment", "speed", "learned_trust", "encoder")

if __name__ == "__main__":
    # Each has a process of its own, so that none inherits another's threads or memory.
    for place, part in enumerate(PARTS):
        table = subprocess.check_output([sys.executable, Path(__file__).with_name(f"{part}.py")], text=True)
        print(*table.splitlines()[2 * bool(place) :], sep="\n", flush=True)
