"""Each row's target, from a label file in any of the usual layouts."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data.sheets import Sheet
from fedekd_app.data.spelling import Vocabulary, folded, readings
from fedekd_app.errors import DataError

TARGET_NAMES = ("label", "class", "target")
NO_FINDING = ("no finding", "no findings", "normal", "none", "healthy")
SEPARATORS = r"[|;,]"
#: How a column for one class says yes, no, or, as CheXpert's -1 does, that the reader was unsure.
MARKS = {"1": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "no": 0, "n": 0, "false": 0, "-1": np.nan, "uncertain": np.nan}

log = logging.getLogger("fedekd.site")


def target_type(task: Task) -> type:
    return np.float64 if task.regression or task.multi_label else np.int64


def target_names(task: Task) -> tuple[str, ...]:
    return (task.target,) if task.target else TARGET_NAMES


class Spellings:
    """A site's `labels`: its own spelling of each of the task's."""

    def __init__(self, site: Site) -> None:
        self._own, self._shared = Vocabulary(site.labels), list(site.labels.values())

    def __call__(self, text: str) -> str:
        index = self._own.find(text)
        return text if index is None else self._shared[index]


def folder_target(name: str, classes: Vocabulary, task: Task, site: Site) -> float | None:
    name = Spellings(site)(name)
    if not task.regression:
        return classes.find(name)
    return float(number["."]) if "." in (number := readings(name)) else None


@dataclass(frozen=True)
class LabelColumns:
    """One column that names each row's class, or one column for each class."""

    task: Task
    single: int | None
    by_class: Mapping[int, int]

    @classmethod
    def of(cls, sheet: Sheet, task: Task) -> "LabelColumns":
        if (single := sheet.find(*target_names(task))) is not None:
            sheet.site.admit_targets([task.target_name])
            return cls(task, single, {})
        classes, spelled = Vocabulary(task.classes), Spellings(sheet.site)
        renamed = {classes.find(spelled(name)): name for name in sheet.header if name and spelled(name) != name}
        found = {index: sheet.find(renamed.get(index, name)) for index, name in enumerate(task.classes)}
        by_class = {index: column for index, column in found.items() if column is not None}
        if len(by_class) < (1 if task.multi_label else 2):
            one_each = "" if task.regression else ", nor a column for each class"
            remedy = f'set task.target, or the site\'s columns = {{ "ITS NAME HERE" = "{task.target_name}" }}'
            raise sheet.lacks(" or ".join(map(repr, target_names(task))) + one_each, remedy)
        sheet.site.admit_targets([task.classes[index] for index in by_class])
        return cls(task, None, by_class)

    @property
    def columns(self) -> list[int]:
        return list(self.by_class.values()) if self.single is None else [self.single]

    def read(self, sheet: Sheet) -> np.ndarray:
        """Class indices or values, or rows × classes for multi-label. NaN stands for no label."""
        sheet.preload(self.columns)
        if self.single is None:
            return self._marks(sheet) if self.task.multi_label else self._one_hot(sheet)
        if self.task.multi_label:
            return self._findings(sheet, self.single)
        missing, spelled = sheet.missing(self.single), Spellings(sheet.site)
        if self.task.regression and not sheet.site.labels:
            return sheet.numbers([self.single])[:, 0]
        classes = Vocabulary(self.task.classes)

        def target(text: str) -> float:
            label = spelled(text)
            if (index := classes.find(label)) is not None:
                return index
            if missing.matches(label):
                return np.nan
            if self.task.regression and "." in (number := readings(label)):
                return float(number["."])
            problem = "is not a number" if self.task.regression else classes.objection(label)
            raise ValueError(f"{problem}; the site's labels can say what it means")

        return sheet.convert(self.single, target)

    def unlabelled(self, sheet: Sheet) -> np.ndarray:
        """Which rows have no label, if the site lets them be left out."""
        if self.task.regression:  # told from the text, since the table's other columns may settle the decimal mark
            missing, spelled = sheet.missing(self.columns[0]), Spellings(sheet.site)
            blank = sheet.convert(self.columns[0], lambda text: bool(missing.matches(spelled(text))), bool)
        elif self.task.multi_label and not sheet.site.skip_unlabelled:
            return np.zeros(len(sheet), bool)
        else:
            blank = np.isnan(self.read(sheet)).reshape(len(sheet), -1).all(1)
        if blank.all():
            raise DataError(f"{sheet.path}: no row has a label in column {sheet.header[self.columns[0]]!r}")
        if blank.any() and not sheet.site.skip_unlabelled:
            row = int(blank.argmax())
            remedy = f"set the site's skip-unlabelled = true to leave out the {blank.sum()} such row(s)"
            if self.single is None:
                raise DataError(f"{sheet.path}, line {sheet.line(row)} marks none of the task's classes: {remedy}")
            raise sheet.error(self.single, row, f"is a missing label: {remedy}, or give it a class in its labels")
        if blank.any():
            log.warning("%s: %d of %d rows have no label, and are left out", sheet.path, blank.sum(), len(sheet))
        return blank

    def _marks(self, sheet: Sheet) -> np.ndarray:
        marks, values, spelled = Vocabulary(MARKS), list(MARKS.values()), Spellings(sheet.site)
        found = np.full((len(sheet), len(self.task.classes)), np.nan)
        for index, column in self.by_class.items():

            def mark(text: str, missing: Vocabulary = sheet.missing(column)) -> float:  # noqa: B008 (one a column)
                if missing.matches(spelled(text)):
                    return np.nan
                if (known := marks.find(spelled(text))) is None:
                    raise ValueError("is not 1, 0, -1 for uncertain, or blank; the site's labels can say what it means")
                return values[known]

            found[:, index] = sheet.convert(column, mark)
        return found

    def _one_hot(self, sheet: Sheet) -> np.ndarray:
        marked = self._marks(sheet) == 1
        if (several := marked.sum(1) > 1).any():
            row = int(several.argmax())
            names = " and ".join(np.array(self.task.classes)[marked[row]])
            raise DataError(
                f"{sheet.path}, line {sheet.line(row)} marks {names}: "
                'if a sample can have several classes, set task.kind = "multi-label"'
            )
        return np.where(marked.any(1), marked.argmax(1), np.nan)

    def _findings(self, sheet: Sheet, column: int) -> np.ndarray:
        """Lists such as `Effusion|Mass`, where what is not listed is absent."""
        classes, spelled, missing = Vocabulary(self.task.classes), Spellings(sheet.site), sheet.missing(column)
        others: dict[str, None] = {}

        def findings(text: str) -> np.ndarray:
            present, text = np.zeros(len(classes.names)), spelled(text) or text
            whole = classes.find(text) is not None
            if not whole and missing.matches(text) and folded(text) not in NO_FINDING:
                return present + np.nan
            for name in [text] if whole else map(spelled, split_findings(text)):
                if (index := classes.find(name)) is not None:
                    present[index] = 1
                elif name and folded(name) not in NO_FINDING:
                    others[name] = None
            return present

        found = sheet.convert(column, findings)
        unseen = [name for name, seen in zip(classes.names, (found == 1).any(0), strict=True) if not seen]
        listing = f"{sheet.path}, column {sheet.header[column]!r} lists {', '.join(list(others)[:20])}"
        if others and unseen:
            raise DataError(
                f"{listing}, which the task lacks, and never {', '.join(unseen)}: "
                "in the site's labels, give each the task's name for it, or \"\" to pass over it"
            )
        if others:
            log.warning("%s, which are not among the task's classes and are passed over", listing)
        return found


def split_findings(text: str) -> list[str]:
    return [name for part in re.split(SEPARATORS, text) if (name := part.strip(" []'\""))]
