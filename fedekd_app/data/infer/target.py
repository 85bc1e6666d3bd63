"""What is to be predicted: the column, the kind of task, and which class is the one to find."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedekd_app.config.notation import toml_value
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.harmonization.lexicon import TARGETS, asks_if_well, concern, in_order, meanings, plain
from fedekd_app.data.infer.harmonization.spellings import agree
from fedekd_app.data.infer.inputs import MOST_CATEGORIES
from fedekd_app.data.infer.source import Source
from fedekd_app.data.labels import MARKS, NO_FINDING, outcome_recoding
from fedekd_app.data.tables.kinds import written_as_lists
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import Vocabulary, folded, readings, split_list, words
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

_DESCRIPTIVE = ("sex", "gender", "male", "female", "is male", "is female")
_MOST_NUMBERED_CLASSES = 10
_FEW_DISPUTED = 0.1
_EITHER_WAY = re.compile(r"survival|censor|respon|success|remission")


def named_target(source: Source, target: str | None) -> int | None:
    """The column whose name says that it is the one to predict."""
    if target:
        return source.place_of(target)
    filled = [place for place in source.unused if source.columns[place].kind != "empty"]
    names = {place: words(source.columns[place].name) for place in filled}
    for name in TARGETS:
        exact = [place for place in names if names[place] == name]
        if exact and (name != "y" or "x" not in names.values()):  # with an x, it is a box's corner
            return exact[0]
    return None


def label_columns(task: Draft, source: Source, target: str | None) -> list[int]:
    assert source.sheet
    if target:
        return [source.sheet.require(target, "correct --target, or name this site's column with --set rename.NAME=")]
    if (named := named_target(source, None)) is not None:
        return [named]
    names = {place: words(source.columns[place].name) for place in source.unused}
    filled = [place for place in names if source.columns[place].kind != "empty"]
    plain = [place for place in filled if not source.is_id(place) and names[place] not in _DESCRIPTIVE]
    marks = Vocabulary(MARKS)
    flags = [place for place in plain if source.files and all(map(marks.matches, source.texts(place)))]
    if len(flags) > 1:
        return flags
    near = [place for place in plain if not set(TARGETS[:-1]).isdisjoint(names[place].split())]
    near = [place for place in near if 1 < len(source.profile(place).counts) <= MOST_CATEGORIES]
    ends = [place for place in (*plain[-1:], *plain[:1]) if len(source.profile(place).counts) == 2]
    if not (likely := near[-1:] or flags or ends[:1] or plain[-1:] or filled[-1:]):
        raise DataError(f"{source.sheet.path} has no column that could be a label")
    last = likely == plain[-1:] and (len(source.profile(likely[0]).counts) == 2 or len(plain) == 1)
    if not (last or flags or (len(near) == 1 and likely == plain[-1:])):
        name = source.columns[likely[0]].name
        task.ask("target", f"Is {name!r} the column to predict? If not, run init again with --target NAME.")
    return likely


def infer_kind(task: Draft, sources: Sequence[Source]) -> None:
    name = task.values.get("target", "label")
    found = [labels_of(source, name) for source in sources]
    if reason := next((why for _, why in found if why), ""):
        findings = {item for own, _ in found for text in own for item in split_list(text)}
        task.guess("kind", "multi-label", reason)
        spellings = {folded(item): item for item in sorted(findings, reverse=True)}
        task.values["classes"] = in_order(item for key, item in spellings.items() if key not in NO_FINDING)
        task.guess("metric", "auroc", "averaged over the labels, it gives a rare finding its due")
    elif _are_measured(sources, [own for own, _ in found]):
        task.guess("kind", "regression", "the labels are numbers with many values")
        task.guess("metric", "rmse", "the typical error, in the target's units")
    else:
        task.guess("kind", "classification", "each sample has one of a few labels")
        infer_classes(task, name, sources, [own for own, _ in found])
        task.guess("metric", "log-loss", "it tells a gain from chance with fewer patients than accuracy or auroc do")


def map_classes(task: Task, source: Source) -> None:
    """The site's spellings of a given task's classes."""
    if task.coarse.exclusive and len(source.targets) < 2 and not source.numbers_its_classes:
        agree(task.target_name, [source], [labels_of(source, task.target_name)[0]], task.classes, outcome=True)


def infer_classes(task: Draft, name: str, sources: Sequence[Source], counts: Sequence[Counter[str]]) -> None:
    distinct = len({folded(text) for own in counts for text in own})
    tabulated = any(source.sheet for source in sources)
    if distinct < 2 or (tabulated and distinct > max(MOST_CATEGORIES, sum(map(len, sources)) // 2)):
        where = f"column {name!r}" if "target" in task.values else sources[0].draft.values["data"]
        raise DataError(f"{where} has {distinct} distinct label(s), so it is no target: name one with --target")
    if any(source.numbers_its_classes for source in sources):  # so their order is not ours to choose
        task.values["classes"] = in_order({text for own in counts for text in own})
        return
    shared = agree(name, sources, counts, outcome=True)
    if len(classes := in_order(shared)) != 2:
        task.values["classes"] = classes
        return
    classes, sure = _sought_last(name, classes, shared)
    task.guess("classes", classes, "the second is the one to find: sensitivity and thresholds are for it")
    if not sure:
        seen = " and ".join(f"{text!r} ({shared[text]:,})" for text in classes)
        task.ask(
            "classes",
            f"The classes are {seen}. Is {classes[1]!r} the one to find, which sensitivity, thresholds and odds are "
            f"for? It comes second. If not, write classes = {toml_value(classes[::-1])}.",
        )


def _sought_last(name: str, classes: list[str], counts: Counter[str]) -> tuple[list[str], bool]:
    """And whether that is the only sensible order."""
    meant = meanings(classes)
    family = meant[classes[0]][0] if len(meant) == 2 else ""
    if family == "answer" or list(map(plain, classes)) == ["-1", "1"]:
        if asks_if_well(name):
            return classes[::-1], False
        if not _EITHER_WAY.search(words(name)):
            return classes, True
    if list(map(plain, classes)) == ["1", "2"] and words(name) in ("status", "event", "vital status"):
        return classes, False  # as R's survival tables have it
    if family in ("life", "tumour", "course", "degree"):
        return sorted(classes, key=meant.__getitem__), True
    concerns = [concern(text) for text in classes]
    if family != "answer" and None not in concerns and concerns[0] != concerns[1]:
        return sorted(classes, key=lambda text: concern(text) or 0), True
    return sorted(classes, key=lambda text: -counts[text]), False


def _are_measured(sources: Sequence[Source], counts: Sequence[Counter[str]]) -> bool:
    if any(source.sheet and len(source.targets) == 1 and not own for source, own in zip(sources, counts, strict=True)):
        return any(
            source.profile(source.targets[0]).numeric and not own for source, own in zip(sources, counts, strict=True)
        )
    if not all(readings(text) for own in counts for text in own):
        return False
    values = {next(iter(readings(text).values())) for own in counts for text in own}
    most = _MOST_NUMBERED_CLASSES if any(source.sheet for source in sources) else 1000
    return len(values) > most or any(value % 1 for value in values)


def labels_of(source: Source, name: str) -> tuple[Counter[str], str]:
    """How often a source has each label, unless they are many numbers, and why it is multi-label if it is."""
    sheet, several, recoding = source.sheet, "a sample can have several labels", outcome_recoding(source.site, name)
    if sheet is None:
        assert source.labels is not None
        if source.labels.ndim == 1:
            return Counter(filter(None, map(recoding, map(str, source.labels.tolist())))), ""
        counts = Counter({str(at): int(count) for at, count in enumerate((source.labels == 1).sum(0))})
        return counts, "" if (source.labels.sum(1) == 1).all() else several
    if len(source.targets) > 1:
        return _marked(source, sheet)
    counts = source.profile(place := source.targets[0]).counts
    if source.is_ticked(place) and not recoding(""):
        (mark,) = counts
        other = "0" if readings(mark) else "no"
        seen = f"Column {name!r} has only {mark!r} and blanks, so a blank may mean that the outcome did not come"
        source.propose(f"{name}: blank", seen, {"values": {name: {"": other}}}, open=True)
        return counts + Counter({other: source.columns[place].missing}), ""
    if written_as_lists([text for text in counts if not readings(text)]):
        return counts, several
    if source.files:
        labels = Counter(file for file, _ in set(zip(source.files, map(folded, sheet.text(place)), strict=True)))
        disputed, findings = sum(count > 1 for count in labels.values()), set(map(folded, counts)) - set(NO_FINDING)
        if disputed > _FEW_DISPUTED * len(labels) and len(findings) > 2:
            return counts, f"{disputed} image(s) have several rows with different labels"
        if disputed:
            source.draft.guess("skip-unlabelled", True, f"{disputed} image(s) have rows whose labels conflict")
    return counts, ""


def _marked(source: Source, sheet: Sheet) -> tuple[Counter[str], str]:
    codes = np.nan_to_num([sheet.codes(place, list(MARKS)) for place in source.targets], nan=-1).astype(int)
    marks = np.array([*MARKS.values(), np.nan])[codes]
    counts = Counter({sheet.header[at]: int((own == 1).sum()) for at, own in zip(source.targets, marks, strict=True)})
    if ((marks == 1).sum(0) == 1).all():
        return counts, ""
    if (np.isnan(marks).any(1) & ~(marks == 0).any(1)).any():
        source.extend({"values": {"label": {"": "0"}}}, "some columns never say 0, so a blank is taken for absent")
    return counts, "there is a column for each finding"
