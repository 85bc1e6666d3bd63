"""The result that a run ends with, as stored and as printed."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import TypeVar, cast

from pydantic import JsonValue

from fedekd_app import __version__
from fedekd_app.config.defaults import migrated
from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.evaluation.intervals import UNCLEAR, is_negligible
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.results import GroupResult, SiteResult, Summary
from fedekd_app.reporting.display import Display, answer, headline, on_groups, remark, worst
from fedekd_app.storage.files import RESULT_VERSION, read_versioned
from fedekd_app.storage.records import Figures, RoundRow, RunRecord

_Judged = TypeVar("_Judged", SiteResult, Summary)


def build_result(
    settings: Settings,
    experiment: str,
    introductions: Mapping[str, Mapping[str, JsonValue]],
    closed: Mapping[str, Figures],
    rounds: list[RoundRow],
    error: str | None,
    stayed_out: int = 0,
    groups: Sequence[GroupResult] = (),
) -> RunRecord:
    metric = METRICS[settings.task.metric]
    sites = {
        name: SiteResult.of(
            metric, {**introductions[name], **closed[name]}, honest=name not in settings.stress.misbehaving
        )
        for name in sorted(closed)
    }
    summary = Summary.of(metric, sites, groups, independent=not settings.shared_test_set)
    packages = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {
        "format_version": RESULT_VERSION,
        "status": "failed" if error else "completed",
        "error": error,
        "experiment": experiment,
        "config": settings.without_own_columns().model_dump(mode="json"),
        "versions": {"fedekd": __version__, "python": platform.python_version(), **packages},
        "metric": metric.name,
        "absent": [name for name in settings.site_names if name not in closed],
        "stayed_out": stayed_out,
        "sites": _stored(sites),
        "summary": summary.model_dump(mode="json"),
        "rounds": rounds,
    }


def _stored(sites: Mapping[str, SiteResult]) -> dict[str, dict[str, object]]:
    """A site that has no blend has no such key, rather than a null."""
    return {
        name: site.model_dump(mode="json", exclude=None if site.predictor else {"predictor"})
        for name, site in sites.items()
    }


def read_result(path: Path) -> RunRecord:
    """One of format version 1 compared each site with its twin, and called any Δ on the wrong side "harmed"."""
    result = cast(RunRecord, read_versioned(path, RESULT_VERSION))
    if result["format_version"] > 1:
        return result
    metric, sites = METRICS[result["metric"]], {}
    for name, site in result["sites"].items():
        local = site["local_score"]
        added = {"baseline": None if local is None else "twin", "twin_score": local}
        sites[name] = SiteResult.model_validate(
            site | added | {metric.key: site["score"], f"local_{metric.key}": local}
        )
    summary = Summary.of(metric, sites).model_dump(mode="json")
    return {**result, "config": migrated(result["config"]), "sites": _stored(sites), "summary": summary}


def typed(result: RunRecord) -> tuple[dict[str, SiteResult], Summary]:
    """Release 0.2 judged a Δ by its sign alone, so its size is judged here."""

    def sized(one: _Judged, alone: float | None) -> _Judged:
        negligible = result["format_version"] > 1 and is_negligible(
            METRICS[result["metric"]], one.delta_interval, alone
        )
        changes = {"verdict": UNCLEAR, "negligible": True, "patients_needed": None}
        return one.model_copy(update=changes) if negligible else one

    sites = {name: SiteResult.model_validate(site) for name, site in result["sites"].items()}
    summary = Summary.model_validate(result["summary"])
    return {name: sized(site, site.local_score) for name, site in sites.items()}, sized(
        summary, summary.mean_local_score
    )


def describe_round(row: RoundRow, settings: Plan) -> str:
    show = Display.of(settings.task.metric)
    parts = [f"round {row['round']}/{settings.rounds}", f"{row['seconds']:.1f} s", f"{len(row['sites'])} site(s)"]
    parts[2:] = ["lost"] if row.get("lost") else parts[2:]
    for label, key in ((f"validation {show.label}", "val-score"), ("alone", "val-local-score")):
        if values := [site[key] for site in row["sites"].values() if key in site]:
            parts.append(f"{label} {show.score(fmean(values))}")
    return "  ".join(parts)


def describe_result(result: RunRecord) -> str:
    show, (sites, summary) = Display.of(result["metric"]), typed(result)
    stayed_out = describe_stayed_out(result.get("stayed_out"), means=not withheld(sites))
    if withheld(sites):
        return "\n".join(filter(None, [stayed_out, describe_privacy(result)]))
    rows = [["site", "train", show.label, "alone", show.delta_label, "95% interval", "joining"]]
    for name, site in sites.items():
        scores = [show.score(site.score), show.score(site.local_score), show.delta(site.delta)]
        rows.append([name, str(site.n_train), *scores, show.interval(site.delta_interval), answer(site)])
    means = [show.score(summary.mean_score), show.score(summary.mean_local_score), show.delta(summary.avg_delta)]
    lines = [aligned([*rows, ["site mean", "", *means, show.interval(summary.delta_interval), answer(summary)]])]
    if summary.verdict:
        lines.append(headline(answer(summary), "the sites on average"))
    if summary.verdict == UNCLEAR and not summary.negligible:
        lines[-1] += f". {remark(summary)}"
    if worsts := worst(sites, summary, show):
        rows = [
            [f"{what}: {name}", show.delta(one.delta), show.interval(one.delta_interval), answer(one)]
            for what, name, one in worsts
        ]
        lines.append(aligned(rows))
    elif summary.groups:
        lines.append("No group has enough test patients to be shown.")
    lines += on_groups(sites, summary, declared="groups" in result["config"]["task"])
    if again := {name: site for name, site in sites.items() if site.previous_score is not None}:
        rows = [["site", "previous", "new", "keeps"]]
        for name, site in again.items():
            kept = "the previous model" if site.kept_previous else "the new model"
            new = "see its report" if site.kept_previous else show.score(site.score)  # only the kept one's is sent
            rows.append([name, show.score(site.previous_score), new, kept])
        lines += ["Against the earlier run, on the same test patients. Validation data chose:", aligned(rows)]
    if any(site.baseline == "twin" for site in sites.values()):
        lines.append("Sites that finished under release 0.1 are compared with their plain twin, not with an alone arm")
    return "\n".join(filter(None, [*lines, stayed_out, describe_privacy(result)]))


def describe_stayed_out(count: int | None, *, means: bool = False) -> str:
    cause = "its data differ grossly from most sites', as by a mistake. Such a site's own log and report name the cause"
    counted = " It counts in the sites' means, with a Δ of 0." * means
    return f"{count} site(s) stayed out of every sum, each because {cause}.{counted}" if count else ""


def withheld(sites: Mapping[str, SiteResult]) -> bool:
    return any(site.n_train is None for site in sites.values())


def describe_privacy(result: RunRecord) -> str:
    privacy, sites = result["config"].get("privacy", {}), typed(result)[0]
    besides = "" if withheld(sites) else " It also saw each site's own counts, losses and scores."
    summed = privacy.get("secure-sum") and result["rounds"]
    sentences = [f"The coordinator saw the sites' updates only as sums.{besides}"] if summed else []
    if spent := [site.epsilon for site in sites.values() if site.epsilon is not None]:
        sentences.append(f"No site spent more than ε = {max(spent):.3g}, at δ = {privacy['delta']:g}.")
        sentences.append(
            "Each site's counts, scores and verdict stay at the site."
            if withheld(sites)
            else "These exact counts and scores are outside that guarantee: only a simulation shows them."
        )
    elif withheld(sites):
        sentences.append("Each site's counts, scores and verdict stay at the site: they would show who stayed out.")
    return " ".join(sentences)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
