"""Turn the PhysioNet 2019 stays into twenty sites' tables, under data/. Usage: prepare.py FOLDER.

FOLDER holds training_setA and training_setB. Each hospital system's stays are dealt to ten sites at random.
"""

import io
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

HOURS, SITES_A_SYSTEM = 12, 10
VITALS = ["HR", "O2Sat", "Temp", "SBP", "MAP", "DBP", "Resp"]


def first_hours(folder: Path) -> pd.DataFrame:
    """Of each stay that lasts longer, with whether sepsis ever came."""
    lines = []
    for file in sorted(folder.glob("*.psv")):
        header, *hours = file.read_text().splitlines()
        if len(hours) > HOURS:
            lines += [f"{file.stem}|{hours[-1][-1]}|{hour}" for hour in islice(hours, HOURS)]
    return pd.read_csv(io.StringIO("\n".join([f"stay|sepsis|{header}", *lines])), sep="|")


def one_row_a_stay(hours: pd.DataFrame) -> pd.DataFrame:
    stays = hours.groupby("stay")
    extremes = [stays[VITALS].agg(end).add_suffix(f"_{end}") for end in ("min", "max")]
    table = pd.concat([stays.last(), *extremes], axis=1)
    return table[stays["SepsisLabel"].max() == 0].drop(columns=["SepsisLabel", "ICULOS"])


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "training_setA").is_dir():
        sys.exit("give the folder that holds training_setA and training_setB")
    (out := Path(__file__).parent / "data").mkdir(exist_ok=True)
    for system in "AB":
        table = one_row_a_stay(first_hours(Path(sys.argv[1], f"training_set{system}")))
        for number, site in table.groupby(np.random.default_rng(0).permutation(len(table)) % SITES_A_SYSTEM):
            site.to_csv(out / f"{system.lower()}{number}.csv", index=False)
        print(f"system {system}: {len(table):,} stays, of which {table['sepsis'].sum():,} develop sepsis")
