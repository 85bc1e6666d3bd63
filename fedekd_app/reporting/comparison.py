"""A study's statistics over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedekd_app.config.identity import digest
from fedekd_app.config.settings import Settings
from fedekd_app.config.study import Cell, Manifest
from fedekd_app.evaluation.intervals import UNCLEAR, judgement
from fedekd_app.reporting.display import Display, word
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import Json

_NOTHING_TO_A_TWIN = (
    "method", "twin", "proxy.", "gate.", "plus.", "baseline.", "options.", "personalize.", "federation.", "model.proxy",
)  # fmt: skip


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
class Contender:
    """One method or variant on one data set at one α."""

    cells: list[Cell] = field(default_factory=list)
    #: By seed: the metrics of each completed cell.
    metrics: dict[int, Json] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    def estimate(self, key: str) -> Estimate | None:
        return Estimate.of(metrics[key] for metrics in self.metrics.values())

    def against(self, other: "Contender", key: str) -> Estimate | None:
        """The difference, paired by seed."""
        pairs = [(own[key], other.metrics[seed][key]) for seed, own in self.metrics.items() if seed in other.metrics]
        return Estimate.of(ours - theirs for ours, theirs in pairs if None not in (ours, theirs))

    @property
    def test_margin(self) -> float | None:
        """Half the width of one run's interval for the average Δ. Seeds reuse the test samples, so it stays."""
        margins = self.estimate("test_margin")
        return margins.mean if margins else None

    @property
    def luck(self) -> float | None:
        """The standard deviation of a site's Δ over seeds, where each seed tests the same patients."""
        runs = [metrics["deltas"] for metrics in self.metrics.values()]
        if (
            len(runs) < 2
            or not (settings := self.cells[0].settings).cross_validation
            or settings.partitioned
            or not all(runs)
        ):
            return None
        return fmean(stdev(deltas) for deltas in zip(*runs, strict=False))

    def verdict(self, show: Display) -> str:
        """On the average Δ, allowing for both the seeds and the test samples."""
        estimate, alone = self.estimate("avg_delta"), self.estimate("mean_local_score")
        if estimate is None or estimate.margin is None:
            return UNCLEAR
        margin = math.hypot(estimate.margin, self.test_margin or 0)
        return word(
            **judgement(show.metric, (estimate.mean - margin, estimate.mean + margin), alone.mean if alone else None)
        )


@dataclass
class Panel:
    """The contenders that are compared with one another."""

    dataset: str
    alpha: float | None
    show: Display
    contenders: dict[str, Contender] = field(default_factory=lambda: defaultdict(Contender))

    @property
    def title(self) -> str:
        return self.dataset + (f", α = {self.alpha:g}" if self.alpha else "")


def compare(study: Path, manifest: Manifest) -> list[Panel]:
    panels: dict[tuple[str, float | None], Panel] = {}
    for cell in manifest.cells:
        show = Display.of(cell.settings.task.metric)
        contender = panels.setdefault((cell.dataset, cell.alpha), Panel(cell.dataset, cell.alpha, show)).contenders[
            cell.arm
        ]
        contender.cells.append(cell)
        folder = RunFolder(manifest.cells_dir(study) / cell.key)
        if (folder.path / "result.json").exists():
            result = folder.result()
            if result["status"] == "completed":
                contender.metrics[cell.settings.seed] = _metrics(result)
            else:
                contender.failures[cell.settings.seed] = result["error"]
    for panel in panels.values():
        _compare_with_twins(panel)
    return list(panels.values())


def _compare_with_twins(panel: Panel) -> None:
    """With `twin = false`, which halves a cell's cost, a `local` cell of the same settings stands in for the twins."""
    finished = [
        (cell.settings, contender.metrics[cell.settings.seed])
        for contender in panel.contenders.values()
        for cell in contender.cells
        if cell.settings.seed in contender.metrics
    ]
    twins = {_twins_key(settings): own["private_scores"] for settings, own in finished if settings.method == "local"}
    sign = panel.show.metric.sign
    for settings, own in finished:
        twin = own["twin_scores"] if settings.twin else twins.get(_twins_key(settings), {})
        for model in ("private", "final"):
            if gains := [sign * (score - twin[name]) for name, score in own[f"{model}_scores"].items() if name in twin]:
                for key, gain in (("avg", fmean(gains)), ("worst", min(gains)), ("tail", np.quantile(gains, 0.1))):
                    own[f"{key}_{model}_delta"] = sign * float(gain)


def _twins_key(settings: Settings) -> str:
    decisive = {key: value for key, value in settings.identity().items() if not key.startswith(_NOTHING_TO_A_TWIN)}
    return digest([decisive, repr(settings.sites), repr(settings.source)])


def _mean_over(sites: Iterable[Json], key: str) -> float | None:
    values = [site[key] for site in sites if site["honest"] and site[key] is not None]
    return fmean(values) if values else None


def _metrics(result: Json) -> Json:
    """Time is the sites' CPU time on the method itself: cells share the machine, and the other arms don't count."""
    turns = [site for row in result["rounds"] for site in row["sites"].values()]
    seconds = [turn["cpu_seconds"] for turn in turns] + [
        site["closing_cpu_seconds"] for site in result["sites"].values()
    ]
    sent = sum(row["bytes_up"] for row in result["rounds"]) / len(result["rounds"])
    summary, sites = result["summary"], result["sites"].values()
    margins = [(high - low) / 2 for low, high in filter(None, (site["delta_interval"] for site in sites))]
    return {
        "worst_group_delta": None,
        **summary,
        **{f"mean_{key}": _mean_over(sites, key) for key in ("auroc", "log_loss")},
        "bytes_up": sent,
        "cpu_seconds": sum(seconds),
        "test_margin": summary["delta_interval"] and summary["delta_interval"][1] - summary["avg_delta"],
        "site_margin": fmean(margins) if margins else None,
        "deltas": [site["delta"] for site in sites if site["delta"] is not None],
        **{
            f"{model}_scores": {
                name: site[key] for name, site in result["sites"].items() if site["honest"] and site[key] is not None
            }
            for model, key in (("private", "private_score"), ("final", "score"), ("twin", "twin_score"))
        },
        **dict.fromkeys(f"{key}_final_delta" for key in ("avg", "worst", "tail")),
        "against_twin": any(site["baseline"] == "twin" for site in sites),
    }
