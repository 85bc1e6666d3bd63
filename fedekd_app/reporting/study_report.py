"""A study's tables and report.html, from its cells' results alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedekd_app.config.study import read_manifest
from fedekd_app.reporting.comparison import Arm, Panel, compare
from fedekd_app.reporting.figures import Chart, Charts, Line
from fedekd_app.reporting.page import write_page
from fedekd_app.reporting.results import aligned
from fedekd_app.reporting.tables import rows, write_tables
from fedekd_app.reporting.verdicts import Metric

_SWEPT = re.compile(r"(?P<before>.* )(?P<key>[\w.-]+)=(?P<value>[\d.e+-]+)")
_CHARTED = {"avg_delta": "average", "worst_delta": "worst"}

_BODY = """
<div class="kicker">{{ finished }} of {{ planned }} cells finished</div><h1>{{ title }}</h1>
{% for label, error in failures %}<p class="alert"><b>{{ label }} failed:</b> {{ error }}</p>{% endfor %}
<p>Did joining help? Each cell gives a method's average Δ over sites, and a verdict from its 95% interval over seeds.
Δ is a site's score minus that of its local twin: in points of accuracy, or in RMSE, where lower is better.</p>
<div class="scroll"><table><tr><th>method</th>
{% for panel in panels %}<th>{{ panel.title }}<br><small>{{ panel.metric.delta_label }}</small></th>{% endfor %}</tr>
{% for label, cells in overview.items() %}<tr><td>{{ label }}</td>{% for delta, word in cells %}
<td class="{{ tones.get(word, 'unclear') }}"><b>{{ delta }}</b><br><small>{{ word }}</small></td>{% endfor %}</tr>
{% endfor %}</table></div>
{% if by_alpha %}<h2>Δ by α</h2>
<p class="note">A smaller α makes the sites less alike. Bars are 95% intervals over seeds.</p>
{{ parts.gallery(by_alpha, "wide") }}{% endif %}
{% if sweeps %}<h2>Sweeps</h2>{{ parts.gallery(sweeps, "wide") }}{% endif %}
<h2>Comparison</h2>
<p class="note">Means over seeds, ± half the 95% t interval. Differences between methods are paired by seed.
A site counts as harmed when its Δ is on the wrong side of zero by any amount.
Tail Δ is the 10th percentile from the worst.</p>
{% for heading, table in tables %}<h3>{{ heading }}</h3>{{ parts.table(table) }}{% endfor %}
"""


def write_study_report(out: Path) -> str:
    """Returns the tables' first columns, for a terminal."""
    manifest = read_manifest(out)
    panels, charts = compare(out, manifest), Charts(out / "figures")
    write_tables(out, panels, manifest.reference)
    arms = [(panel, label, arm) for panel in panels for label, arm in panel.arms.items()]
    tables = [(panel.title, rows(panel, manifest.reference)) for panel in panels]
    write_page(
        out / "report.html",
        _BODY,
        broad=True,
        title=manifest.title,
        finished=sum(len(arm.figures) for _, _, arm in arms),
        planned=len(manifest.cells),
        failures=[
            (f"{panel.title}, {label}, seed {seed}", error)
            for panel, label, arm in arms
            for seed, error in arm.failures.items()
        ],
        panels=panels,
        overview={label: [_answer(panel, label) for panel in panels] for _, label, arm in arms if not _is_local(arm)},
        by_alpha=list(_by_alpha(charts, panels)),
        sweeps=list(_sweeps(charts, panels)),
        tables=tables,
    )
    return "\n\n".join(f"{title}\n{aligned([row[:5] for row in table])}" for title, table in tables)


def _is_local(arm: Arm) -> bool:
    return arm.cells[0].settings.method == "local"


def _answer(panel: Panel, label: str) -> tuple[str, str]:
    if not (estimate := panel.arms.get(label, Arm()).estimate("avg_delta")):
        return "–", ""
    mean, margin = estimate
    return panel.metric.delta(mean), panel.metric.verdict(None if margin is None else (mean - margin, mean + margin))


def _line(metric: Metric, arms: Mapping[Any, Arm], key: str) -> Line:
    points = {x: estimate for x, arm in sorted(arms.items()) if (estimate := arm.estimate(key))}
    low, middle, high = (
        [metric.factor * (mean + side * (margin or 0)) for mean, margin in points.values()] for side in (-1, 0, 1)
    )
    return Line(list(points), middle, (low, high))


def _by_alpha(charts: Charts, panels: list[Panel]) -> Iterator[Chart]:
    for number, dataset in enumerate(dict.fromkeys(panel.dataset for panel in panels), 1):
        own = [panel for panel in panels if panel.dataset == dataset]
        metric, labels = own[0].metric, [label for label, arm in own[0].arms.items() if not _is_local(arm)]
        for key, word in _CHARTED.items() if len(own) > 1 and labels else ():
            lines = {label: _line(metric, {panel.alpha: panel.arms[label] for panel in own}, key) for label in labels}
            yield charts.comparing(f"alpha-{number}-{word}", f"{dataset}: {word} Δ", ("α", metric.delta_label), lines)


def _sweeps(charts: Charts, panels: list[Panel]) -> Iterator[Chart]:
    """A sweep's arms are those whose labels differ only in a last `key=number`."""
    for panel in panels:
        sweeps: dict[tuple[str, str], dict[float, Arm]] = defaultdict(dict)
        for label, arm in panel.arms.items():
            if (swept := _SWEPT.fullmatch(label)) and re.fullmatch(r"-?\d+(\.\d+)?(e[+-]?\d+)?", swept["value"]):
                sweeps[swept["before"].strip(), swept["key"]][float(swept["value"])] = arm
        for (before, setting), arms in sweeps.items():
            lines = {word: _line(panel.metric, arms, key) for key, word in _CHARTED.items()}
            labels = (setting, panel.metric.delta_label)
            yield charts.comparing(f"sweep-{len(charts.drawn) + 1}", f"{panel.title}: {before}", labels, lines)
