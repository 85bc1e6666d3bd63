"""Table 1 as a file and as a reader sees it. NaN stands for a figure that is withheld."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from fedekd_app.config.settings import Settings
from fedekd_app.evaluation.exhibits import Chapter, Table

WITHHELD, _NOT_RECORDED = "*", "not recorded"


class Variable(NamedTuple):
    name: str
    #: Empty for a number.
    levels: tuple[str, ...]
    unit: str = ""

    @property
    def cells(self) -> int:
        return max(len(self.levels), 1) + 1


class Summary(NamedTuple):
    mean: float = math.nan
    sd: float = math.nan
    q1: float = math.nan
    median: float = math.nan
    q3: float = math.nan
    rounded_to: float = math.nan


class Description(NamedTuple):
    #: Of each level, or of a number's known values, and last of the missing ones.
    counts: Sequence[float]
    #: At the sites that record it.
    rows: int | None
    summary: Summary | None

    def share(self, cell: int) -> float:
        return self.counts[cell] / self.rows if self.rows else math.nan


class Column(NamedTuple):
    rows: int | None
    #: For each variable, or None where the site does not record it.
    described: Sequence[Description | None]


class _Line(NamedTuple):
    """One line of the page, which is several of the file."""

    label: str
    level: str
    #: By statistic, and then for each column.
    figures: Mapping[str, Sequence[float]]
    cells: Sequence[str]
    #: Each site's mean and variance, for the standardised difference.
    moments: Sequence[tuple[float, float]] = ()

    @property
    def difference(self) -> float:
        pairs = combinations([own for own in self.moments if not math.isnan(sum(own))], 2)
        return max((abs(a - b) / math.sqrt((u + v) / 2) for (a, u), (b, v) in pairs if u + v), default=math.nan)


def chapter(settings: Settings, variables: Sequence[Variable], overall: Column, sites: Mapping[str, Column]) -> Chapter:
    columns = [overall, *sites.values()]
    sizes = [math.nan if column.rows is None else column.rows for column in columns]
    lines = [("", _Line("Rows", "", {"rows": sizes}, [_text("{:,.0f}", size) for size in sizes]))]
    for at, variable in enumerate(variables):
        lines += [(variable.name, line) for line in _lines(variable, [one.described[at] for one in columns], sizes[0])]
    rows, page = [], []
    for name, line in lines:
        for place, (statistic, figures) in enumerate(line.figures.items()):
            rows.append([name, line.level, statistic, *figures, math.nan if place else line.difference])
        if line.label:
            page.append([line.label, *line.cells, "" if math.isnan(line.difference) else f"{line.difference:.2f}"])
    last = None if sites else -1
    frame = pd.DataFrame(rows, columns=["column", "level", "statistic", "overall", *sites, "largest_smd"])
    shown = pd.DataFrame(page, columns=["", "Overall", *sites, "Largest SMD"])
    frame, units = frame.iloc[:, :last].copy(), {variable.name: variable.unit for variable in variables}
    if any(units.values()):
        frame.insert(frame.shape[1], "unit", [units.get(name, "") for name in frame.iloc[:, 0]], allow_duplicates=True)
    table = Table("table1", "All analysed rows, in every split.", frame, shown.iloc[:, :last])
    return Chapter("Table 1: the patients", [table, *_notes(settings, by_site=bool(sites))])


def _lines(variable: Variable, columns: Sequence[Description | None], rows: float) -> Iterator[_Line]:
    name, overall = variable.name, columns[0]
    assert overall and overall.rows is not None

    def cells(texts: Iterator[str]) -> list[str]:
        return [text if own else _NOT_RECORDED for text, own in zip(texts, columns, strict=True)]

    def counted(label: str, level: str, cell: int, count: str, percent: str) -> _Line:
        counts, shares = zip(*((own.counts[cell], own.share(cell)) if own else (math.nan,) * 2 for own in columns))  # noqa: B905
        figures = {count: counts, percent: [100 * share for share in shares]}
        texts = cells(map(_text, ["{:,.0f} ({:.1%})"] * len(columns), counts, shares))
        return _Line(label, level, figures, texts, [(share, share * (1 - share)) for share in shares[1:]])

    for cell, level in enumerate(variable.levels):
        yield counted(f"{name}: {level}", level, cell, "count", "percent")
    if not variable.levels:
        summaries = [(own and own.summary) or Summary() for own in columns]
        figures = dict(zip(Summary._fields, zip(*summaries, strict=True), strict=True))
        digits = max(0, 2 - math.floor(math.log10(summaries[0].sd))) if summaries[0].sd > 0 else 1

        def texts(pattern: str, *fields: str) -> list[str]:
            pattern = pattern.replace("{}", f"{{:,.{digits}f}}")
            marks = ("" if math.isnan(own.rounded_to) else "≈" for own in summaries)
            found = map(_text, (mark + pattern for mark in marks), *(figures[field] for field in fields))
            return cells("–" if own and own.counts[0] == 0 else text for text, own in zip(found, columns, strict=True))

        spread = {key: figures[key] for key in ("mean", "sd")}
        spread["count"] = tuple(own.counts[0] if own else math.nan for own in columns)
        moments = [(own.mean, own.sd**2) for own in summaries[1:]]
        measured = f"{name} ({variable.unit})" if variable.unit else name
        yield _Line(f"{measured}, mean (SD)", "", spread, texts("{} ({})", "mean", "sd"), moments)
        ranks = {key: figures[key] for key in ("median", "q1", "q3")}
        if any(step > 0 for step in figures["rounded_to"]):
            ranks["rounded_to"] = figures["rounded_to"]
        yield _Line(f"{measured}, median [quartiles]", "", ranks, texts("{} [{}, {}]", "median", "q1", "q3"))
    missing = counted(f"{name}, missing", "", -1, "missing", "percent_missing")
    yield missing if overall.counts[-1] else missing._replace(label="")
    if unrecorded := rows - overall.rows:
        blanks = len(columns) - 1
        figures = {"not_recorded": (unrecorded, *[math.nan] * blanks)}
        yield _Line(f"{name}, at sites that do not record it", "", figures, [f"{unrecorded:,.0f}", *[""] * blanks])


def _text(pattern: str, *figures: float) -> str:
    return WITHHELD if any(map(math.isnan, figures)) else pattern.format(*figures)


def _notes(settings: Settings, *, by_site: bool) -> Iterator[str]:
    yield (
        "Percentages are of all rows at the sites that record the column, including rows with no value. "
        f"{WITHHELD} marks a figure that is withheld, and is blank in the CSV file: it rests on too few patients, "
        "or such a figure could be worked out from it. ≈ marks figures that are rounded, since exact ones would give "
        "away how few values are missing."
    )
    if by_site:
        yield "SMD is the standardised mean difference, here the largest between two sites whose figures are shown."
    else:
        yield "The plan did not ask for each site's own column, so there are no differences between sites."
    if settings.at_home:
        yield f"Too few sites record these for a secure sum, so they are left out: {', '.join(settings.at_home)}."
    if settings.exposes_updates:
        yield (
            "These figures are approximate, because the run had no secure sum. Before it summed, each site moved the "
            "patients of any small cell into its commonest cell, and grouped neighbouring values for the quartiles."
        )
