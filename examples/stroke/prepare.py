"""Turn the International Stroke Trial's database into one CSV a hospital, under data/. Usage: prepare.py FILE."""

import sys
import tomllib
from pathlib import Path

import pandas as pd

HERE = Path(__file__).parent
#: The eight of stroke.toml, and four more for the benchmarks.
HOSPITALS = (1, 2, 4, 6, 10, 39, 73, 134, 11, 48, 72, 74)
#: OCCODE, at six months: dead, dependent, not recovered, recovered. Any other code is unknown.
OUTCOMES = {"1": "poor", "2": "poor", "3": "good", "4": "good"}

if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("give the path of IST_corrected.csv")
    task = tomllib.loads((HERE / "stroke.toml").read_text())["task"]
    trial = pd.read_csv(sys.argv[1], dtype=str, encoding="latin-1")
    trial = trial.assign(outcome=trial["OCCODE"].map(OUTCOMES)).dropna(subset="outcome")
    (HERE / "data").mkdir(exist_ok=True)
    for number in HOSPITALS:
        patients = trial.loc[trial["HOSPNUM"] == str(number), [*task["numeric"], *task["categorical"], "outcome"]]
        patients.to_csv(HERE / "data" / f"h{number}.csv", index=False)
        print(f"data/h{number}.csv: {len(patients)} patients")
