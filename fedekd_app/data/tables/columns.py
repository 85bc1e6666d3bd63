"""Each column of a sheet as its cells suggest that it be read, with no task to say so."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedekd_app.data.tables import measures
from fedekd_app.data.tables.categories import signs_that_are_values
from fedekd_app.data.tables.cells import recoded
from fedekd_app.data.tables.formats.headers import ID_HEADING
from fedekd_app.data.tables.kinds import ABOVE, MOST_JUDGED, Kind, kind_of, sort_of
from fedekd_app.data.tables.measures import Measured, listed
from fedekd_app.data.tables.quantities import measurement
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import MISSING, SIGNS, Vocabulary, folded, split_list, words


@dataclass(frozen=True)
class Proposal:
    """Keys without which a column would be refused or misread."""

    key: str
    text: str
    guess: Mapping[str, Any]
    #: Whether another reading is sensible too, so that the user must be asked.
    open: bool


@dataclass
class Column:
    sheet: Sheet = field(repr=False)
    place: int
    kind: Kind
    #: For a "number": in the task's units, with a limit as the limit itself, and NaN for anything else.
    numbers: np.ndarray | None = None
    #: How cells that are not plain were read.
    remarks: list[str] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.sheet.name(self.place)

    @property
    def description(self) -> str:
        return self.sheet.description(self.place)

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each text that is a value occurs."""
        cells = self.sheet.number_texts(self.place, str) if self.kind == "number" else self.sheet.text(self.place)
        return _values(self.sheet, self.place, _counted(cells))

    @property
    def missing(self) -> int:
        return len(self.sheet) - self.counts.total() if self.numbers is None else int(np.isnan(self.numbers).sum())

    def propose(self, key: str, text: str, guess: Mapping[str, Any], *, open: bool) -> None:
        self.proposals.append(Proposal(f"{self.name}: {key}", text, guess, open))


def describe(sheet: Sheet, columns: Iterable[int] | None = None) -> dict[int, Column]:
    """No cell is refused here. What would be refused later comes with the keys that are likeliest to settle it."""
    places = list(sheet.sample if columns is None else columns)
    first = {place: _values(sheet, place, Counter(sheet.sample.get(place, ()))) for place in places}
    likely = [place for place in places if kind_of(sheet, place, first[place]) == "number"]
    sheet.preload(set(places) - set(likely), likely)
    found = {place: Column(sheet, place, "number") for place in places}

    def judge(column: Column) -> bool:
        """By all its cells, whether it holds numbers."""
        counts = _values(sheet, column.place, _counted(sheet.text(column.place)))
        column.kind = kind_of(sheet, column.place, counts)
        if column.kind != "number":
            column.counts = counts
        return column.kind == "number"

    # Where the first rows hold many different numbers, the rest are judged only if a word turns up among them.
    sure = {place for place in likely if len(first[place]) > MOST_JUDGED // 2 or sheet.plain(place) is not None}
    sheet.preload(set(likely) - sure)
    numeric = [place for place in places if place in sure or judge(found[place])]
    for place, measured in measures.measure(sheet, numeric).items():
        if not (place in sure and (measured.words or measured.with_units)) or judge(found[place]):
            _explain_numbers(found[place], measured)
    for column in found.values():
        _explain(column)
    _propose_filling(sheet, found)
    return found


def _counted(cells: pd.Categorical) -> Counter[str]:
    texts = cells.categories.tolist()
    stripped = cells if texts == list(map(str.strip, texts)) else recoded(cells, str.strip)
    counts = zip(stripped.categories.tolist(), np.bincount(stripped.codes).tolist(), strict=False)
    return Counter({text: count for text, count in counts if count})


def _values(sheet: Sheet, place: int, counts: Counter[str]) -> Counter[str]:
    declared = Vocabulary(sheet.declared_missing(place))
    texts = [text for text in counts if not (declared.names and declared.matches(text))]
    marks = {text for text in texts if not text[-1:].isdigit() and folded(text) in MISSING}
    marks -= signs_that_are_values([*texts[:MOST_JUDGED], *marks]) if marks - {""} else set()
    return Counter({text: counts[text] for text in texts if text not in marks})


def _explain_numbers(column: Column, measured: Measured) -> None:
    name, column.numbers = column.name, measured.numbers
    if measured.limits:
        column.remarks.append(measured.on_limits)
    nones = [text for text in measured.signs if folded(text) == "none"] if measured.signs_could_be_zero else []
    if measured.signs:
        guess: dict[str, Any] = {"values": {name: dict.fromkeys(nones, "0")}} if nones else {}
        guess |= {"missing": {name: rest}} if (rest := [text for text in measured.signs if text not in nones]) else {}
        mean = "could mean zero or" if measured.signs_could_be_zero else "mean"
        told = f"{name} has {listed(measured.signs)}, which {mean} no value"
        column.propose(next(iter(measured.signs)), told, guess, open=measured.signs_could_be_zero)
    if (huge := np.abs(measured.numbers) > measures.LARGEST).any():  # as SPSS and Stata hold no value inside
        texts = column.sheet.number_texts(column.place)[huge].unique().tolist()
        column.propose(
            texts[0], f"{name} has {texts[0]}, which is no measurement", {"missing": {name: texts}}, open=False
        )
        measured.numbers[huge] = np.nan
    if codes := list(measured.unknown):
        column.propose(
            codes[0], measured.on_unknown(column.sheet, column.place), {"missing": {name: codes}}, open=False
        )
        measured.numbers[np.concatenate(list(measured.unknown.values()))] = np.nan
    for key, told, guess, doubtful in (*_on_words(name, measured), *_on_units(name, measured)):
        column.propose(key, told, guess, open=doubtful)


def _on_words(name: str, measured: Measured) -> Iterator[tuple[str, str, dict[str, Any], bool]]:
    known = measured.numbers[~np.isnan(measured.numbers)]
    groups: dict[str, dict[str, np.ndarray]] = {}
    for text, rows in measured.words.items():
        groups.setdefault(sort_of(folded(text)) if len(known) else "word", {})[text] = rows
    if negatives := groups.get("negative"):
        signed = {text: f"-{text.strip('()-').replace(',', '.')}" for text in negatives}
        told = f"{name} has {listed(negatives)}, which may be negative numbers as accountants write them"
        yield next(iter(negatives)), told, {"values": {name: signed}}, True
    if limits := groups.get("limit"):
        ends = {text: f"{known.max() if ABOVE.match(folded(text)) else known.min():.15g}" for text in limits}
        told = f"{name} has {listed(limits)}, which may lie beyond a limit that is not given, or have no value"
        yield (
            next(iter(limits)),
            f"{told}. The guess is the nearest number in the column",
            {"values": {name: ends}},
            True,
        )
    if marks := groups.get("mark"):
        yield (
            next(iter(marks)),
            f"{name} has {listed(marks)}, which mean no value",
            {"missing": {name: list(marks)}},
            False,
        )
    if others := groups.get("word"):
        told = (
            f"{name} has {listed(others)} among its numbers. They may mean no value, or a number that values can give"
        )
        yield next(iter(others)), told, {"missing": {name: list(others)}}, True


def _on_units(name: str, measured: Measured) -> Iterator[tuple[str, str, dict[str, Any], bool]]:
    counts = Counter[str]()
    for text, rows in measured.with_units.items():
        counts[cell.unit if (cell := measurement(text)) else ""] += len(rows)
    if not counts:
        return
    bare = np.count_nonzero(~np.isnan(measured.numbers)) - counts.total()
    found = ", ".join(f"{count} in {unit!r}" for unit, count in counts.most_common()) + (
        f", {bare} with none" * bool(bare)
    )
    doubtful = len(counts) > 1 or bool(bare)
    told = (
        f"{name} has a unit after its numbers: {found}" + ". Unless they are one unit, give each its factor" * doubtful
    )
    yield "units", told, {"units": {name: [{"unit": unit, "multiply": 1} for unit in counts]}}, doubtful


def _explain(column: Column) -> None:
    sheet, place, name = column.sheet, column.place, column.name
    labels, absent = sheet.value_labels(place), sheet.absent(place)
    if absent:
        codes = ", ".join(f"{code} ({labels[code]})" if code in labels else code for code in list(absent)[:5])
        column.remarks.append(f"the file declares {codes} to be no value")
    if labels and column.kind != "number":
        column.remarks.append("its value labels are read in place of its codes")
    if column.kind == "category" and (signs := [text for text in column.counts if folded(text) in MISSING]):
        column.remarks.append(f"{' and '.join(map(repr, signs))} is read as a value here")
    if column.kind in ("category", "code") and column.missing:
        _explain_marks(column)
    if column.kind == "list" and not any(place in sheet.places(own) for own in sheet.site.lists):
        example = next(text for text in column.counts if len(split_list(text)) > 1)
        told = f"{name} holds lists such as {example[:60]!r}, so each item becomes a column"
        column.propose("list", told, {"lists": [name]}, open=False)
    if column.kind == "pair" and not any(place in sheet.places(own) for own in sheet.site.parts):
        told = f"{name} holds pairs such as {next(iter(column.counts))!r}, so each number becomes a column"
        column.propose("parts", told, {"parts": {name: [f"{name} 1", f"{name} 2"]}}, open=False)


def _explain_marks(column: Column) -> None:
    """Among categories, a mark could be one of them."""
    declared = Vocabulary(column.sheet.declared_missing(column.place))
    dropped = _counted(column.sheet.text(column.place)) - column.counts
    if marks := [text for text in dropped if text and not declared.matches(text)]:
        told = f"{sum(map(dropped.__getitem__, marks))} cell(s) with {', '.join(map(repr, marks))} are read as no value"
        column.remarks.append(told)
        if signs := [text for text in marks if folded(text) in SIGNS]:
            column.propose(signs[0], f"in {column.name}, {told}", {"missing": {column.name: signs}}, open=False)


def _propose_filling(sheet: Sheet, found: Mapping[int, Column]) -> None:
    """Merged cells that were saved as text leave a patient's id, and what goes with it, on the first row alone."""

    def blanks(place: int) -> np.ndarray:
        numbers = found[place].numbers
        return sheet.convert(place, lambda text: not text.strip(), bool) if numbers is None else np.isnan(numbers)

    own = [place for place in found if place < len(sheet.layout.header)]
    if not own or own[0] > 1 or not ID_HEADING.search(words(sheet.header[own[0]])) or sheet.site.fill_down:
        return
    gaps = blanks(own[0])
    if not gaps[0] and 0.1 < gaps.mean() < 1:
        names = [found[place].name for place in own if blanks(place)[gaps].all() and not blanks(place).all()]
        told = (
            f"{gaps.sum()} rows are blank in {', '.join(names)}, first on line {sheet.line(int(gaps.argmax()))}. "
            "If these were merged cells, each such row belongs to the patient above it"
        )
        found[own[0]].propose("blanks", told, {"fill-down": names}, open=True)
