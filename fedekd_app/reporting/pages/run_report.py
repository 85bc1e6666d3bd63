"""A run's report.html, from its result.json alone."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fedekd_app.config.catalogue import kind_named
from fedekd_app.config.identity import flatten
from fedekd_app.evaluation.intervals import HARMED, HELPED, UNCLEAR
from fedekd_app.evaluation.results import GroupResult, SiteResult, Summary
from fedekd_app.reporting.display import (
    NEGLIGIBLE,
    Display,
    answer,
    describe_predictor,
    headline,
    on_groups,
    word,
    worst,
)
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.pages import column_curves
from fedekd_app.reporting.pages.figures import Chart, Charts, Line
from fedekd_app.reporting.pages.page import MOST_CLASSES_SHOWN, write_page
from fedekd_app.reporting.run_result import describe_privacy, describe_stayed_out, typed, withheld
from fedekd_app.storage.files import write_csv
from fedekd_app.storage.records import RoundRow, RunRecord, figure

_MOST_CURVES = 12
_MOST_CHARTED_SITES = 50

_BODY = """
<div class="kicker">{{ title }}</div><h1>{{ headline }}</h1>
{% if result.error %}<p class="alert">{{ result.error }}</p>
{% elif result.absent %}<p class="alert">No final model yet at {{ result.absent | join(", ") }}.</p>{% endif %}
{% if stayed_out %}<p class="alert">{{ stayed_out }}</p>{% endif %}
{% for alert in alerts %}<p class="alert">{{ alert }}</p>{% endfor %}
{% if privacy %}<p>{{ privacy }}</p>{% endif %}
{% if withheld %}{{ parts.table(spent) if result.config.privacy.epsilon else "" }}{% elif sites %}
{{ parts.leading(sites, kind.exclusive, result.config.task.classes, show) }}
<p>The sites' mean {{ show.label }} is <b>{{ show.score(summary.mean_score) }}</b>
{%- if summary.avg_delta is not none %}, against {{ show.score(summary.mean_local_score) }} alone{% endif %}.
{% if show.metric.sign < 0 %}Lower is better.{% endif %} {{ by_site }}
{% if misbehaving %}These figures leave out {{ misbehaving | join(" and ") }}, made to misbehave.{% endif %}</p>
{{ parts.answers(sites, show, result.config.get("folds"), summary, "negligible" not in result.summary) }}
{% if summary.groups %}<h2>Who gains</h2>
{% if worst[1:] %}{{ parts.table(worst, "words") }}{% endif %}
{{ parts.groups(summary.groups, show) }}
<p class="note">A group's figures are the mean of the sites' own, weighted by its test patients at each. A site adds
nothing where it lacks the column, or its patients cannot give {{ show.label }}. Where under ten of a site's patients
have no value, they count with its commonest group, so these counts can exceed those on the sites' own pages.
{% if not result.config.privacy["secure-sum"] %}With no secure sum, a site with its own files also keeps its small
groups back.{% endif %} A group of under ten patients is withheld, with enough others that no total gives it away.</p>
{% elif sites.values() | rejectattr("groups_harmed", "none") | list and "groups" not in result.config.task %}
<p class="note">Some sites have groups of their own, which only their own reports show. To combine groups over the
sites, declare them in task.groups.</p>{% endif %}
<h2>The final models</h2>
<p class="note">Each arrow goes from the site alone to its final predictor. Only {{ show.label }} has a verdict.
The plain twin is one private model trained on the site's labels, with no method and no blend.
{% if summary.pooled_score is not none %}Over all test samples together, rather than by site, {{ show.label }} is
{{ show.score(summary.pooled_score) }}.{% endif %}</p>
{{ parts.table(models, "wraps") }}{% endif %}
"""
_REST = """
{% if curves %}<h2>Learning</h2>
<p class="note">Each site's model on its validation samples, before any blend. Few samples make noisy lines.</p>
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
    config, (sites, summary) = result["config"], typed(result)
    show, charts = Display.of(result["metric"]), Charts(path / "figures")
    if len(sites) <= _MOST_CHARTED_SITES and summary.avg_delta is not None:
        charts.deltas(show, sites)
    worsts = worst(sites, summary, show)
    if summary.groups:
        write_csv(path / "tables/groups.csv", _by_site_and_group(sites, summary, [one for *_, one in worsts]))
    about = [config["method"], config["data"]["name"] or "the sites' own data", f"{config['rounds']} rounds"]
    recorded = flatten(config | {"versions": result["versions"]})
    few_classes = len(config["task"]["classes"]) <= MOST_CLASSES_SHOWN
    curves = column_curves.of_proxy(RunFolder(path).proxy, config["task"]["numeric"])
    write_page(
        path / "report.html",
        _BODY + column_curves.BODY + _REST,
        title=" · ".join([*about, f"seed {config['seed']}"]),
        headline=_headline(sites, summary) if result["status"] == "completed" else "This run did not finish",
        by_site=_by_site(sites, summary) if summary.verdict and len(sites) > 1 else "",
        alerts=list(on_groups(sites, summary, declared="groups" in config["task"])),
        worst=[["", "", show.delta_label, "interval", "joining"]]
        + [[*who, show.delta(one.delta), show.interval(one.delta_interval), answer(one)] for *who, one in worsts],
        result=result,
        sites=sites,
        summary=summary,
        stayed_out=describe_stayed_out(result.get("stayed_out"), means=not withheld(sites)),
        privacy=describe_privacy(result),
        withheld=withheld(sites),
        spent=[["site", "ε"], *([name, f"{site.epsilon or 0:.3g}"] for name, site in sites.items())],
        show=show,
        misbehaving=[name for name, site in sites.items() if not site.honest],
        kind=(kind := kind_named(config["task"]["kind"])),
        models=_models(show, kind.metrics, sites),
        column_curves=column_curves.panels(curves, config["task"]["classes"], "the proxy's", exclusive=kind.exclusive),
        curves=_curves(charts, show, result),
        mix=[(name, site.class_counts) for name, site in sites.items() if site.class_counts and few_classes],
        costs=_costs(charts, result["rounds"]) if result["rounds"] else [],
        left_out=[
            ["round", "site", ""],
            *([row["round"], *why] for row in result["rounds"] for why in row["left_out"].items()),
        ],
        settings=[["setting", ""], *([key, json.dumps(value, ensure_ascii=False)] for key, value in recorded)],
    )


def _by_site_and_group(
    sites: dict[str, SiteResult], summary: Summary, worsts: Sequence[SiteResult | GroupResult]
) -> Iterator[Sequence[object]]:
    def figures(one: SiteResult | GroupResult) -> tuple[object, ...]:
        ends, said = one.delta_interval or (None, None), answer(one) if one.verdict else "withheld"
        return one.score, one.local_score, one.delta, *ends, said, any(one is other for other in worsts)

    yield [
        "kind",
        "column",
        "level",
        "sites",
        "patients",
        "score",
        "local_score",
        "delta",
        "low",
        "high",
        "verdict",
        "worst",
    ]
    yield from (("group", one.column, one.level, one.sites, one.patients, *figures(one)) for one in summary.groups)
    yield from (("site", "", name, 1, sites[name].n_test_patients, *figures(sites[name])) for name in summary.sites)


def _headline(sites: dict[str, SiteResult], summary: Summary) -> str:
    if withheld(sites):
        return "Only each site knows whether joining helped it"
    if len(summary.sites) == 1:
        return headline(answer(sites[summary.sites[0]]), "the one site")
    if not summary.verdict:
        return headline(None, "the sites") if summary.harmed is None else _by_site(sites, summary)
    count = sum(sites[name].verdict == HARMED for name in summary.sites)
    whom = "the sites" if summary.groups_harmed else "them"
    harmed = f"; it harmed {count} of {whom}" if count and summary.verdict != HARMED else ""
    return headline(answer(summary), f"the {len(summary.sites)} sites on average") + harmed


def _by_site(sites: dict[str, SiteResult], summary: Summary) -> str:
    joined = [sites[name] for name in summary.sites if not sites[name].stayed_out]
    counts = Counter(word(site.verdict, site.negligible) for site in joined)
    if counts[UNCLEAR] == counts.total():
        return "No single site has the evidence to tell on its own."
    unclear = f", and can't be told at {counts[UNCLEAR]}" if counts[UNCLEAR] else ""
    same = f" It made {NEGLIGIBLE} to {counts[NEGLIGIBLE]}." if counts[NEGLIGIBLE] else ""
    helped, harmed = (counts[key] or "none" for key in (HELPED, HARMED))
    return f"Site by site, joining helped {helped} and harmed {harmed}{unclear}.{same}"


def _models(show: Display, metrics: tuple[str, ...], sites: dict[str, SiteResult]) -> list[list[str]]:
    """Columns in which no site has anything to show are left out."""
    shown_above = (show.metric.name, "auroc", "log-loss")
    results, others = sites.values(), [Display.of(name) for name in metrics if name not in shown_above]
    columns = [
        ["site", *sites],
        *([other.label, *(other.change(*site.arms(other.metric)) for site in results)] for other in others),
        [f"plain twin's {show.label}", *(show.score(site.twin_score) for site in results)],
        ["final predictor", *(describe_predictor(site) or "–" for site in results)],
    ]
    return [list(row) for row in zip(*(column for column in columns if set(column[1:]) != {"–"}), strict=True)]


def _curves(charts: Charts, show: Display, result: RunRecord) -> list[Chart]:
    by_site: dict[str, dict[int, list[float | None]]] = {}
    for row in result["rounds"]:
        for name, site in row["sites"].items():
            by_site.setdefault(name, {})[row["round"]] = [site.get("val_score"), site.get("val_local_score")]
    if not any(_mean(row, "seconds") for row in result["rounds"]):  # under ε, deployed sites send no figures
        return []
    if len(by_site) <= _MOST_CURVES:
        return [charts.learning(f"learning-{name}", name, show, rounds) for name, rounds in sorted(by_site.items())]
    means = {row["round"]: [_mean(row, "val_score"), _mean(row, "val_local_score")] for row in result["rounds"]}
    return [charts.learning("learning", "The mean over sites", show, means)]


def _mean(row: RoundRow, key: str) -> Any:
    values = [site[key] for site in row["sites"].values() if key in site]
    return fmean(values) if values else None


def _costs(charts: Charts, rounds: list[RoundRow]) -> list[Chart]:
    def line(key: str, unit: float = 1.0) -> Line:
        return Line([row["round"] for row in rounds], [(figure(row, key) or 0) / unit for row in rounds])

    drawn = charts.gate({row["round"]: [_mean(row, f"gate_{at}") for at in ("mean", "low", "high")] for row in rounds})
    traffic = {"sent": line("bytes_up", 1e6), "received": line("bytes_down", 1e6)}
    drawn.append(charts.over_rounds("bytes", "Traffic of all sites", "megabytes", traffic))
    return [*drawn, charts.over_rounds("seconds", "Time", "seconds", {"round": line("seconds")})]
