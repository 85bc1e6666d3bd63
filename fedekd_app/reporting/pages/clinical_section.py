"""The part of a page that says how a model does on test samples. A site's report and an evaluation's share it."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from fedekd_app.config.catalogue import kind_named
from fedekd_app.evaluation.exhibits import Plot, Table
from fedekd_app.evaluation.intervals import HARMED, HELPED
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.operating_point import ADJUSTED_METRICS
from fedekd_app.reporting.display import CALIBRATION, DIAGNOSTICS, Display, describe_point, plain, with_interval, word
from fedekd_app.reporting.pages.figures import Chart, Charts
from fedekd_app.reporting.pages.page import MOST_CLASSES_SHOWN
from fedekd_app.storage.records import Assessment, Diagnostics, GroupRecord, figure

_RARE, _SELDOM_FOUND = 0.25, 0.5
_MEANINGS = {
    "sensitivity": "of those who have it, the share found",
    "specificity": "of those who don't, the share cleared",
    "ppv": "of those called positive, the share who have it",
    "npv": "of those cleared, the share who don't have it",
    "auroc": "how well it ranks, at any threshold; 0.5 is chance",
}

BODY = """
<h2>On {{ "{:,}".format(record.sizes.test) }} test samples</h2>
{% if record.weighted %}<p class="note">The samples are weighted to this site's own mix.</p>{% endif %}
{% if point %}<p>{{ point }}</p>{% endif %}
{% for caution in cautions %}<p class="alert">{{ caution }}.</p>{% endfor %}
{% for caption, table in diagnostics %}<h3>{{ caption }}</h3>{{ parts.table(table, "explained") }}{% endfor %}
{% if classes %}<h3>By class</h3>{{ parts.table(classes, "words") }}{% endif %}
{% if diagnostics or classes %}<p class="note">In brackets are 95% intervals, which count each patient once where
patients are known. A dash means that the test samples cannot tell. The predictive values hold where the class is as
common as in these samples.</p>{% endif %}
{% if mistakes %}<h3>The most frequent mistakes</h3>{{ parts.table(mistakes) }}
{% elif confusions %}<h3>Where it is right and wrong</h3>
<p class="note">Each row is a true class, and each column what the model called it.</p>
<div class="beside">
{% for arm, rows in confusions %}<div>{{ parts.heat(arm, record.classes, rows) }}</div>{% endfor %}</div>
{% endif %}
{% if plots %}{{ parts.gallery(plots, "wide") }}{% endif %}
{% for title, shown in chapters %}<h3>{{ title }}</h3>{% for part in shown %}
{% if part is string %}<p class="note">{{ part }}</p>{% elif part.rows is defined %}{{ parts.table(part.rows) }}
<p class="note">{{ part.caption }}</p>{% else %}{{ parts.gallery([part], "wide") }}{% endif %}{% endfor %}{% endfor %}
<h3>Overall</h3>{{ parts.table(scores) }}
{% if record.get("operating_point") %}<p class="note">Accuracy, balanced accuracy and κ are those of
{{ counted }}, whatever the threshold.</p>{% endif %}
{% for name, reason in undefined %}<p class="note">There is no {{ name }}, since {{ reason }}.</p>{% endfor %}
{% if groups %}<h2>By group</h2><p class="note">A small group's scores vary widely by chance.
{% if "local" in record.scores and not who_gains %}In this result of an earlier release, one group among many may pass
for helped or harmed by chance too.{% endif %}</p>
{% for table in groups %}{{ parts.table(table) }}{% endfor %}{% endif %}
"""


def clinical_parts(record: Assessment, charts: Charts, final: str = "joined") -> dict[str, object]:
    """What `BODY` shows. `final` is the heading for the exported model."""
    show, scores = Display.of(record["metric"]), record["scores"]
    arms = {key: name for key, name in (("local", "alone"), ("final", final)) if key in scores}
    classes = {key: scores[key].get("per_class", {}) for key in arms}
    sought = record.get("sought", []) if len(record.get("sought", ())) == 1 else []
    confusions = [
        (name, record.get("local_confusion") if key == "local" else record.get("confusion"))
        for key, name in arms.items()
    ]
    many = len(record["classes"]) > MOST_CLASSES_SHOWN
    overall = [
        [m.label + " (lower is better)" * (m.sign < 0), *(Display(m).score(figure(scores[key], m.key)) for key in arms)]
        for m in sorted(METRICS.values(), key=lambda m: m.name not in ("auroc", "log-loss"))
        if scores["final"].get(m.key) is not None
    ]
    overall[2:2] = [
        [f"{label} (ideally 1)", *(plain(record["calibration"][arm][key]) for arm in arms)]
        for key, label in CALIBRATION.items()
        if "calibration" in record
    ]
    undefined = scores["final"].get("undefined", {})
    return {
        "point": classes["final"] and describe_point(record.get("operating_point"), "confusion" in record),
        "cautions": [text[:1].upper() + text[1:] for text in _cautions(record, sought)],
        "diagnostics": [_diagnostics(name, arms, classes) for name in sought],
        "classes": classes["final"] and not (sought and len(classes["final"]) <= 2) and _classes(arms, classes),
        "mistakes": many and "confusion" in record and _mistakes(record["classes"], record["confusion"]),
        "confusions": [(name, zip(record["classes"], rows, strict=True)) for name, rows in confusions if rows],
        "plots": list(_plots(record, arms, charts)),
        "chapters": [
            (chapter.title, [_shown(part, charts) for part in chapter.parts])
            for chapter in kind_named(record.get("kind")).chapters(record, arms)
        ],
        "counted": "the calls that suit the metric" if record["metric"] in ADJUSTED_METRICS else "the likeliest class",
        "scores": [["", *arms.values()], *overall],
        "undefined": [(metric.label, undefined[metric.key]) for metric in METRICS.values() if metric.key in undefined],
        "groups": [_groups(show, column, groups, arms) for column, groups in record.get("groups", {}).items()],
    }


def _shown(part: str | Table | Plot, charts: Charts) -> object:
    if isinstance(part, Table):
        return {"caption": part.caption, "rows": [list(part.frame.columns), *part.frame.to_numpy().tolist()]}
    if isinstance(part, Plot):
        with charts.axes(part.name, part.caption, part.inches) as axes:
            part.draw(axes)
        return charts.drawn[part.name]
    return part


def groups_left_behind(record: Assessment, verdict: str | None) -> Iterator[str]:
    show = Display.of(record["metric"])
    for column, groups in record.get("groups", {}).items():
        for value, group in groups.items():
            change = f"{show.label} {show.change(group['local_score'], group['score'])}"
            who = f"the group {column} = {value or '(missing)'}"
            if group.get("verdict") == HARMED:
                yield f"Joining {'helped this site, but ' * (verdict == HELPED)}harmed {who}: {change}"
            elif verdict == HELPED and show.metric.sign * (group.get("delta") or 0) < 0 and not group.get("negligible"):
                yield f"Joining helped this site, but {who} did worse: {change}. It is too small to rule out chance"


def _cautions(record: Assessment, sought: list[str]) -> Iterator[str]:
    if point := record.get("operating_point"):
        yield from point["cautions"]
        return
    for name, entry in record["scores"]["final"].get("per_class", {}).items():
        rare = 0 < (entry["support"] or 0) < _RARE * record["sizes"]["test"] and (sought or "confusion" in record)
        if rare and (entry["sensitivity"] or 0) < _SELDOM_FOUND:
            yield (
                f"with no threshold, this model finds only {entry['sensitivity']:.0%} of {name!r}, which is rare here. "
                "“fedekd threshold” sets one for the sensitivity that you need"
            )


def _diagnostics(
    name: str, arms: dict[str, str], classes: dict[str, dict[str, Diagnostics]]
) -> tuple[str, list[list[Any]]]:
    rows = [
        [label, *(with_interval(classes[arm][name], key) for arm in arms), _MEANINGS[key]]
        for key, label in DIAGNOSTICS.items()
    ]
    caption = f"Finding {name!r}, which {classes['final'][name]['support']:,} of them have"
    return caption, [["", *arms.values(), ""], *rows]


def _classes(arms: dict[str, str], classes: dict[str, dict[str, Diagnostics]]) -> list[list[Any]]:
    rows = [
        [
            *([name, entry["support"]] if arm == next(iter(arms)) else ["", ""]),
            heading,
            *(with_interval(classes[arm][name], key) for key in DIAGNOSTICS),
        ]
        for name, entry in classes["final"].items()
        for arm, heading in arms.items()
    ]
    return [["class", "samples", "", *DIAGNOSTICS.values()], *rows]


def _plots(record: Assessment, arms: dict[str, str], charts: Charts) -> Iterator[Chart]:
    if "residuals" in record:
        yield charts.residuals(record["residuals"])
    for place, (name, curves) in enumerate(record.get("curves", {}).items(), 1):
        entries = {arm: record["scores"][arm]["per_class"][name] for arm in arms}
        yield charts.roc(
            f"roc-{place}",
            f"ROC curve for {name!r}. A dot is where the model calls it",
            {arms[arm]: curves[arm]["roc"] for arm in arms},
            [(1 - (entry["specificity"] or 0), entry["sensitivity"] or 0) for entry in entries.values()],
        )
        yield charts.calibration(
            f"calibration-{place}",
            f"Calibration for {name!r}. The diagonal is ideal",
            {arms[arm]: curves[arm]["calibration"] for arm in arms},
        )


def _groups(show: Display, column: str, groups: dict[str, GroupRecord], arms: dict[str, str]) -> list[list[Any]]:
    compared, sought = (all(key in group for group in groups.values()) for key in ("verdict", "sought"))
    dated = compared and not any("patients" in group for group in groups.values())  # a newer page has a chart of them
    rates = ("sensitivity", "specificity") if sought else ()

    def row(value: str, group: GroupRecord) -> list[Any]:
        cells = [value or "(missing)", group["samples"], show.change(group["local_score"], group["score"])]
        if dated:
            said = word(group["verdict"], group.get("negligible", False), group["delta_interval"])
            cells.append(f"{said}\n{show.interval(group['delta_interval'])}")
        return cells + [
            "\n".join(f"{f'{arms[arm]} ' * compared}{with_interval(group['sought'][arm], key)}" for arm in arms)
            for key in rates
        ]

    heading = show.label + ", alone → joined" * ("local" in arms)
    header = [column, "samples", heading, *["joining, and Δ's interval"] * dated, *rates]
    return [header, *(row(value, group) for value, group in groups.items())]


def _mistakes(classes: Sequence[str], confusion: list[list[int]]) -> list[list[Any]]:
    wrong = (
        (n, true, called) for true, row in enumerate(confusion) for called, n in enumerate(row) if n and true != called
    )
    rows = [[classes[true], classes[called], n] for n, true, called in heapq.nlargest(MOST_CLASSES_SHOWN, wrong)]
    return [["true class", "called", "samples"], *rows]
