"""The task that several sites' files have in common."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np

from fedekd_app.data import patients
from fedekd_app.data.guessing.draft import Draft
from fedekd_app.data.guessing.layout import Source, image_shape
from fedekd_app.data.labels import MARKS, NO_FINDING, Spellings, split_findings
from fedekd_app.data.sheets import Sheet
from fedekd_app.data.spelling import Vocabulary, column_key, folded, readings, words
from fedekd_app.data.tables import missing_codes
from fedekd_app.errors import DataError

#: The earlier name wins.
_TARGETS = (
    "target", "label", "labels", "class", "class name", "outcome", "finding labels", "findings", "finding", "diagnosis",
    "dx", "grade", "level", "category", "pathology", "result", "y",
)  # fmt: skip
_NEGATIVE = (*NO_FINDING, "no", "n", "false", "negative", "benign", "good", "absent", "control", "alive", "well")
_DESCRIPTIVE = ("sex", "gender", "male", "female", "is male", "is female")
_MOST_NUMBERED_CLASSES = 10
_MOST_NUMBERED_CATEGORIES = 5
_MOST_CATEGORIES = 50
_MOSTLY = 0.9


def guess_task(sources: Sequence[Source], target: str | None, *, encoded: bool = False) -> Draft:
    """Also adds to each source the site keys that this task needs. With `encoded`, large images stay large."""
    draft = Draft()
    if len({bool(source.images) for source in sources}) > 1:
        table = next(source for source in sources if not source.images).draft.values["data"]
        raise DataError(f"{table} names no images that can be found, and other sites have images: set its image-dir")
    columns = [_label_columns(source, source.sheet, target) if source.sheet else [] for source in sources]
    named = [(s, s.sheet.header[own[0]]) for s, own in zip(sources, columns, strict=True) if s.sheet and len(own) == 1]
    if named:
        shared = target or Counter(name for _, name in named).most_common(1)[0][0]
        draft.values |= {"target": target} if target else {}
        draft.guess("target", shared, "the column to predict; --target names another")
        for source, name in named:
            if column_key(name) != column_key(shared):
                source.draft.guess("columns", {name: shared}, "this site's name for the target")
    _guess_kind(draft, sources, columns)
    draft.guess("metric", *_metric(draft))
    if sources[0].images:
        shape = image_shape([image for source in sources for image in source.images], encoded=encoded)
        draft.guess("image", shape, "channels, height and width; images are resized to this")
        for source, own in zip(sources, columns, strict=True):
            _guess_patient_pattern(source, own)
    else:
        for source, own in zip(sources, columns, strict=True):
            source.taken += own
        _guess_inputs(draft, sources)
    return draft


def _guess_patient_pattern(source: Source, columns: list[int]) -> None:
    """Where nothing else joins a patient's images, and the source's own splits could not contradict it."""
    site, sheet = source.site, source.sheet
    joined = source.patients < len(source) or site.patient_pattern or site.patient is not None
    if joined or source.tagged or source.has_splits or not source.files:
        return
    rows = list({file: row for row, file in enumerate(source.files)}.values())
    root = os.path.commonpath([file.parent for file in source.files])
    paths = [source.files[row].relative_to(root).as_posix() for row in rows]
    labels = np.column_stack([sheet.text(column).codes for column in columns]).squeeze() if sheet else source.labels
    assert labels is not None
    if len(rows) > 1 and (found := patients.likely_pattern(paths, labels[rows], None if sheet else 1)):
        pattern, keys = found
        source.named_patients = len(set(keys))
        source.draft.guess("patient-pattern", pattern, f"{keys[0]!r} in {paths[0]!r} repeats like a patient's id")


def _metric(task: Draft) -> tuple[str, str]:
    if task.values["kind"] == "regression":
        return "rmse", "the typical error, in the target's units"
    if task.values["kind"] == "multi-label":
        return "auroc", "averaged over the labels, it gives a rare finding its due"
    return "log-loss", "it tells a gain from chance with fewer patients than accuracy or auroc do"


def _cells(sheet: Sheet, column: int) -> Counter[str]:
    """How often each text that is not missing occurs. "None" is a class or a category among other words."""
    missing, counts = sheet.missing(column), Counter[str]()
    for text, count in sheet.text(column).value_counts().items():
        if count and (not missing.matches(text) or folded(text) == "none"):
            counts[text.strip()] += count
    if all(readings(text) for text in counts if folded(text) != "none"):
        return Counter({text: count for text, count in counts.items() if folded(text) != "none"})
    return counts


def _label_columns(source: Source, sheet: Sheet, target: str | None) -> list[int]:
    if target:
        return [sheet.require(target, "correct --target")]
    free = [column for column in sheet.sample if column not in source.taken and any(sheet.sample[column])]
    names = {column: words(sheet.header[column]) for column in free}
    for name in _TARGETS:
        exact = [column for column in free if names[column] == name]
        if exact and (name != "y" or "x" not in names.values()):  # with an x, it is a box's corner
            return exact[:1]
    marks, ids = Vocabulary(MARKS), patients.id_like(sheet, source.taken)
    plain = [column for column in free if column not in ids and names[column] not in _DESCRIPTIVE]
    flags = [column for column in plain if source.files and all(map(marks.matches, _cells(sheet, column)))]
    if len(flags) > 1:
        return flags
    near = [column for column in free if not set(_TARGETS[:-1]).isdisjoint(names[column].split())]
    if not (likely := near[:1] or flags or plain[-1:] or free[-1:]):
        raise DataError(f"{sheet.path} has no column that could be a label")
    return likely


def _names(texts: Iterable[str]) -> list[str]:
    """Each once, with 1.0 as 1: numbers in order, or words with the negative first."""
    spellings = {folded(text): text for text in sorted(texts, reverse=True)}
    numbers = [next(iter(readings(text).values()), None) for text in spellings]
    if None in numbers:
        return [spellings[key] for key in sorted(spellings, key=lambda key: (key not in _NEGATIVE, key))]
    return [f"{number.normalize() + 0:f}" for number in sorted({number for number in numbers if number is not None})]


def _whole_numbers(texts: Iterable[str], most: int) -> bool:
    values: set[Decimal] = set()
    for text in texts:
        values.add(next(iter(readings(text).values())))
        if len(values) > most:
            return False
    return all(value == value.to_integral_value() for value in values)


def _digits(texts: Iterable[str]) -> bool:
    """Codes for categories are small, where a few ages or doses need not be."""
    return all(len(name.lstrip("-")) == 1 for name in _names(texts))


def _guess_kind(draft: Draft, sources: Sequence[Source], columns: Sequence[list[int]]) -> None:
    texts, reason = list[str](), ""
    for source, own in zip(sources, columns, strict=True):
        found, why = _labels(source, own)
        texts, reason = [*texts, *map(Spellings(source.site), found)], reason or why
    if reason:
        findings = {name for text in texts for name in split_findings(text) if folded(name) not in NO_FINDING}
        draft.guess("kind", "multi-label", reason)
        draft.values["classes"] = _names(findings)
        return
    tabulated = any(source.sheet for source in sources)
    if texts and all(map(readings, texts)) and not _whole_numbers(texts, _MOST_NUMBERED_CLASSES if tabulated else 1000):
        draft.guess("kind", "regression", "the labels are numbers with many values")
        parts = [
            _numbers(s, own[0]) if s.sheet else np.array(s.labels, float)
            for s, own in zip(sources, columns, strict=True)
        ]
        draft.values["scale"] = {draft.values.get("target", "label"): _scale(np.concatenate(parts))}
    else:
        draft.guess("kind", "classification", "each sample has one of a few labels")
        draft.values["classes"] = classes = _names(filter(None, texts))
        if len(classes) < 2 or (tabulated and len(classes) > max(_MOST_CATEGORIES, sum(map(len, sources)) // 2)):
            where = (
                f"column {draft.values['target']!r}" if "target" in draft.values else sources[0].draft.values["data"]
            )
            raise DataError(f"{where} has {len(classes)} distinct label(s), so it is no target: name one with --target")
    for source, own in zip(sources, columns, strict=True):
        if source.sheet and len(own) == 1 and (blank := len(source.sheet) - _cells(source.sheet, own[0]).total()):
            source.draft.guess("skip-unlabelled", True, f"{blank} of {len(source.sheet)} rows have no label")


def _labels(source: Source, columns: list[int]) -> tuple[list[str], str]:
    """A source's distinct labels, and why it is multi-label if it is."""
    sheet, several = source.sheet, "a sample can have several labels"
    if sheet is None:
        assert source.labels is not None
        if source.labels.ndim == 1:
            return list(map(str, np.unique(source.labels).tolist())), ""
        return list(map(str, range(source.labels.shape[1]))), "" if (source.labels.sum(1) == 1).all() else several
    if len(columns) > 1:
        marks = np.array([*MARKS.values(), np.nan])
        marks = marks[np.nan_to_num([sheet.codes(column, list(MARKS)) for column in columns], nan=-1).astype(int)]
        names = [sheet.header[column] for column in columns]
        if ((marks == 1).sum(0) == 1).all():
            return names, ""
        if (np.isnan(marks).any(1) & ~(marks == 0).any(1)).any():
            source.draft.guess("labels", {"": "0"}, "some columns never say 0, so a blank is taken for absent")
        return names, "there is a column for each finding"
    texts = list(_cells(sheet, columns[0]))
    if _are_lists(texts):
        return texts, several
    if source.files:
        labels = Counter(file for file, _ in set(zip(source.files, map(folded, sheet.text(columns[0])), strict=True)))
        disputed, findings = sum(count > 1 for count in labels.values()), set(map(folded, texts)) - set(NO_FINDING)
        if disputed > (1 - _MOSTLY) * len(labels) and len(findings) > 2:
            return texts, f"{disputed} image(s) have several rows with different labels"
        if disputed:
            source.draft.guess("skip-unlabelled", True, f"{disputed} image(s) have rows whose labels conflict")
    return texts, ""


def _are_lists(texts: Sequence[str]) -> bool:
    """A comma may belong to one name or one number, so it parts a list only of names that occur alone too."""
    lists = [list(map(folded, split_findings(text))) for text in texts if not readings(text)]
    alone = {names[0] for names in lists if len(names) == 1}
    marked = any(re.search(r"[|;]|^\[['\"].*,", text) for text in texts)
    return marked or any(len(names) > 1 and alone.issuperset(names) for names in lists)


def _guess_inputs(draft: Draft, sources: Sequence[Source]) -> None:
    sheets = [source.sheet for source in sources if source.sheet]
    places: dict[str, dict[int, int]] = {}
    for index, (source, sheet) in enumerate(zip(sources, sheets, strict=True)):
        sheet.preload(sheet.sample)
        for column in sheet.sample.keys() - source.taken:
            places.setdefault(column_key(sheet.header[column]), {})[index] = column
    ids = [patients.id_like(sheet, ()) for sheet in sheets]
    numeric, categorical, scale, left_out = [], {}, {}, dict[str, list[str]]()
    for own in sorted(places.values(), key=lambda own: next(iter(own.items()))):
        first, column = next(iter(own.items()))
        name = sheets[first].header[column]
        cells = sum((_cells(sheets[index], column) for index, column in own.items()), Counter[str]())
        wordy = [text for text in cells if not readings(text)]
        numbers = sum(map(cells.__getitem__, wordy)) <= (1 - _MOSTLY) * cells.total() and len(wordy) < len(cells) / 2
        many = len(cells) > min(_MOST_CATEGORIES, cells.total() / len(own) / 2)
        if len(own) < len(sheets):
            why = "some sites lack them (a site's columns key gives its own names)"
        elif len(cells) < 2:
            why = "they never vary"
        elif (many and (not numbers or column in ids[first])) or "date" in words(name).split():
            why = "they look like ids, dates or free text"
        elif not numbers or (not wordy and _whole_numbers(cells, _MOST_NUMBERED_CATEGORIES) and _digits(cells)):
            categorical[name] = _names(cells)
            continue
        else:
            numeric.append(name)
            scale[name] = _scale(np.concatenate([_numbers(sources[index], column) for index, column in own.items()]))
            continue
        left_out.setdefault(why, []).append(name)
    if not numeric and not categorical:
        raise DataError(f"{sheets[0].path} names no images, and has no column that all sites could use as an input")
    caution = "take out any that is not known at the time of prediction"
    if numeric:
        draft.guess("numeric", numeric, caution)
    if categorical:
        draft.guess("categorical", categorical, caution)
    draft.values["scale"] = scale | draft.values.get("scale", {})
    draft.remarks += [f"Left out, since {why}: {', '.join(names)}" for why, names in left_out.items()]


def _numbers(source: Source, column: int) -> np.ndarray:
    """A column's measurements. What is none goes into the site's `missing`."""
    sheet, draft = source.sheet, source.draft
    assert sheet
    codes = [text for text in _cells(sheet, column) if not readings(text)]
    if limit := next((text for text in codes if text.startswith(("<", ">", "≤", "≥"))), None):
        draft.remarks.append(
            f"Limits such as {limit} in {sheet.header[column]} are read as no value. Write numbers to keep them."
        )
    mark = next(iter(sheet.first_mark([column, *sheet.sample])), None)  # as when the columns are read together
    declared = sheet.site.model_copy(update={"missing": (*sheet.missing(column).names, *codes), "decimal": mark})
    values = replace(sheet, site=declared).numbers([column])[:, 0]
    numbered = missing_codes(values)
    if codes := [*codes, *(f"{code:.15g}" for code in numbered)]:
        draft.guess("missing", {}, "these look like codes for no value")
        if "missing" in draft.guesses:
            draft.values["missing"][sheet.header[column]] = codes
    return values[~np.isin(values, numbered)]


def _scale(values: np.ndarray) -> tuple[float, float]:
    """The mean and deviation as round figures, since the task travels to every site."""
    known = values[~np.isnan(values)]
    deviation = float(f"{known.std():.2g}") or 1.0
    return round(float(known.mean()), 1 - int(np.floor(np.log10(deviation)))), deviation
