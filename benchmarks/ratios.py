"""A row of the speed table. A shared machine drifts, so rivals take turns, and a result is a ratio."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Row(NamedTuple):
    measure: str
    result: str
    #: The figures behind the result.
    source: str = ""
    target: str = ""


def in_turns(repeats: int, **runs: Callable[[], T]) -> dict[str, list[T]]:
    turns = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: [turn[name] for turn in turns] for name in runs}


def ratio(measure: str, above: list[float], below: list[float], unit: str = "s", target: str = "") -> Row:
    """The median of the ratios within each turn, with their range."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    source = f"{median(above):.3g} {unit} / {median(below):.3g} {unit}"
    return Row(measure, f"{median(ratios):.2f}×{spread}", source, target)


def show(rows: Iterable[Row]) -> None:
    print("| Measure | Result | Target | From |\n|---|--:|--:|--:|")
    for row in rows:
        print(f"| {row.measure} | {row.result} | {row.target} | {row.source} |", flush=True)
