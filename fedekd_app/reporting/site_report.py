"""A site's own report.html, from its verdict.json. It shows samples, so it never leaves the site."""

from pathlib import Path
from typing import Any

from fedekd_app.files import read_versioned
from fedekd_app.reporting.figures import Charts
from fedekd_app.reporting.page import write_page
from fedekd_app.reporting.results import Json, site_result, underscored
from fedekd_app.reporting.verdicts import HARMED, HELPED, UNCLEAR, Metric, describe_blend

FORMAT_VERSION = 1

_BODY = """
<div class="kicker">{{ title }}</div><h1>{{ headline }}</h1>
<p class="note">This page shows this site's own samples. It was not sent to the coordinator.</p>
{{ parts.answers({verdict.site: site}, metric) }}
{% if blend %}<p>The final predictor blends {{ blend }}, as weighed on validation samples.
The private model alone scores {{ metric.score(site.private_score) }}:
a Δ of {{ metric.delta(site.private_delta) }}.</p>{% endif %}
<h2>Scores on {{ "{:,}".format(verdict.sizes.test) }} test samples</h2>
{% if verdict.weighted %}<p class="note">The samples are weighted to this site's own mix.</p>{% endif %}
{{ parts.table(scores) }}
{% if classes %}<p class="note">By class, from alone to joined. A dash means that the test samples cannot tell.</p>
{{ parts.table(classes) }}
<h2>Where it is right and wrong</h2>
<p class="note">Each row is a true class, and each column what the final model called it.</p>
{{ parts.heat("true class", verdict.classes, confusion) }}{% endif %}
<h2>{{ "Learning" if classes else "Errors and learning" }}</h2>{{ parts.gallery(charts, "wide") }}
{% if verdict.disagreements %}<h2>Where the federation most disagrees with this site</h2>
<p class="note">Test samples worth a second look: they may be unusual here, or labelled differently elsewhere.</p>
<div class="cases">{% for case in verdict.disagreements %}<div>
{% if case.png %}<img alt="" src="data:image/png;base64,{{ case.png }}">{% endif %}<b>{{ case.id }}</b>
{% for label, key in (("label", "label"), ("this site", "own"), ("federation", "federation")) %}
<br><span>{{ label }}:</span> {{ case[key] if case[key] is string else "%.3g" % case[key] }}{% endfor %}
</div>{% endfor %}</div>{% endif %}
"""

_HEADLINES = {
    HELPED: "Joining helped {}",
    HARMED: "Joining harmed {}",
    UNCLEAR: "Can't tell whether joining helped {}",
    None: "Without the local twin, there is no telling whether joining helped {}",
}
_SCORES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "rmse": "RMSE",
    "mae": "MAE",
}


def write_site_report(home: Path) -> None:
    verdict = read_versioned(home / "verdict.json", FORMAT_VERSION)
    metric, charts = Metric(verdict["metric"]), Charts(home / "figures")
    site = site_result(metric, {"num_examples": verdict["sizes"]["train"]}, underscored(verdict["metrics"]))
    final, local = verdict["scores"]["final"], verdict["scores"].get("local", {})
    rounds = {entry["round"]: [entry.get("val-score"), entry.get("val-local-score")] for entry in verdict["history"]}
    drawn = [charts.residuals(verdict["residuals"])] if "residuals" in verdict else []
    drawn.append(charts.learning("learning", "The private model and its twin", metric, rounds))
    scores = [
        [label, *(metric.other(key, side.get(key)) for side in (local, final))]
        for key, label in _SCORES.items()
        if key in final
    ]
    write_page(
        home / "report.html",
        _BODY,
        title=f"{verdict['site']} · {verdict['method']}",
        headline=_HEADLINES[site["verdict"]].format(verdict["site"]),
        verdict=verdict,
        site=site,
        metric=metric,
        blend="predictor" in site and describe_blend(site["predictor"]),
        scores=[["", "alone", "joined"], *scores],
        classes="per_class" in final and _classes(metric, final["per_class"], local.get("per_class", {})),
        confusion=zip(verdict["classes"], verdict.get("confusion", ()), strict=True),
        charts=drawn,
    )


def _classes(metric: Metric, final: Json, local: Json) -> list[list[Any]]:
    keys = ("sensitivity", "specificity", "auroc")

    def pair(name: str, key: str) -> str:
        return " → ".join(metric.other(key, side[name][key]) for side in (local, final) if side)

    rows = [[name, entry["support"], *(pair(name, key) for key in keys)] for name, entry in final.items()]
    return [["class", "samples", "sensitivity", "specificity", "AUROC"], *rows]
