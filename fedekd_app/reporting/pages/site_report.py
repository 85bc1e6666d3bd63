"""A site's own report.html, from its verdict.json. It shows samples, so it never leaves the site."""

from pathlib import Path
from typing import cast

from fedekd_app.evaluation.intervals import HARMED, HELPED, is_close
from fedekd_app.evaluation.results import GroupResult, SiteResult
from fedekd_app.reporting.display import (
    DIAGNOSTICS,
    NEGLIGIBLE,
    Display,
    answer,
    describe_predictor,
    headline,
    with_interval,
)
from fedekd_app.reporting.pages import clinical_section, column_curves
from fedekd_app.reporting.pages.figures import Charts
from fedekd_app.reporting.pages.page import write_page
from fedekd_app.storage.files import VERDICT_VERSION, read_versioned
from fedekd_app.storage.records import Assessment, figure

_TOP = """
<div class="kicker">{{ title }}</div><h1>{{ headline }}</h1>
<p class="note">This page shows this site's own samples. It was not sent to the coordinator.</p>
{% for sentence in record.get("stayed_out", ()) %}<p class="alert">{{ sentence }}</p>{% endfor %}
{% for alert in alerts %}<p class="alert">{{ alert }}.</p>{% endfor %}
{% if site.epsilon is not none %}<p>This is the gain under privacy. All that left this site in this run comes to
<b>ε = {{ "%.3g" % site.epsilon }}</b> at δ = {{ "%g" % record.privacy.delta }} for each patient. The alone arm, this
site's own model and these scores are exact, with no noise.</p>{% endif %}
{{ parts.leading({record.site: site}, "confusion" in record, record.classes, show) }}
{{ parts.answers({record.site: site}, show, record.get("folds"), dated="release" not in record) }}
{% if who_gains %}<h2>Who gains</h2>{{ parts.groups(who_gains, show) }}{% endif %}
{% if previous %}<h2>New against previous</h2>
<p>{% if site.kept_previous %}<b>This site keeps its previous model,</b> since the new one did worse on validation
samples. Elsewhere on this page, “joined” is the model that was kept.{% else %}<b>The new model takes the previous one's
place,</b> since it did no worse on validation samples.{% endif %} {{ previous.sentence }}</p>
{{ parts.table(previous.table) }}{% endif %}
"""
_REST = """
<h2>Learning</h2>
{% if predictor %}<p>The final predictor, as chosen on validation samples: {{ predictor }}.
“Private” is this site's own model, “proxy” the small one that the sites share, “linear” a linear model of this site's
alone, “boosting” its trees, “boosted” the proxy with trees that correct it, and “twin” a copy of the private model that
learned from this site's labels and nothing else.</p>{% endif %}
{{ parts.gallery([learning] + gate, "wide") }}
{% if wrong_labels >= 0.05 %}<p>On validation samples, <b>about {{ "%.0f%%" % (100 * wrong_labels) }} of this site's
labels look wrong,</b> or owe nothing to the inputs. So the private model learned less from the labels, and
more from the proxy. This figure was not sent to the coordinator.</p>{% endif %}
{% if record.disagreements %}<h2>Where the federation most disagrees with this site</h2>
<p class="note">Test samples worth a second look: they may be unusual here, or labelled differently elsewhere.</p>
<div class="cases">{% for case in record.disagreements %}<div>
{% if case.png %}<img alt="" src="data:image/png;base64,{{ case.png }}">{% endif %}<b>{{ case.id }}</b>
{% for label, key in (("label", "label"), ("this site", "own"), ("federation", "federation")) %}
<br><span>{{ label }}:</span> {{ case[key] if case[key] is string else "%.3g" % case[key] }}
{%- if key ~ "_chance" in case %} ({{ "%.0f%%" % (100 * case[key ~ "_chance"]) }}){% endif %}{% endfor %}
</div>{% endfor %}</div>{% endif %}
"""


def write_site_report(home: Path) -> None:
    record = cast(Assessment, read_versioned(home / "verdict.json", VERDICT_VERSION))
    show, charts = Display.of(record["metric"]), Charts(home / "figures")
    site = SiteResult.of(
        show.metric, _kept_here(record) | {"num-examples": record["sizes"]["train"]} | record["metrics"]
    )
    rounds = {
        int(entry["round"]): [entry.get("val-score"), entry.get("val-local-score")] for entry in record["history"]
    }
    weights = {
        int(entry["round"]): [entry.get(f"gate-{at}") for at in ("mean", "low", "high")] for entry in record["history"]
    }
    wrong_labels = [entry["wrong-labels"] for entry in record["history"] if "wrong-labels" in entry]
    write_page(
        home / "report.html",
        _TOP + clinical_section.BODY + column_curves.BODY + _REST,
        title=f"{record['site']} · {record['method']}",
        headline=headline(answer(site), record["site"]),
        alerts=list(clinical_section.groups_left_behind(record, site.verdict)),
        who_gains=[
            GroupResult.model_validate({"column": column, "level": level, **group})
            for column, groups in record.get("groups", {}).items()
            for level, group in groups.items()
            if {"patients", "verdict"} <= group.keys()  # release 0.2 made no allowance for many groups
        ],
        record=record,
        site=site,
        show=show,
        column_curves=column_curves.panels(
            record.get("column_curves", {}), record["classes"], "the final model's", exclusive="confusion" in record
        ),
        previous="since_previous" in record and _against_previous(record, show),
        predictor=describe_predictor(site),
        learning=charts.learning("learning", "This site's model, before any blend", show, rounds, max(rounds)),
        gate=charts.gate(weights),
        wrong_labels=wrong_labels[-1] if wrong_labels else 0,
        **clinical_section.clinical_parts(record, charts),
    )


def _kept_here(record: Assessment) -> dict[str, float | None]:
    """The figures that the page leads with. Where a class is small, they were not among those sent."""
    figures: dict[str, float | None] = {}
    for arm, prefix in (("final", ""), ("local", "local_")):
        own = {"auroc": figure(record["scores"].get(arm, {}), "auroc"), **record.get("calibration", {}).get(arm, {})}
        figures |= {prefix + key: value for key, value in own.items()}
    return figures


def _against_previous(record: Assessment, show: Display) -> dict[str, object]:
    change, scores = record["since_previous"], record["scores"]
    sides = (scores["previous"], scores["new"])
    words: dict[str | None, str] = {HELPED: "the new one is better", HARMED: "the new one is worse"}
    found = words.get(change["verdict"], "")
    if found and is_close(change["delta_interval"]):
        found += ", though it is a close call"
    elif not found:
        found = f"there is {NEGLIGIBLE}" if change.get("negligible") else "there is no telling them apart"
    sentence = (
        f"On the same test patients, {found}: {show.delta_label} is "
        f"{show.delta(change['delta'])}, with a 95% interval of {show.interval(change['delta_interval'])}."
    )
    rows = [[f"validation {show.label}, which decided", *map(show.score, record["validation_scores"])]]
    rows.append([f"test {show.label}", *(show.score(figure(side, show.metric.key)) for side in sides)])
    rows += [
        [f"{label} for {name!r}", *(with_interval(side["per_class"][name], key) for side in sides)]
        for name in record["sought"]
        for key, label in DIAGNOSTICS.items()
    ]
    return {"sentence": sentence, "table": [["", "previous", "new"], *rows]}
