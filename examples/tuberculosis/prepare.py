"""List each hospital's X-rays under a folder, with their labels, in data/: python prepare.py FOLDER"""

import csv
import re
import sys
from pathlib import Path

DATA = Path(__file__).parent / "data"
HOSPITALS = {"shenzhen": "CHNCXR", "montgomery": "MCUCXR"}

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).absolute()
    # The lung masks that come with the X-rays have the same names.
    images = [path for path in sorted(folder.rglob("*.png")) if "mask" not in str(path.relative_to(folder)).lower()]
    for hospital, prefix in HOSPITALS.items():
        own = {path.name: path for path in images if re.fullmatch(rf"{prefix}_\d+_[01]", path.stem)}
        if not own:
            sys.exit(f"{folder} holds no X-ray named like {prefix}_0001_0.png")
        DATA.mkdir(exist_ok=True)
        with (DATA / f"{hospital}.csv").open("w", newline="") as out:
            rows = ([path, "tuberculosis" if path.stem.endswith("1") else "normal"] for path in own.values())
            csv.writer(out).writerows([["image", "label"], *rows])
        print(f"data/{hospital}.csv: {len(own)} X-rays")
