"""A site's own report.html, from its verdict.json. It shows samples, so it never leaves the site."""

import heapq
from pathlib import Path
from typing import Any

from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.files import read_versioned
from fedekd_app.reporting.display import Display, describe_predictor, headline
from fedekd_app.reporting.figures import Charts
from fedekd_app.reporting.page import MOST_CLASSES_SHOWN, write_page
from fedekd_app.reporting.results import Json

FORMAT_VERSION = 2

_BODY = """
<div class="kicker">{{ title }}</div><h1>{{ headline }}</h1>
<p class="note">This page shows this site's own samples. It was not sent to the coordinator.</p>
{% if site.epsilon is not none %}<p>This is the gain under privacy. All that left this site in this run comes to
<b>ε = {{ "%.3g" % site.epsilon }}</b> at δ = {{ "%g" % record.privacy.delta }} for each patient. The alone arm, this
site's own model and these scores are exact, with no noise.</p>{% endif %}
{{ parts.answers({record.site: site}, show, record.get("folds")) }}
{% if predictor %}<p>The final predictor, as chosen on validation samples: {{ predictor }}.
“Private” is this site's own model, “proxy” the small one that the sites share, “linear” a linear model of this site's
alone, and “twin” a copy of the private model that learned from this site's labels and nothing else.</p>{% endif %}
<h2>Scores on {{ "{:,}".format(record.sizes.test) }} test samples</h2>
{% if record.weighted %}<p class="note">The samples are weighted to this site's own mix.</p>{% endif %}
{{ parts.table(scores) }}
{% for name, reason in undefined %}<p class="note">There is no {{ name }}, since {{ reason }}.</p>{% endfor %}
{% if classes %}<p class="note">By class, from alone to joined. A dash means that the test samples cannot tell.</p>
{{ parts.table(classes) }}{% endif %}
{% if groups %}<h2>By group</h2><p class="note">The {{ show.label }} among each group's test samples.
These get no verdict: a small group's scores vary widely by chance.</p>
{% for table in groups %}{{ parts.table(table) }}{% endfor %}{% endif %}
{% if "confusion" in record %}<h2>Where it is right and wrong</h2>
{% if mistakes %}<p class="note">The final model's most frequent mistakes.</p>{{ parts.table(mistakes) }}
{% else %}<p class="note">Each row is a true class, and each column what the final model called it.</p>
{{ parts.heat("true class", record.classes, confusion) }}{% endif %}{% endif %}
<h2>{{ "Learning" if classes else "Errors and learning" }}</h2>{{ parts.gallery(charts, "wide") }}
{% if record.disagreements %}<h2>Where the federation most disagrees with this site</h2>
<p class="note">Test samples worth a second look: they may be unusual here, or labelled differently elsewhere.</p>
<div class="cases">{% for case in record.disagreements %}<div>
{% if case.png %}<img alt="" src="data:image/png;base64,{{ case.png }}">{% endif %}<b>{{ case.id }}</b>
{% for label, key in (("label", "label"), ("this site", "own"), ("federation", "federation")) %}
<br><span>{{ label }}:</span> {{ case[key] if case[key] is string else "%.3g" % case[key] }}{% endfor %}
</div>{% endfor %}</div>{% endif %}
"""


def write_site_report(home: Path) -> None:
    record = read_versioned(home / "verdict.json", FORMAT_VERSION)
    show, charts = Display.of(record["metric"]), Charts(home / "figures")
    site = SiteResult.of(show.metric, {"num-examples": record["sizes"]["train"]} | record["metrics"])
    final, local = record["scores"]["final"], record["scores"].get("local", {})
    rounds = {entry["round"]: [entry.get("val-score"), entry.get("val-local-score")] for entry in record["history"]}
    drawn = [charts.residuals(record["residuals"])] if "residuals" in record else []
    drawn.append(charts.learning("learning", "This site's model, before any blend", show, rounds, max(rounds)))
    scores = [
        [
            metric.label + " (lower is better)" * (metric.sign < 0),
            *(Display(metric).score(side.get(metric.key)) for side in (local, final)),
        ]
        for metric in METRICS.values()
        if final.get(metric.key) is not None
    ]
    undefined = final.get("undefined", {})
    write_page(
        home / "report.html",
        _BODY,
        title=f"{record['site']} · {record['method']}",
        headline=headline(site.verdict, record["site"]),
        record=record,
        site=site,
        show=show,
        predictor=describe_predictor(site),
        scores=[["", "alone", "joined"], *scores],
        undefined=[(metric.label, undefined[metric.key]) for metric in METRICS.values() if metric.key in undefined],
        classes="per_class" in final and _classes(final["per_class"], local.get("per_class", {})),
        confusion=zip(record["classes"], record.get("confusion", ()), strict=True),
        mistakes=len(record["classes"]) > MOST_CLASSES_SHOWN
        and _mistakes(record["classes"], record.get("confusion", [])),
        groups=[_groups(show, column, groups) for column, groups in record.get("groups", {}).items()],
        charts=drawn,
    )


def _classes(final: Json, local: Json) -> list[list[Any]]:
    shown = {"sensitivity": Display.of("accuracy"), "specificity": Display.of("accuracy"), "auroc": Display.of("auroc")}
    rows = [
        [
            name,
            entry["support"],
            *(show.change(local.get(name, {}).get(key), entry[key]) for key, show in shown.items()),
        ]
        for name, entry in final.items()
    ]
    return [["class", "samples", "sensitivity", "specificity", "AUROC"], *rows]


def _groups(show: Display, column: str, groups: Json) -> list[list[Any]]:
    rows = [
        [value or "(missing)", group["samples"], show.score(group["local_score"]), show.score(group["score"])]
        for value, group in groups.items()
    ]
    return [[column, "samples", "alone", "joined"], *rows]


def _mistakes(classes: list[str], confusion: list[list[int]]) -> list[list[Any]]:
    wrong = (
        (n, true, called) for true, row in enumerate(confusion) for called, n in enumerate(row) if n and true != called
    )
    rows = [[classes[true], classes[called], n] for n, true, called in heapq.nlargest(MOST_CLASSES_SHOWN, wrong)]
    return [["true class", "called", "samples"], *rows]
