"""An exported model's report on other labelled data, from the result.json of `fedekd evaluate`."""

from pathlib import Path
from typing import cast

from fedekd_app.reporting.display import Display
from fedekd_app.reporting.pages import clinical_section
from fedekd_app.reporting.pages.figures import Charts
from fedekd_app.reporting.pages.page import write_page
from fedekd_app.storage.files import read_versioned
from fedekd_app.storage.records import Assessment

FORMAT_VERSION = 1

_TOP = """
<div class="kicker">{{ record.site }}'s model · {{ record.method }}</div><h1>{{ title }}</h1>
<p>Its {{ show.label }} here is <b>{{ show.score(record.score) }}</b>{% if record.score_at_its_site is not none %},
against {{ show.score(record.score_at_its_site) }} on its own site's test samples{% endif %}.</p>
{% for warning in record.warnings %}<p class="alert">{{ warning[:1] | upper }}{{ warning[1:] }}.</p>{% endfor %}
<p class="note">No count on this page is suppressed, so it should stay with these samples.</p>
"""


def write_evaluation_report(out: Path) -> None:
    record = cast(Assessment, read_versioned(out / "result.json", FORMAT_VERSION))
    record |= {"sizes": {"test": record["n_test"]}, "weighted": False}
    write_page(
        out / "report.html",
        _TOP + clinical_section.BODY,
        title=f"How it does on {record['evaluated']}",
        record=record,
        show=Display.of(record["metric"]),
        **clinical_section.clinical_parts(record, Charts(out / "figures"), "this model"),
    )
