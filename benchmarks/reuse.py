"""What a study saves by keeping its workers, data and alone arms between cells."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from ratios import Row, ratio, show
from table_run import timed

ROUNDS, CELLS = 2, 4
STUDY = f'datasets.digits.base = "digits"\nsettings.rounds = {ROUNDS}\n'


def study(grid: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "study.toml")).write_text(f"{grid}\n{STUDY}")
        return timed("fedekd", "study", file, "--out", Path(scratch, "out")).seconds


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as out:
        single = timed("fedekd", "run", "digits", "--set", f"rounds={ROUNDS}", "--out", out).seconds
    apart = study(f'seeds = {[*range(CELLS)]}\nmethods = ["fedekd-plus"]')
    # A site that sends noise changes nothing for a site that is alone.
    sharing = study(f"seeds = [0]\nsweeps = [{{ stress.noise-proxy = {[f'site-{n}' for n in range(CELLS)]} }}]")
    yield ratio(f"A study of {CELLS} seeds / {CELLS} times one run", [apart], [CELLS * single])
    yield ratio(f"A study of {CELLS} cells that share their alone arms / that study", [sharing], [apart])


if __name__ == "__main__":
    show(rows())
