"""Each row's target, from a label file in any of the usual layouts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedekd_app.config.site import Site
from fedekd_app.data.tables.categories import codes_of
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import Recoding, Vocabulary, column_key, folded, readings, split_list
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

TARGET_NAMES = ("label", "class", "target")
NO_FINDING = ("no finding", "no findings", "normal", "none", "healthy")
#: How a column for one class says yes, no, or, as CheXpert's -1 does, that the reader was unsure.
MARKS = {"1": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "no": 0, "n": 0, "false": 0, "-1": np.nan, "uncertain": np.nan}

log = logging.getLogger("fedekd.site")


def target_names(task: Task) -> tuple[str, ...]:
    return (task.target_name,) if task.target or task.target_name != TARGET_NAMES[0] else TARGET_NAMES


def _renaming(name: str) -> str:
    return f'correct that name in the task, or set the site\'s rename = {{ "ITS NAME HERE" = "{name}" }}'


def outcome_recoding(site: Site, target: str = TARGET_NAMES[0]) -> Recoding:
    """The `values` that go by the task's name for the outcome, so that they need no column of that name."""
    tables = [site.labels, *(own for name, own in site.values.items() if column_key(name) == column_key(target))]
    return Recoding({own: shared for table in tables for own, shared in table.items()})


def folder_target(name: str, classes: Vocabulary, task: Task, site: Site) -> float | None:
    name = outcome_recoding(site, task.target_name)(name)
    if task.has_classes:
        return classes.find(name)
    return float(number["."]) if "." in (number := readings(name)) else None


@dataclass(frozen=True)
class LabelColumns:
    """One column that names each row's class or number, or one column for each class."""

    task: Task
    single: int | None
    by_class: Mapping[int, int]
    #: The column of the outcome's number, which is `single` itself or, as a time is, one beside it.
    measured: int | None = None

    @classmethod
    def of(cls, sheet: Sheet, task: Task) -> "LabelColumns":
        if (single := sheet.find(*target_names(task))) is not None:
            beside = [name for name in task.measures if name != task.target_name]
            sheet.site.admit_targets([*beside, task.target_name])
            measured = sheet.require(beside[0], _renaming(beside[0])) if beside else single
            return cls(task, single, {}, measured if task.measures else None)
        if not task.has_classes:
            raise sheet.lacks(" or ".join(map(repr, target_names(task))), _renaming(task.target_name))
        classes, spelled = Vocabulary(task.classes), outcome_recoding(sheet.site, task.target_name)
        renamed = {classes.find(spelled(name)): name for name in sheet.header if name and spelled(name) != name}
        found = {index: sheet.find(renamed.get(index, name)) for index, name in enumerate(task.classes)}
        by_class = {index: column for index, column in found.items() if column is not None}
        if len(by_class) < 1 + task.exclusive:
            names = " or ".join(map(repr, target_names(task)))
            raise sheet.lacks(f"{names}, nor a column for each class", _renaming(task.target_name))
        sheet.site.admit_targets([task.classes[index] for index in by_class])
        return cls(task, None, by_class)

    @property
    def columns(self) -> list[int]:
        beside = [] if self.measured is None or self.measured == self.single else [self.measured]
        return [*self._named, *beside]

    @property
    def _named(self) -> list[int]:
        """Those that go by the name of the task's target."""
        return list(self.by_class.values()) if self.single is None else [self.single]

    def marked(self, sheet: Sheet) -> Sheet:
        """The sheet that `read` and `unlabelled` take, in which the outcome's `values` apply to these columns."""
        entries = outcome_recoding(sheet.site, self.task.target_name).entries
        return replace(sheet, outcome=dict.fromkeys(self._named, entries))

    def read(self, sheet: Sheet, numbers: np.ndarray | None = None) -> np.ndarray:
        """The task's targets, where NaN stands for no label. `numbers` are the measured column's, if already read."""
        sheet.preload([column for column in self.columns if numbers is None or column != self.measured])
        return self.task.targets(_Cells(self, sheet, numbers))

    def unlabelled(self, sheet: Sheet) -> np.ndarray:
        """Which rows have no label, if the site lets them be left out."""
        column = self.columns[0]
        if self.measured is not None:  # from the text, since the table's other columns may settle the decimal mark
            missing, cells = sheet.missing(self.measured), sheet.number_texts(self.measured)
            blank = sheet.convert(self.measured, lambda text: bool(missing.matches(text)), bool, cells)
            column = self.measured if blank.any() else column
            blank = blank | np.isnan(self.read(sheet, np.zeros(len(sheet)))).reshape(len(sheet), -1).any(1)
        elif self.task.target_shape and not sheet.site.skip_unlabelled:
            return np.zeros(len(sheet), bool)
        else:
            blank = np.isnan(self.read(sheet)).reshape(len(sheet), -1).all(1)
        if blank.all():
            raise DataError(f"{sheet.path}: no row has a label in column {sheet.header[column]!r}")
        if blank.any() and not sheet.site.skip_unlabelled:
            row = int(blank.argmax())
            remedy = f"set the site's skip-unlabelled = true to leave out the {blank.sum()} such row(s)"
            if self.single is None:
                raise DataError(f"{sheet.path}, line {sheet.line(row)} marks none of the task's classes: {remedy}")
            raise sheet.error(column, row, f"is a missing label: {remedy}, or give it a meaning in its values")
        if blank.any():
            log.warning("%s: %d of %d rows have no label, and are left out", sheet.path, blank.sum(), len(sheet))
        return np.asarray(blank)


@dataclass(frozen=True)
class _Cells:
    columns: LabelColumns
    sheet: Sheet
    read: np.ndarray | None

    def numbers(self) -> np.ndarray:
        return self.sheet.numbers(self.columns.columns[-1:])[:, 0] if self.read is None else self.read

    def refuse_numbers(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise self.sheet.error(self.columns.columns[-1], int(wrong.argmax()), f"{problem} ({wrong.sum()} row(s))")

    def one_class(self, expected: str = "") -> np.ndarray:
        if self.columns.single is None:
            return self._one_hot()
        classes = Vocabulary(self.columns.task.classes)
        return codes_of(self.sheet, self.columns.single, classes, outcome=True, expected=expected)

    def any_classes(self) -> np.ndarray:
        return self._marks() if self.columns.single is None else self._findings(self.columns.single)

    def _marks(self) -> np.ndarray:
        marks, values = Vocabulary(MARKS), list(MARKS.values())
        found = np.full((len(self.sheet), len(self.columns.task.classes)), np.nan)
        for index, column in self.columns.by_class.items():
            codes = codes_of(self.sheet, column, marks, outcome=True, expected="1, 0, -1 for uncertain, or blank")
            found[:, index] = np.array([*values, np.nan])[np.nan_to_num(codes, nan=-1).astype(int)]
        return found

    def _one_hot(self) -> np.ndarray:
        marked = self._marks() == 1
        if (several := marked.sum(1) > 1).any():
            row = int(several.argmax())
            names = " and ".join(np.array(self.columns.task.classes)[marked[row]])
            raise DataError(
                f"{self.sheet.path}, line {self.sheet.line(row)} marks {names}: "
                'if a sample can have several classes, set task.kind = "multi-label"'
            )
        return np.where(marked.any(1), marked.argmax(1), np.nan)

    def _findings(self, column: int) -> np.ndarray:
        """Lists such as `Effusion|Mass`, where what is not listed is absent."""
        classes, spelled, missing = (
            Vocabulary(self.columns.task.classes),
            self.sheet.recoding(column),
            self.sheet.missing(column),
        )
        others: dict[str, None] = {}

        def findings(text: str) -> np.ndarray:
            present, text = np.zeros(len(classes.names)), spelled(text) or text
            whole = classes.find(text) is not None
            if not whole and missing.matches(text) and folded(text) not in NO_FINDING:
                return present + np.nan
            for name in [text] if whole else map(spelled, split_list(text)):
                if (index := classes.find(name)) is not None:
                    present[index] = 1
                elif name and folded(name) not in NO_FINDING:
                    others[name] = None
            return present

        found = self.sheet.convert(column, findings, cells=self.sheet.written(column))
        unseen = [name for name, seen in zip(classes.names, (found == 1).any(0), strict=True) if not seen]
        listing = f"{self.sheet.path}, column {self.sheet.header[column]!r} lists {', '.join(list(others)[:20])}"
        if others and unseen:
            raise DataError(
                f"{listing}, which the task lacks, and never {', '.join(unseen)}: "
                "in the site's values, give each the task's name for it, or \"\" to pass over it"
            )
        if others:
            log.warning("%s, which are not among the task's classes and are passed over", listing)
        return found
