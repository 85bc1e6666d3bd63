"""A run's report.html, from its result.json alone."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from fedekd_app.config.settings import flatten
from fedekd_app.reporting.figures import Chart, Charts, Line
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.page import write_page
from fedekd_app.reporting.results import Json
from fedekd_app.reporting.verdicts import HARMED, HELPED, UNCLEAR, Metric, describe_blend

_MOST_CURVES = 12
_MOST_CHARTED_SITES = 50

_BODY = """
<div class="kicker">{{ title }}</div><h1>{{ headline }}</h1>
{% if result.error %}<p class="alert">{{ result.error }}</p>
{% elif result.absent %}<p class="alert">No final model yet at {{ result.absent | join(", ") }}.</p>{% endif %}
{% if result.sites %}{% set summary = result.summary %}
<p>The sites' mean {{ metric.label }} is <b>{{ metric.score(summary.mean_score) }}</b>
{%- if summary.avg_delta is not none %}, against {{ metric.score(summary.mean_local_score) }} alone. Their average
Δ is <b>{{ metric.delta(summary.avg_delta) }}{{ " points" if metric.sign > 0 }}</b>, and the worst is
{{ metric.delta(summary.worst_delta) }}{% endif %}.{% if metric.sign < 0 %} A lower RMSE is better.{% endif %}
{% if misbehaving %}These figures leave out {{ misbehaving | join(" and ") }}, made to misbehave.{% endif %}</p>
{{ parts.answers(result.sites, metric) }}
<h2>The final models</h2>
<p class="note">Each arrow goes from the site alone to its final predictor.
Over all test samples together, rather than by site, {{ metric.label }} is {{ metric.score(summary.pooled_score) }}.</p>
{{ parts.table(models) }}{% endif %}
{% if curves %}<h2>Learning</h2>
<p class="note">The private model and its twin on each site's validation samples. Few samples make noisy lines.</p>
{{ parts.gallery(curves) }}{% endif %}
{% if mix %}<h2>Who holds what</h2><p class="note">Training samples by class, at the sites that share their counts.</p>
{{ parts.heat("site", result.config.task.classes, mix) }}{% endif %}
{% if result.rounds %}<h2>Gate, traffic and time</h2>
<p>In {{ result.rounds | length }} round(s), which took
{{ "%.1f" % (result.rounds | sum("seconds")) }} s, the sites sent
{{ result.rounds | sum("bytes_up") | filesizeformat }} and received
{{ result.rounds | sum("bytes_down") | filesizeformat }}.</p>
{{ parts.gallery(costs) }}{% endif %}
{% if left_out[1:] %}<h3>Replies left out</h3>{{ parts.table(left_out, "words") }}{% endif %}
<h2>Settings</h2><details><summary>Every setting, and the versions</summary>
{{ parts.table(settings, "words") }}</details>
"""


def write_run_report(path: Path) -> None:
    result = RunFolder(path).result()
    config, sites, metric, charts = (
        result["config"],
        result["sites"],
        Metric(result["metric"]),
        Charts(path / "figures"),
    )
    if 0 < len(sites) <= _MOST_CHARTED_SITES and result["summary"]["avg_delta"] is not None:
        charts.deltas(metric, sites)
    about = [config["method"], config["data"]["name"] or "the sites' own data", f"{config['rounds']} rounds"]
    recorded = flatten(config | {"versions": result["versions"]})
    write_page(
        path / "report.html",
        _BODY,
        title=" · ".join([*about, f"seed {config['seed']}"]),
        headline=_headline(result),
        result=result,
        metric=metric,
        misbehaving=[name for name, site in sites.items() if not site["honest"]],
        models=_models(metric, sites),
        curves=_curves(charts, metric, result),
        mix=[(name, site["class_counts"]) for name, site in sites.items() if site["class_counts"]],
        costs=_costs(charts, result["rounds"]) if result["rounds"] else [],
        left_out=[
            ["round", "site", ""],
            *([row["round"], *why] for row in result["rounds"] for why in row["left_out"].items()),
        ],
        settings=[["setting", ""], *([key, json.dumps(value, ensure_ascii=False)] for key, value in recorded)],
    )


def _headline(result: Json) -> str:
    if result["status"] != "completed":
        return "This run did not finish"
    counts, total = Counter(site["verdict"] for site in result["sites"].values()), len(result["sites"])
    if counts[None]:
        return "Without the local twin, there is no telling whether joining helped"
    if total == 1:
        return (
            "Can't tell whether joining helped the one site"
            if counts[UNCLEAR]
            else f"Joining {next(iter(counts))} the one site"
        )
    if counts[UNCLEAR] == total:
        return f"Can't tell whether joining helped, at any of the {total} sites"
    unclear = f"; can't tell at {counts[UNCLEAR]}" if counts[UNCLEAR] else ""
    return f"Joining helped {counts[HELPED] or 'none'} of {total} sites and harmed {counts[HARMED] or 'none'}{unclear}"


def _models(metric: Metric, sites: dict[str, Json]) -> list[list[Any]]:
    others = {"mae": "MAE"} if metric.name == "rmse" else {"balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
    blended = any("predictor" in site for site in sites.values())

    def row(name: str, site: Json) -> list[Any]:
        pairs = [" → ".join(metric.other(key, site[side + key]) for side in ("local_", "")) for key in others]
        blend = [describe_blend(site["predictor"]), metric.delta(site["private_delta"])] if blended else []
        return [name, site["n_test"], *pairs, *blend]

    header = [
        "site",
        "test samples",
        *others.values(),
        *(["final predictor", "Δ of the private model alone"] * blended),
    ]
    return [header, *(row(name, site) for name, site in sites.items())]


def _curves(charts: Charts, metric: Metric, result: Json) -> list[Chart]:
    by_site: dict[str, dict[int, list[float | None]]] = {}
    for row in result["rounds"]:
        for name, site in row["sites"].items():
            by_site.setdefault(name, {})[row["round"]] = [site.get("val_score"), site.get("val_local_score")]
    if len(by_site) <= _MOST_CURVES:
        return [charts.learning(f"learning-{name}", name, metric, rounds) for name, rounds in sorted(by_site.items())]
    means = {row["round"]: [_mean(row, "val_score"), _mean(row, "val_local_score")] for row in result["rounds"]}
    return [charts.learning("learning", "The mean over sites", metric, means)]


def _mean(row: Json, key: str) -> Any:
    values = [site[key] for site in row["sites"].values() if key in site]
    return fmean(values) if values else None


def _costs(charts: Charts, rounds: list[Json]) -> list[Chart]:
    def line(key: str, unit: float = 1.0) -> Line:
        return Line([row["round"] for row in rounds], [row[key] / unit for row in rounds])

    drawn = []
    if gated := [row for row in rounds if _mean(row, "gate_mean") is not None]:
        mean, low, high = ([_mean(row, f"gate_{part}") for row in gated] for part in ("mean", "low", "high"))
        weights = {"mean": Line([row["round"] for row in gated], mean, (low, high))}
        drawn.append(charts.over_rounds("gate", "Trust in the proxy: mean, and middle 80%", "gate weight", weights))
    traffic = {"sent": line("bytes_up", 1e6), "received": line("bytes_down", 1e6)}
    drawn.append(charts.over_rounds("bytes", "Traffic of all sites", "megabytes", traffic))
    return [*drawn, charts.over_rounds("seconds", "Time", "seconds", {"round": line("seconds")})]
