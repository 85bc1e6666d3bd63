"""Turn the four UCI Heart Disease files into one CSV a hospital, under data/.

The files are read from FEDEKD_DATA_DIR/heart, and downloaded only where they are missing.
"""

import csv
import hashlib
import os
import sys
import urllib.request
from pathlib import Path

HERE = Path(__file__).parent
SOURCE = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
COLUMNS = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
]
HOSPITALS = {
    "cleveland": ("processed.cleveland.data", "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8"),
    "hungary": ("processed.hungarian.data", "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796"),
    "switzerland": ("processed.switzerland.data", "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314"),
    "long-beach": ("processed.va.data", "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f"),
}


def raw_records(file: str, sha256: str) -> list[list[str]]:
    path = Path(os.environ.get("FEDEKD_DATA_DIR") or HERE / "data") / "heart" / file
    try:
        content = path.read_bytes() if path.exists() else urllib.request.urlopen(SOURCE + file, timeout=60).read()
        if hashlib.sha256(content).hexdigest() != sha256:
            sys.exit(f"{path if path.exists() else SOURCE + file} does not have the SHA-256 {sha256}")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        sys.exit(f"could not get {file} ({error}). Fetch {SOURCE}{file} and put it in {path.parent}")
    return list(csv.reader(content.decode().split()))


def patient(record: list[str]) -> dict[str, str]:
    *measurements, vessels = record
    row = dict(zip(COLUMNS, measurements, strict=True))
    # A cholesterol or blood pressure of 0 was not measured.
    unmeasured = {column: "?" for column in ("chol", "trestbps") if row[column] == "0"}
    return row | unmeasured | {"diagnosis": "disease" if float(vessels) > 0 else "healthy"}


if __name__ == "__main__":
    (HERE / "data").mkdir(exist_ok=True)
    for hospital, source in HOSPITALS.items():
        patients = [patient(record) for record in raw_records(*source)]
        with (HERE / "data" / f"{hospital}.csv").open("w", newline="") as out:
            writer = csv.DictWriter(out, [*COLUMNS, "diagnosis"])
            writer.writeheader()
            writer.writerows(patients)
        print(f"data/{hospital}.csv: {len(patients)} patients")
