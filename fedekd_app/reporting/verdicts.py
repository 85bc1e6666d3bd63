"""What a Δ means, how it is written, and the summary over sites."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

HELPED, HARMED, UNCLEAR = "helped", "harmed", "can't tell"


@dataclass(frozen=True)
class Metric:
    """Either "accuracy", a fraction that is shown in percent and points; or "rmse", where lower is better."""

    name: str

    @property
    def sign(self) -> int:
        return 1 if self.name == "accuracy" else -1

    @property
    def factor(self) -> int:
        return 100 if self.name == "accuracy" else 1

    @property
    def label(self) -> str:
        return "accuracy" if self.name == "accuracy" else "RMSE"

    @property
    def delta_label(self) -> str:
        return "Δ (points)" if self.name == "accuracy" else "Δ (RMSE)"

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "–"
        small = 0 < abs(value) < 1e-4
        digits = ".2f" if self.name == "accuracy" else ".1e" if small else ".3f"
        return format(value * self.factor, sign + digits).replace("-", "−")

    def score(self, value: float | None) -> str:
        return self.number(value) + "%" * (value is not None and self.name == "accuracy")

    def other(self, name: str, value: float | None) -> str:
        """Any score, by its name: AUROC is not a percentage."""
        return f"{value:.3f}" if name == "auroc" and value is not None else self.score(value)

    def delta(self, value: float | None) -> str:
        return self.number(value, "+z")

    def interval(self, ends: Sequence[float] | None) -> str:
        return f"{self.delta(ends[0])} to {self.delta(ends[1])}" if ends else "–"

    def verdict(self, interval: Sequence[float] | None) -> str:
        gains = [self.sign * end for end in interval or [0.0]]
        return HELPED if min(gains) > 0 else HARMED if max(gains) < 0 else UNCLEAR


def describe_blend(weights: Mapping[str, float]) -> str:
    return ", ".join(f"{weights[role]:.0%} {role}" for role in ("private", "proxy", "twin") if role in weights)


def summarise(metric: Metric, sites: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Every site counts alike, except in `pooled_score`, where every test sample does."""
    scored = {name: site for name, site in sites.items() if site["score"] is not None}
    gains = [metric.sign * site["delta"] for site in scored.values() if site["delta"] is not None]

    def mean(key: str) -> float | None:
        values = [site[key] for site in scored.values() if site.get(key) is not None]
        return fmean(values) if values else None

    power = 1 if metric.name == "accuracy" else 2
    sizes = [site["n_test"] or 1 for site in scored.values()]
    pooled = math.pow(fmean([site["score"] ** power for site in scored.values()], sizes), 1 / power) if scored else None
    return {
        "sites": list(scored),
        "mean_score": mean("score"),
        "pooled_score": pooled,
        "mean_local_score": mean("local_score"),
        "mean_balanced_accuracy": mean("balanced_accuracy"),
        "mean_local_balanced_accuracy": mean("local_balanced_accuracy"),
        "avg_delta": mean("delta"),
        "avg_private_delta": mean("private_delta"),
        "worst_delta": metric.sign * min(gains) if gains else None,
        "tail_delta": metric.sign * float(np.quantile(gains, 0.1)) if gains else None,
        "harmed": sum(gain < 0 for gain in gains) if gains else None,
    }
