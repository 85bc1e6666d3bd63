"""The frame, style and shared parts of every report. Templates live here because a Flower bundle packs no HTML."""

import operator
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from jinja2 import DictLoader, Environment, StrictUndefined, Template

from fedekd_app import __version__
from fedekd_app.evaluation.intervals import HARMED, HELPED
from fedekd_app.evaluation.results import GroupResult, SiteResult
from fedekd_app.reporting.display import discrimination_and_calibration, remark, word
from fedekd_app.storage.files import write_text

MOST_CLASSES_SHOWN = 40  # in a table with a column for each

_STYLE = """
:root { --ink: #1c2530; --soft: #566270; --line: #dde2e8; --wash: #f5f7f9;
        --helped: #0b7a5b; --harmed: #b8401a; --unclear: #66717e; }
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 62rem; padding: 2rem 1.25rem 3rem; color: var(--ink); background: #fff;
       font: 16px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif; }
body.broad { max-width: 88rem; }
h1 { margin: .2rem 0 .6rem; font-size: clamp(1.4rem, 4vw, 2rem); line-height: 1.2; }
h1, h2, h3, p, figcaption, .name { overflow-wrap: anywhere; }
h2 { margin: 2.6rem 0 .4rem; padding-top: 1.2rem; border-top: 1px solid var(--line); font-size: 1.2rem; }
h3 { margin: 1.6rem 0 .4rem; font-size: 1rem; }
p { margin: .4rem 0 .9rem; max-width: 48rem; }
.kicker, .note, figcaption, footer { color: var(--soft); font-size: .875rem; }
footer { margin-top: 3rem; }
.alert { padding: .7rem 1rem; border-left: 4px solid var(--harmed); background: #fbf1ed; max-width: none; }
.helped { color: var(--helped); } .harmed { color: var(--harmed); } .unclear { color: var(--unclear); }
.answers { margin: 1.2rem 0; font-variant-numeric: tabular-nums; }
.answer { display: grid; grid-template-columns: 9.5rem 11rem 9.5rem 1fr 9.5rem; gap: .1rem 1rem; align-items: center;
          padding: .55rem 0; border-bottom: 1px solid var(--line); }
.answer.head { color: var(--soft); font-size: .8rem; }
.answer.whole { padding-inline: .6rem; margin-inline: -.6rem; background: var(--wash); }
.answer small { display: block; color: var(--soft); font-weight: 400; }
.answer .name, .answer .word { font-weight: 600; }
.answer .ends { display: flex; justify-content: space-between; }
.track { position: relative; height: 2rem; }
.track i { position: absolute; top: 50%; transform: translateY(-50%); background: currentColor; }
.track .zero { left: 50%; width: 1px; height: 3.1rem; background: #9aa4af; }
.track .range { height: 4px; border-radius: 2px; opacity: .55; }
.track .dot { width: 12px; height: 12px; margin-left: -6px; border-radius: 50%; }
.scroll { overflow-x: auto; margin: .6rem 0 1rem; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .7rem; border-bottom: 1px solid var(--line); text-align: right; white-space: pre; }
th { color: var(--soft); font-weight: 600; white-space: normal; vertical-align: bottom; }
th:first-child, td:first-child, .words td { text-align: left; }
th:first-child, td:first-child { padding-left: 0; }
.explained td:last-child { min-width: 14rem; color: var(--soft); text-align: left; white-space: normal; }
.beside { display: flex; flex-wrap: wrap; gap: 0 3rem; } .beside > div { max-width: 100%; }
.wraps td:last-child { min-width: 11rem; white-space: normal; }
.broad th, .broad td { padding-inline: .5rem; }
.broad th:first-child, .broad td:first-child { position: sticky; left: 0; min-width: 7.5rem; padding-left: 0;
                                               background: #fff; white-space: normal; }
.heat td { min-width: 2.6rem; text-align: center; white-space: nowrap; border: 1px solid #fff; }
.heat th { text-align: center; }
.heat td:first-child, .heat th:first-child { text-align: left; }
.grid { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(100%, 17rem), 1fr)); }
.grid.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
figure { margin: 0; } figure img { width: 100%; }
.cases { display: grid; gap: .8rem; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); font-size: .85rem; }
.cases div { padding: .6rem; background: var(--wash); border-radius: 6px; overflow-wrap: anywhere; }
.cases img { display: block; width: 100%; margin-bottom: .4rem; image-rendering: pixelated; }
.cases span { color: var(--soft); }
summary { cursor: pointer; color: var(--soft); }
@media (max-width: 50rem) {
  .answer { grid-template-columns: 1fr 1fr; }
  .answer > :nth-child(2), .answer > :nth-child(5) { text-align: right; }
  .answer > :nth-child(4) { grid-column: 1 / -1; order: 1; }
  .answer.head > :not(.ends) { display: none; }
  .track .zero { height: 2rem; }
}
"""

_FRAME = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title><style>{{ style | safe }}</style></head>
<body{% if broad is defined and broad %} class="broad"{% endif %}>
<main>{% block body %}{% endblock %}</main><footer>FedeKD {{ version }}</footer></body></html>
"""

_PARTS = """
{% macro table(rows, kind="") %}
<div class="scroll"><table class="{{ kind }}">
<tr>{% for cell in rows[0] %}<th scope="col">{{ cell }}</th>{% endfor %}</tr>
{% for row in rows[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></div>
{% endmacro %}

{% macro heat(corner, columns, rows) %}
<div class="scroll"><table class="heat">
<tr><th>{{ corner }}</th>{% for name in columns %}<th scope="col">{{ name }}</th>{% endfor %}</tr>
{% for name, counts in rows %}<tr><td>{{ name }}</td>{% set total = counts | sum or 1 %}
{% for count in counts %}<td style="background: rgba(52,120,190,{{ '%.2f' % (0.6 * (count / total) ** 0.5) }})">
{{- count or "·" }}</td>{% endfor %}</tr>{% endfor %}
</table></div>
{% endmacro %}

{% macro gallery(figures, kind="") %}
<div class="grid {{ kind }}">{% for figure in figures %}
<figure><figcaption>{{ figure.caption }}</figcaption><img alt="{{ figure.caption }}" src="{{ figure.source }}"></figure>
{% endfor %}</div>
{% endmacro %}

{% macro answer(name, size, result, delta, alone, joined, show, place, kind="") %}
{% set tone = tones.get(result.verdict, "unclear") %}
{% set but = result.verdict != "harmed" and result.groups_harmed | default(0) %}
<div class="answer {{ kind }}">
<span class="name">{{ name }}<small>{{ size }}</small></span>
<span class="word {{ tone }}">
{{- "stayed out" if result.stayed_out | default(false) else word(result.verdict, result.negligible) }}
{%- if but %}<span class="harmed">, but harmed {{ but }} group{{ "s" if but > 1 }}</span>{% endif -%}
<small>{{ remark(result) }}</small></span>
<span>{{ show.delta(delta) }}<small>{{ show.interval(result.delta_interval) }}</small></span>
<span class="track {{ tone }}" aria-hidden="true"><i class="zero"></i>
{% if result.delta_interval %}{% set ends = [place(result.delta_interval[0]), place(result.delta_interval[1])] | sort %}
<i class="range" style="left: {{ ends[0] }}%; right: {{ 100 - ends[1] }}%"></i>{% endif %}
{% if delta is not none %}<i class="dot" style="left: {{ place(delta) }}%"></i>{% endif %}</span>
<span>{{ show.change(alone, joined) }}</span>
</div>
{% endmacro %}

{% macro groups(results, show) %}
{% set place = placing(results, show.metric.sign) %}
<div class="answers">
<div class="answer head"><span>Group</span><span>Joining</span><span>{{ show.delta_label }}, joint 95% interval</span>
<span class="ends"><span>← worse</span><span>better →</span></span><span>Alone → joined, {{ show.label }}</span></div>
{% for one in results %}{% set size = "withheld" if not one.patients else
  "{:,} ".format(one.patients) ~ ("at %d site(s)" % one.sites if one.sites else "tested") %}
{{ answer(one.name, size, one, one.delta, one.local_score, one.score, show, place) }}{% endfor %}</div>
<p class="note">These intervals are widened so that all of them hold together 95 times in 100. So “harmed” is beyond
chance, however many groups there are.</p>
{% endmacro %}

{% macro leading(sites, exclusive, classes, show) %}
{% set rows = discrimination_and_calibration(sites) %}{% if rows %}
<h2>Ranking and calibration{{ ", alone → joined" if sites.values() | selectattr("baseline") | list }}</h2>
{{ table(rows) }}
<p class="note"><b>AUROC</b> says how well a model ranks patients: 0.5 is chance, and 1 is perfect.
{% if sites.values() | rejectattr("calibration_ratio", "none") | list %}<b>Observed ÷ expected</b> is how often
{% if not exclusive %}a label was present{% elif classes | length == 2 %}“{{ classes[1] }}” occurred
{%- elif not classes %}the second of two classes occurred, or among more the likeliest was right
{%- else %}the likeliest class was right{% endif %}, over how often the probabilities said so: under 1, they are
too high. A <b>slope</b> under 1 means that they are too extreme. Both are ideally 1, and vary widely with few
patients.{% endif %}
Lower is better for log loss.{% if rows[1:] | select("contains", "–") | list %} A dash is a figure that the test samples
cannot give, or that a site withheld because a class is small.{% endif %}</p>
<h2>The verdict, on {{ show.label }}</h2>{% endif %}
{% endmacro %}

{% macro answers(sites, show, folds, summary=none, dated=false) %}
{% set place = placing(sites.values(), show.metric.sign) %}
{% set baselines = sites.values() | map(attribute="baseline") | list %}
<div class="answers">
<div class="answer head"><span>Site</span><span>Joining</span><span>{{ show.delta_label }}, 95% interval</span>
<span class="ends"><span>← worse</span><span>better →</span></span><span>Alone → joined, {{ show.label }}</span></div>
{% if summary and summary.verdict and summary.sites[1:] %}
{{ answer("All sites", "on average", summary, summary.avg_delta, summary.mean_local_score, summary.mean_score, show,
          place, "whole") }}{% endif %}
{% for name, site in sites.items() %}
{{ answer(name, "{:,} trained, {:,} tested".format(site.n_train, site.n_test or 0), site, site.delta, site.local_score,
          site.score, show, place) }}{% endfor %}</div>
{% for name, site in sites.items() if site.score is none %}
<p class="alert">{{ name }} has no score: {{ site.undefined.score }}.</p>{% endfor %}
{% if "twin" in baselines %}{% set old = sites | dictsort | selectattr("1.baseline", "eq", "twin") | map("first") %}
<p class="alert">{{ "At " ~ old | join(", ") ~ ", this" if "alone" in baselines else "This" }} result is from release
0.1, whose baseline was the plain twin: one private model, trained on its labels, and only in the rounds that its site
took part in. So Δ may include gains that needed no federation, such as a blend's, and its bootstrap interval is too
narrow for few patients. A new run compares like with like.</p>{% endif %}
{% if dated and folds and folds > 1 %}<p class="alert">This result is from release 0.2, whose intervals took no account
of the training rows that folds share. Δ's interval should be up to about 1.4 times as wide, so a verdict whose interval
ends near zero may be false. A new run allows for that.</p>{% endif %}
{% if "alone" in baselines %}
<p class="note"><b>Alone</b> is the same method, models and choices, run as if this were the only site.
{% if folds and folds > 1 %}In {{ folds }}-fold cross-validation, every patient who was not set aside was tested once,
by models that had not seen them. The exported model was then fitted on all of them.
{% else %}Both arms were scored once, after the last round, on test samples that neither had seen.{% endif %}
<b>Helped</b> and <b>harmed</b> mean that the whole interval lies on one side of zero, and <b>no difference that
matters</b> that all of it is nearer to zero than {{ show.smallest_that_matters }}. <b>Can't tell</b> does not
mean no effect. The patients needed are a rough guide: they would decide a true difference of the size seen four times
in five.</p>
<p class="note">The interval covers the choice of test patients, not the luck of training. {{ luck }}</p>{% endif %}
{% endmacro %}
"""

# docs/reference/verdicts.md has the measurement.
_LUCK = (
    "In FedeKD's own studies of heart and stroke hospitals, another seed typically moved a site's Δ by at most about a "
    "quarter of the distance from Δ to its interval's end. A study over seeds measures that on your own data."
)


def _placing(sites: Iterable[SiteResult | GroupResult], sign: int) -> Callable[[float], float]:
    """From a Δ to a percentage across a track whose middle is zero and whose right is better."""
    reach = max((abs(x or 0) for site in sites for x in (site.delta, *(site.delta_interval or ()))), default=0)
    return lambda delta: round(50 + max(-47, min(47, 47 * sign * delta / (reach or 1))), 2)


@cache
def _template(body: str) -> Template:
    environment = Environment(
        loader=DictLoader({"frame": _FRAME, "parts": _PARTS}), autoescape=True, undefined=StrictUndefined
    )
    tones = {HELPED: "helped", HARMED: "harmed"}
    environment.globals |= {"placing": _placing, "luck": _LUCK, "tones": tones}
    environment.globals |= {one.__name__: one for one in (discrimination_and_calibration, remark, word)}
    environment.tests["contains"] = operator.contains
    source = '{% extends "frame" %}{% block body %}{% import "parts" as parts %}' + body + "{% endblock %}"
    return environment.from_string(source)


def write_page(path: Path, body: str, **values: object) -> None:
    write_text(path, _template(body).render(style=_STYLE, version=__version__, **values))
