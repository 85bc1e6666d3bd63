"""A study's tables and report.html, from its cells' results alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedekd_app.config.study import read_manifest
from fedekd_app.reporting.comparison import Contender, Panel, compare
from fedekd_app.reporting.display import Display
from fedekd_app.reporting.pages.figures import Chart, Charts, Line
from fedekd_app.reporting.pages.page import write_page
from fedekd_app.reporting.run_result import aligned
from fedekd_app.reporting.study_tables import rows, write_tables

_SWEPT = re.compile(r"(?P<before>.* )(?P<key>[\w.-]+)=(?P<value>[\d.e+-]+)")
_CHARTED = {"avg": "average", "worst": "worst"}

_BODY = """
<div class="kicker">{{ finished }} of {{ planned }} cells finished</div><h1>{{ title }}</h1>
{% for label, error in failures %}<p class="alert"><b>{{ label }} failed:</b> {{ error }}</p>{% endfor %}
{% if against_twin %}<p class="alert">These cells are from release 0.1, whose Δ was against the plain twin, so it may
include gains that needed no federation. Running the study again compares like with like.</p>{% endif %}
{% if panels | selectattr("has_alone_arms") | list %}
<p>Did joining help? Each cell gives a method's average Δ over sites: a site's score, less that of the same method at
that site alone. The verdict allows for both the luck of the seeds and the choice of test samples.</p>{% endif %}
{% if panels | rejectattr("has_alone_arms") | list %}<p>With twin = false there is no alone arm, and so no verdict. Δ is
then a method's own model less that of the method “local”, as the mean over sites and at the worst site.</p>{% endif %}
<div class="scroll"><table><tr><th>method</th>
{% for panel in panels %}<th>{{ panel.title }}<br><small>{{ panel.show.delta_label }}</small></th>{% endfor %}</tr>
{% for label, cells in overview.items() %}<tr><td>{{ label }}</td>{% for delta, word in cells %}
<td class="{{ tones.get(word, 'unclear') }}"><b>{{ delta }}</b><br><small>{{ word }}</small></td>{% endfor %}</tr>
{% endfor %}</table></div>
{% if by_alpha %}<h2>Δ by α</h2>
<p class="note">A smaller α makes the sites less alike. Bars are 95% intervals over seeds.</p>
{{ parts.gallery(by_alpha, "wide") }}{% endif %}
{% if sweeps %}<h2>Sweeps</h2>{{ parts.gallery(sweeps, "wide") }}{% endif %}
<h2>Comparison</h2>
<p class="note">Means over seeds, ± half the 95% t interval. Seeds reuse the test samples, whose own margin is given
apart. A site is helped or harmed when its whole interval lies on that side of zero. Tail Δ is the 10th percentile from
the worst. The luck of training is the standard deviation of a site's Δ over seeds. “Own model − twin” is the method's
model, with no fine-tuning or blend, less a private model trained on the site's labels. Differences between methods are
paired by seed.</p>
{% for heading, table in tables %}<h3>{{ heading }}</h3>{{ parts.table(table) }}{% endfor %}
"""


def write_study_report(out: Path) -> str:
    """Returns the tables' first columns, for a terminal."""
    manifest = read_manifest(out)
    panels, charts = compare(out, manifest), Charts(out / "figures")
    write_tables(out, panels, manifest.reference)
    contenders = [(panel, label, contender) for panel in panels for label, contender in panel.contenders.items()]
    tables = [(panel.title, rows(panel, manifest.reference)) for panel in panels]
    write_page(
        out / "report.html",
        _BODY,
        broad=True,
        title=manifest.title,
        finished=sum(len(contender.metrics) for _, _, contender in contenders),
        planned=len(manifest.cells),
        failures=[
            (f"{panel.title}, {label}, seed {seed}", error)
            for panel, label, contender in contenders
            for seed, error in contender.failures.items()
        ],
        against_twin=any(
            site.baseline == "twin" for *_, one in contenders for run in one.sites.values() for site in run.values()
        ),
        panels=panels,
        overview={
            label: [_answer(panel, label) for panel in panels]
            for own, label, _ in contenders
            if not _has_no_delta(own, label)
        },
        by_alpha=list(_by_alpha(charts, panels)),
        sweeps=list(_sweeps(charts, panels)),
        tables=tables,
    )
    return "\n\n".join(f"{title}\n{aligned([row[:5] for row in table])}" for title, table in tables)


def _has_no_delta(panel: Panel, label: str) -> bool:
    runs = panel.contenders[label].metrics.values()
    return bool(runs) and not any(run[panel.delta(summary)] for run in runs for summary in _CHARTED)


def _answer(panel: Panel, label: str) -> tuple[str, str]:
    contender = panel.contenders.get(label, Contender())
    show, (average, worst) = panel.show, (contender.estimate(panel.delta(summary)) for summary in _CHARTED)
    if not (average and worst):
        return "–", ""
    remark = contender.verdict(show) if panel.has_alone_arms else f"worst {show.delta(worst.mean)}"
    return show.delta(average.mean), remark


def _line(show: Display, contenders: Mapping[Any, Contender], key: str) -> Line:
    points = {x: estimate for x, contender in sorted(contenders.items()) if (estimate := contender.estimate(key))}
    low, middle, high = (
        [show.factor * (mean + side * (margin or 0)) for mean, margin in points.values()] for side in (-1, 0, 1)
    )
    return Line(list(points), middle, (low, high))


def _by_alpha(charts: Charts, panels: list[Panel]) -> Iterator[Chart]:
    for number, dataset in enumerate(dict.fromkeys(panel.dataset for panel in panels), 1):
        own = [panel for panel in panels if panel.dataset == dataset]
        show, labels = own[0].show, [label for label in own[0].contenders if not _has_no_delta(own[0], label)]
        for key, word in _CHARTED.items() if len(own) > 1 and labels else ():
            lines = {
                label: _line(show, {panel.alpha: panel.contenders[label] for panel in own}, own[0].delta(key))
                for label in labels
            }
            yield charts.comparing(f"alpha-{number}-{word}", f"{dataset}: {word} Δ", ("α", show.delta_label), lines)


def _sweeps(charts: Charts, panels: list[Panel]) -> Iterator[Chart]:
    """A sweep's contenders are those whose labels differ only in a last `key=number`."""
    for panel in panels:
        sweeps: dict[tuple[str, str], dict[float, Contender]] = defaultdict(dict)
        for label, contender in panel.contenders.items():
            if (swept := _SWEPT.fullmatch(label)) and re.fullmatch(r"-?\d+(\.\d+)?(e[+-]?\d+)?", swept["value"]):
                sweeps[swept["before"].strip(), swept["key"]][float(swept["value"])] = contender
        for (before, setting), contenders in sweeps.items():
            lines = {word: _line(panel.show, contenders, panel.delta(key)) for key, word in _CHARTED.items()}
            labels = (setting, panel.show.delta_label)
            yield charts.comparing(f"sweep-{len(charts.drawn) + 1}", f"{panel.title}: {before}", labels, lines)
