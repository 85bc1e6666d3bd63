"""The page for the paper, with each of its tables as CSV and each figure as SVG."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedekd_app.config.settings import Settings
from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.reporting.pages.figures import Charts
from fedekd_app.reporting.pages.page import write_page
from fedekd_app.storage.files import write_csv

_BODY = """
<p class="kicker">For the paper</p><h1>{{ title }}</h1>
<p>Each figure comes from sums over the patients of {{ sites | join(", ") }}. No patient's row left a site.
Whether joining helped each site is in report.html.</p>
{% for title, shown in chapters %}<h2>{{ title }}</h2>{% for part in shown %}
{% if part is string %}<p>{{ part }}</p>
{% elif part.rows is defined %}<p class="note">{{ part.caption }} The file is {{ part.file }}.</p>
{% if part.rows[0] %}{{ parts.table(part.rows) }}{% endif %}
{% else %}<figure style="max-width: 44rem"><img alt="{{ part.caption }}" src="{{ part.source }}">
<figcaption>{{ part.caption }} The file is {{ part.file }}.</figcaption></figure>{% endif %}
{% endfor %}{% endfor %}
"""


def write_paper(folder: Path, settings: Settings, chapters: Sequence[Chapter]) -> None:
    charts = Charts(folder / "figures")

    def shown(part: str | Table | Plot) -> str | dict[str, object]:
        if isinstance(part, Table):
            write_csv(folder / (file := f"tables/{part.name}.csv"), _rows(part.frame, ".12g"))
            rows = _rows(part.frame if part.shown is None else part.shown, ".4g")
            return {"caption": part.caption, "file": file, "rows": rows}
        if isinstance(part, Plot):
            with charts.axes(part.name, part.caption, part.inches) as axes:
                part.draw(axes)
            return charts.drawn[part.name]._asdict() | {"file": f"figures/{part.name}.svg"}
        return part

    sites = settings.site_names
    write_page(
        folder / "paper.html",
        _BODY,
        broad=True,
        title=f"A study of {settings.task.target_name} at {len(sites)} site{'s' * (len(sites) > 1)}",
        sites=sites,
        chapters=[(chapter.title, list(map(shown, chapter.parts))) for chapter in chapters],
    )


def _rows(frame: pd.DataFrame, digits: str) -> list[list[object]]:
    def cell(value: object) -> object:
        return "" if pd.isna(value) else format(value, digits) if isinstance(value, float) else value

    return [list(frame.columns), *(list(map(cell, row)) for row in frame.itertuples(index=False))]
