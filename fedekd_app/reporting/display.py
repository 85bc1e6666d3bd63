"""How scores, Δs and verdicts are written for people."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedekd_app.config.goal import Goal
from fedekd_app.evaluation.intervals import HARMED, HELPED, SMALLEST_THAT_MATTERS, UNCLEAR, Interval, is_close
from fedekd_app.evaluation.metrics import METRICS, Metric
from fedekd_app.evaluation.results import GroupResult, SiteResult, Summary
from fedekd_app.storage.records import Diagnostics, PointRecord, figure

Judged = SiteResult | Summary | GroupResult
NEGLIGIBLE, STAYED_OUT = "no difference that matters", "stayed out"
_CLOSE_CALL = ", a close call"
_BUT = ", but harmed "
_NOISE_DECIMALS = 11  # beyond these there is only floating point's rounding

CALIBRATION = {"calibration_ratio": "observed ÷ expected", "calibration_slope": "calibration slope"}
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

    @property
    def smallest_that_matters(self) -> str:
        if self.metric.sign < 0:
            return f"{SMALLEST_THAT_MATTERS:.1%} of the {self.label} alone"
        return f"{SMALLEST_THAT_MATTERS * self.factor:g} {'points of' if self.metric.percent else 'in'} {self.label}"

    def number(self, value: float | None, sign: str = "") -> str:
        """A figure too small for the usual decimals gets as many as show it."""
        if value is None:
            return "–"
        shown, decimals = round(value * self.factor, _NOISE_DECIMALS), 2 if self.metric.percent else 3
        if 0 < abs(shown) < 10**-decimals:
            text = np.format_float_positional(shown, 2, fractional=False, sign=bool(sign))
        else:
            text = format(shown, f"{sign}z.{decimals}f")
        return text.replace("-", "−")

    def score(self, value: float | None) -> str:
        return self.number(value) + "%" * (value is not None and self.metric.percent)

    def change(self, alone: float | None, joined: float | None) -> str:
        return self.score(joined) if alone is None else f"{self.score(alone)} → {self.score(joined)}"

    def delta(self, value: float | None) -> str:
        return self.number(value, "+")

    def interval(self, ends: Sequence[float] | None) -> str:
        return f"{self.delta(ends[0])} to {self.delta(ends[1])}" if ends else "–"


def plain(value: float | None) -> str:
    return "–" if value is None else f"{value:z.2f}".replace("-", "−")


def word(verdict: str | None, negligible: bool, interval: Interval | None = None) -> str:
    """Given the `interval`, it says too where "helped" or "harmed" is close."""
    if negligible or not verdict:
        return NEGLIGIBLE if negligible else "–"
    return verdict + _CLOSE_CALL * (verdict != UNCLEAR and is_close(interval))


def answer(result: Judged) -> str:
    """Harm to a group is part of any verdict that would otherwise hide it."""
    if isinstance(result, SiteResult) and result.stayed_out:
        return STAYED_OUT
    if not isinstance(result, GroupResult) and (count := result.groups_harmed) and result.verdict != HARMED:
        return f"{word(result.verdict, result.negligible)}{_BUT}{count} group{'s' * (count > 1)}"
    return word(result.verdict, result.negligible, result.delta_interval)


def headline(said: str | None, whom: str) -> str:
    """A sentence, from an `answer`."""
    if said == STAYED_OUT:
        return f"{whom} stayed out: check its data"
    sentences = {
        HELPED: "Joining helped",
        HARMED: "Joining harmed",
        NEGLIGIBLE: f"Joining made {NEGLIGIBLE} to",
        UNCLEAR: "Can't tell whether joining helped",
    }
    said, _, groups = (said or "").partition(_BUT)
    verdict, close, _ = said.partition(_CLOSE_CALL)
    sentence = sentences.get(verdict, "With nothing to compare, there is no telling whether joining helped")
    harm = f", but it harmed {groups} of patients" * bool(groups)
    return f"{sentence} {whom}" + ", though it is a close call" * bool(close) + harm


def remark(result: Judged) -> str:
    """That a verdict is close, and what it would take to decide a "can't tell"."""
    if result.negligible or not result.verdict:
        return ""
    parts = ["A close call"] * is_close(result.delta_interval)
    if isinstance(result, GroupResult):
        return "".join(parts)
    if result.verdict == UNCLEAR:
        parts.append("Too few patients to tell")
    if result.patients_needed:
        parts[-1] += f": about {result.patients_needed:,} more test patients would settle it"
    return ". ".join(parts)


def worst(
    sites: Mapping[str, SiteResult], summary: Summary, show: Display
) -> list[tuple[str, str, SiteResult | GroupResult]]:
    """The worst site and the worst group, each with its name. It is empty unless there are both."""
    group = next((one for one in summary.groups if one.delta == summary.worst_group_delta is not None), None)
    joined = [name for name in summary.sites if not sites[name].stayed_out]
    deltas = {name: show.metric.sign * own for name in joined if (own := sites[name].delta) is not None}
    if not (group and deltas):
        return []
    name = min(deltas, key=deltas.__getitem__)
    return [("worst site", name, sites[name]), ("worst group", group.name, group)]


def on_groups(sites: Mapping[str, SiteResult], summary: Summary, *, declared: bool) -> Iterator[str]:
    """What the verdicts by group come to, in sentences."""
    if harmed := [group.name for group in summary.groups if group.verdict == HARMED]:
        yield f"Over all sites, joining harmed {' and '.join(harmed)}."
    if names := [name for name in summary.sites if sites[name].groups_harmed]:
        yield f"Joining harmed a group of patients at {', '.join(names)}. A site's own report says which."
    if declared and summary.avg_delta is not None and not summary.groups:
        yield "The groups were not combined: a secure sum needs every site, in the closing and in a round before it."


def discrimination_and_calibration(sites: Mapping[str, SiteResult]) -> list[list[str]]:
    """A table, which is empty unless some site has one of these figures."""

    def change(site: SiteResult, key: str) -> str:
        alone, joined = getattr(site, f"local_{key}"), getattr(site, key)
        return plain(joined) if alone is None else f"{plain(alone)} → {plain(joined)}"

    auroc, loss, results = Display.of("auroc"), Display.of("log-loss"), sites.values()
    columns = [
        [auroc.label, *(auroc.change(site.local_auroc, site.auroc) for site in results)],
        *([label, *(change(site, key) for site in results)] for key, label in CALIBRATION.items()),
        [loss.label, *(loss.change(site.local_log_loss, site.log_loss) for site in results)],
    ]
    kept = [column for column in columns if set(column[1:]) - {"–"}]
    return [list(row) for row in zip(["site", *sites], *kept, strict=True)] if kept else []


def with_interval(entry: Diagnostics, key: str) -> str:
    """One of a class's `DIAGNOSTICS`."""
    if (value := figure(entry, key)) is None:
        return "–"
    form = "{:.2f}" if key == "auroc" else "{:.0%}"
    ends = entry.get("intervals", {}).get(key)
    return form.format(value) + (f" ({form} to {form})".format(*ends) if ends else "")


def describe_point(point: PointRecord | None, exclusive: bool) -> str:
    if not point or (point["goal"] and not point["thresholds"]):
        return f"The model calls {'the likeliest class' if exclusive else 'each label that is likelier than not'}."
    cuts = ", and ".join(f"{name!r} above {entry['probability']:.3g}" for name, entry in point["thresholds"].items())
    cuts = cuts.replace(" above ", " above a probability of ", 1) or "a rare class sooner than the likeliest"
    aim = f"for {Goal(**point['goal'])}" if point["goal"] else "so that a rare class is found too"
    return f"The model calls {cuts}. That was chosen on {point['chosen_on']}, {aim}."


def describe_predictor(site: SiteResult) -> str:
    if site.kept_previous:
        return "the previous run's model"
    weights = sorted((site.predictor or {}).items(), key=lambda one: -one[1])
    parts = [f"{weight:.0%} {role}" for role, weight in weights if weight >= 0.005]
    parts += [f"fine-tuned for {site.fine_tuned_epochs} epoch(s)"] if site.fine_tuned_epochs else []
    return "; ".join(filter(None, ["fell back to the site alone" * site.fell_back, ", ".join(parts)]))
