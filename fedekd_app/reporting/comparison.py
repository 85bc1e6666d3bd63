"""A study's statistics over seeds."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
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
from fedekd_app.evaluation.results import SiteResult, Summary
from fedekd_app.reporting.display import Display, word
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import typed
from fedekd_app.storage.records import RoundRow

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
    metrics: dict[int, dict[str, float | None]] = field(default_factory=dict)
    sites: dict[int, dict[str, SiteResult]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    def estimate(self, key: str) -> Estimate | None:
        return Estimate.of(metrics[key] for metrics in self.metrics.values())

    def against(self, other: "Contender", key: str) -> Estimate | None:
        """The difference, paired by seed."""
        pairs = [(own[key], other.metrics[seed][key]) for seed, own in self.metrics.items() if seed in other.metrics]
        return Estimate.of(ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None)

    @property
    def test_margin(self) -> float | None:
        """Half the width of one run's interval for the average Δ. Seeds reuse the test samples, so it stays."""
        margins = self.estimate("test_margin")
        return margins.mean if margins else None

    @property
    def luck(self) -> float | None:
        """The standard deviation of a site's Δ over seeds, where each seed tests the same patients."""
        runs = [[site.delta for site in own.values() if site.delta is not None] for own in self.sites.values()]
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

    @property
    def has_alone_arms(self) -> bool:
        return any(cell.settings.twin for contender in self.contenders.values() for cell in contender.cells)

    def delta(self, summary: str) -> str:
        """The key of its `avg` or `worst` Δ. With no alone arms that is the paper's: the own model less the twin."""
        return f"{summary}_delta" if self.has_alone_arms else f"{summary}_private_delta"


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
                sites, summary = typed(result)
                contender.sites[cell.settings.seed] = sites
                contender.metrics[cell.settings.seed] = _metrics(sites, summary, result["rounds"])
            else:
                contender.failures[cell.settings.seed] = result["error"] or ""
    for panel in panels.values():
        _compare_with_twins(panel)
    return list(panels.values())


def _compare_with_twins(panel: Panel) -> None:
    """With `twin = false`, which halves a cell's cost, a `local` cell of the same settings stands in for the twins."""
    finished = [
        (cell.settings, contender.sites[cell.settings.seed], contender.metrics[cell.settings.seed])
        for contender in panel.contenders.values()
        for cell in contender.cells
        if cell.settings.seed in contender.metrics
    ]
    twins = {
        _twins_key(settings): _known(sites, "private_score")
        for settings, sites, _ in finished
        if settings.method == "local"
    }
    sign = panel.show.metric.sign
    for settings, sites, own in finished:
        twin = _known(sites, "twin_score") if settings.twin else twins.get(_twins_key(settings), {})
        for model, scores in (("private", _known(sites, "private_score")), ("final", _known(sites, "score"))):
            if gains := [sign * (score - twin[name]) for name, score in scores.items() if name in twin]:
                for key, gain in (("avg", fmean(gains)), ("worst", min(gains)), ("tail", np.quantile(gains, 0.1))):
                    own[f"{key}_{model}_delta"] = sign * float(gain)


def _twins_key(settings: Settings) -> str:
    decisive = {key: value for key, value in settings.identity().items() if not key.startswith(_NOTHING_TO_A_TWIN)}
    return digest([decisive, repr(settings.sites), repr(settings.source)])


def _known(sites: Mapping[str, SiteResult], key: str) -> dict[str, float]:
    return {name: value for name, site in sites.items() if site.honest and (value := getattr(site, key)) is not None}


def _metrics(sites: Mapping[str, SiteResult], summary: Summary, rounds: list[RoundRow]) -> dict[str, float | None]:
    """Time is the sites' CPU time on the method itself: cells share the machine, and the other arms don't count."""

    def mean(values: Collection[float]) -> float | None:
        return fmean(values) if values else None

    seconds = [turn["cpu_seconds"] for row in rounds for turn in row["sites"].values()]
    margins = [(high - low) / 2 for low, high in filter(None, (site.delta_interval for site in sites.values()))]
    return {
        **{key: value for key, value in summary if isinstance(value, int | float | None)},
        **{f"mean_{key}": mean(_known(sites, key).values()) for key in ("auroc", "log_loss")},
        **dict.fromkeys(f"{key}_final_delta" for key in ("avg", "worst", "tail")),
        "bytes_up": fmean(row["bytes_up"] for row in rounds),
        "cpu_seconds": sum(seconds) + sum(site.closing_cpu_seconds or 0 for site in sites.values()),
        "test_margin": (ends[1] - ends[0]) / 2 if (ends := summary.delta_interval) else None,
        "site_margin": mean(margins),
    }
