"""How scores, Δs and verdicts are written for people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedekd_app.config.goal import Goal
from fedekd_app.evaluation.intervals import HARMED, HELPED, UNCLEAR
from fedekd_app.evaluation.metrics import METRICS, Metric
from fedekd_app.evaluation.results import SiteResult, Summary

DIAGNOSTICS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "auroc": "AUROC",
}


@dataclass(frozen=True)
class Display:
    metric: Metric

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(METRICS[name])

    @property
    def factor(self) -> int:
        return 100 if self.metric.percent else 1

    @property
    def label(self) -> str:
        return self.metric.label

    @property
    def delta_label(self) -> str:
        return "Δ (points)" if self.metric.percent else f"Δ ({self.label})"

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "–"
        digits = ".2f" if self.metric.percent else ".1e" if 0 < abs(value) < 1e-4 else ".3f"
        return format(value * self.factor, sign + digits).replace("-", "−")

    def score(self, value: float | None) -> str:
        return self.number(value) + "%" * (value is not None and self.metric.percent)

    def change(self, alone: float | None, joined: float | None) -> str:
        return self.score(joined) if alone is None else f"{self.score(alone)} → {self.score(joined)}"

    def delta(self, value: float | None) -> str:
        return self.number(value, "+z")

    def interval(self, ends: Sequence[float] | None) -> str:
        return f"{self.delta(ends[0])} to {self.delta(ends[1])}" if ends else "–"


def headline(verdict: str | None, whom: str) -> str:
    sentences: dict[str | None, str] = {
        HELPED: "Joining helped",
        HARMED: "Joining harmed",
        UNCLEAR: "Can't tell whether joining helped",
        None: "With nothing to compare, there is no telling whether joining helped",
    }
    return f"{sentences[verdict]} {whom}"


def to_settle(result: SiteResult | Summary) -> str:
    """What it would take to decide a "can't tell"."""
    if result.verdict != UNCLEAR or (isinstance(result, SiteResult) and result.difference is None):
        return ""
    if result.patients_needed:
        return f"about {result.patients_needed:,} more test patients would settle it"
    return "no difference worth testing for"


def with_interval(entry: Mapping[str, Any], key: str) -> str:
    """One of a class's `DIAGNOSTICS`."""
    if entry.get(key) is None:
        return "–"
    form = "{:.2f}" if key == "auroc" else "{:.0%}"
    ends = entry.get("intervals", {}).get(key)
    return form.format(entry[key]) + (f" ({form} to {form})".format(*ends) if ends else "")


def describe_point(point: Mapping[str, Any] | None, multi_label: bool) -> str:
    if not point or (point["goal"] and not point["thresholds"]):
        return f"The model calls {'each label that is likelier than not' if multi_label else 'the likeliest class'}."
    cuts = ", and ".join(f"{name!r} above {entry['probability']:.3g}" for name, entry in point["thresholds"].items())
    cuts = cuts.replace(" above ", " above a probability of ", 1) or "a rare class sooner than the likeliest"
    aim = f"for {Goal(**point['goal'])}" if point["goal"] else "so that a rare class is found too"
    return f"The model calls {cuts}. That was chosen on {point['chosen_on']}, {aim}."


def describe_predictor(site: SiteResult) -> str:
    if site.kept_previous:
        return "the previous run's model"
    weights = {role: weight for role, weight in (site.predictor or {}).items() if weight >= 0.005}
    parts = [f"{weights[role]:.0%} {role}" for role in ("private", "proxy", "linear", "twin") if role in weights]
    parts += [f"fine-tuned for {site.fine_tuned_epochs} epoch(s)"] if site.fine_tuned_epochs else []
    return "; ".join(filter(None, ["fell back to the site alone" * site.fell_back, ", ".join(parts)]))
