"""What installing FedeKD adds to an environment that has Flower and torch, going by the packages installed here.

python benchmarks/footprint.py [PYPROJECT.toml]
"""

import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LEAN = ["filelock", "platformdirs", "pydantic", "safetensors"]


def closure(requirements: Iterable[str]) -> set[str]:
    todo, seen = list(map(Requirement, requirements)), set()
    while todo:
        wanted = todo.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, distribution(wanted.name).requires or [])
                todo += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def megabytes(name: str) -> float:
    files = (Path(file.locate()) for file in distribution(name).files or [])
    return sum(file.stat().st_size for file in files if file.exists()) / 1e6


def main(pyproject: Path) -> None:
    declared = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    print("| Install | Beside | Other packages added | MB | The largest |\n|---|---|---|---|---|")
    for label, wanted in (("plain", declared), ("lean", LEAN)):
        for host in (["flwr", "torch"], ["flwr[simulation]", "torch", "torchvision"]):
            sizes = {name: megabytes(name) for name in closure(wanted) - closure(host)}
            largest = ", ".join(f"{name} {sizes[name]:.0f}" for name in sorted(sizes, key=sizes.get, reverse=True)[:5])
            print(f"| {label} | {', '.join(host)} | {len(sizes)} | {sum(sizes.values()):.0f} | {largest} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "pyproject.toml")
