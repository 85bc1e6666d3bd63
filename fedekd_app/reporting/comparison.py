"""A study's statistics over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from fedekd_app.config.study import Cell, Manifest
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.results import Json
from fedekd_app.reporting.verdicts import Metric


class Estimate(NamedTuple):
    mean: float
    #: Half the width of the 95% t interval, or None from a single seed.
    margin: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Estimate | None":
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(known[0], None) if known else None
        return cls(fmean(known), float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / math.sqrt(len(known)))


@dataclass
class Arm:
    """One method or variant on one data set at one α."""

    cells: list[Cell] = field(default_factory=list)
    #: By seed: the figures of each completed cell.
    figures: dict[int, Json] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    def estimate(self, key: str) -> Estimate | None:
        return Estimate.of(figures[key] for figures in self.figures.values())

    def against(self, other: "Arm", key: str) -> Estimate | None:
        """The difference, paired by seed."""
        pairs = [(own[key], other.figures[seed][key]) for seed, own in self.figures.items() if seed in other.figures]
        return Estimate.of(ours - theirs for ours, theirs in pairs if None not in (ours, theirs))


@dataclass
class Panel:
    """The arms that are compared with one another."""

    dataset: str
    alpha: float | None
    metric: Metric
    arms: dict[str, Arm] = field(default_factory=lambda: defaultdict(Arm))

    @property
    def title(self) -> str:
        return self.dataset + (f", α = {self.alpha:g}" if self.alpha else "")


def compare(study: Path, manifest: Manifest) -> list[Panel]:
    panels: dict[tuple[str, float | None], Panel] = {}
    for cell in manifest.cells:
        metric = Metric("rmse" if cell.settings.task.regression else "accuracy")
        arm = panels.setdefault((cell.dataset, cell.alpha), Panel(cell.dataset, cell.alpha, metric)).arms[cell.arm]
        arm.cells.append(cell)
        folder = RunFolder(manifest.cells_dir(study) / cell.key)
        if (folder.path / "result.json").exists():
            result = folder.result()
            if result["status"] == "completed":
                arm.figures[cell.settings.seed] = _figures(result)
            else:
                arm.failures[cell.settings.seed] = result["error"]
    return list(panels.values())


def _figures(result: Json) -> Json:
    """Time is the sites' CPU time on the method itself: cells share the machine, and most borrow their twins."""
    turns = [site for row in result["rounds"] for site in row["sites"].values()]
    seconds = [turn["cpu_seconds"] for turn in turns] + [
        site["closing_cpu_seconds"] for site in result["sites"].values()
    ]
    sent = sum(row["bytes_up"] for row in result["rounds"]) / len(result["rounds"])
    return {**result["summary"], "bytes_up": sent, "cpu_seconds": sum(seconds)}
