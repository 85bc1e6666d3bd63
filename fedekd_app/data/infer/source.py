"""One site's data, as far as it has been made out."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedekd_app.config.loading import validate
from fedekd_app.config.site import Site
from fedekd_app.data import patients
from fedekd_app.data.images.image_lists import listed_images
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.profiles import Profile
from fedekd_app.data.labels import outcome_recoding
from fedekd_app.data.questions import Question, unanswered
from fedekd_app.data.tables.cells import UnclearError
from fedekd_app.data.tables.columns import Column, describe
from fedekd_app.data.tables.sheets import Sheet, read_sheet
from fedekd_app.data.validation.analytes import quantity_named
from fedekd_app.tasks.task import Task

_FEWEST_COUNTED = 20

Result = TypeVar("Result")


@dataclass(eq=False)
class Source:
    name: str
    #: The site's keys.
    draft: Draft
    sheet: Sheet | None = None
    #: The sheet's columns, as the site's keys so far have them read.
    columns: dict[int, Column] = field(default_factory=dict)
    #: Those that name images, patients or splits, or hold the labels; and the last of these alone.
    taken: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    #: Each row's or sample's image file.
    files: list[Path] = field(default_factory=list)
    #: Each sample's label, where there is no sheet.
    labels: np.ndarray | None = None
    #: Some of the images, as H×W×C bytes.
    images: list[np.ndarray] = field(default_factory=list)
    has_splits: bool = False
    #: How many there are, where a column or the paths say.
    named_patients: int = 0
    #: Whether the images name their own patients, as DICOM does.
    tagged: bool = False
    #: The keys of the doubts that no guess settles.
    _left_open: set[str] = field(default_factory=set)
    _profiles: dict[int, Profile] = field(default_factory=dict)
    _ids: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return len(set(self.files)) or len(self.sheet or (() if self.labels is None else self.labels))

    @property
    def patients(self) -> int:
        return self.named_patients or len(self)

    @property
    def site(self) -> Site:
        return validate(Site, self.draft.values)

    @property
    def numbers_its_classes(self) -> bool:
        return self.labels is not None and not self.files

    @property
    def unused(self) -> list[int]:
        return [place for place in self.columns if place not in self.taken]

    @property
    def free(self) -> list[int]:
        """What could be an input. A second file holds none."""
        return [place for place in self.unused if self.sheet and not self.sheet.joined(place)]

    def place_of(self, name: str) -> int | None:
        return next(iter(self.sheet.places(name)), None) if self.sheet else None

    def is_id(self, place: int) -> bool:
        return place in self._ids

    def is_ticked(self, place: int) -> bool:
        """A box that has one mark for yes, and is left blank for no."""
        return len(self.profile(place).counts) == 1 and self.columns[place].missing > len(self) / 20

    def profile(self, place: int) -> Profile:
        if place not in self._profiles:
            self._profiles[place] = Profile.of(self.columns[place])
        return self._profiles[place]

    def profiles(self) -> list[Profile]:
        """Of the columns that could be the same thing as another site's."""
        places = [place for place in self.unused if self.columns[place].kind not in ("date", "pair")]
        few = (
            place for place in places if not self.is_id(place) or 0 < len(self.profile(place).counts) < len(self) / 10
        )
        return list(map(self.profile, few))

    def texts(self, place: int) -> Counter[str]:
        """How often each of a column's values occurs, as it is spelt."""
        return self.profile(place).counts or self.columns[place].counts

    def extend(self, keys: Mapping[str, Any], why: str) -> None:
        if "missing" in keys and not isinstance(given := self.site.missing, dict) and given:
            self.draft.values["missing"] = {column.name: list(given) for column in self.columns.values()}
        self.draft.extend(keys, why)

    def take_up(self, question: Question) -> None:
        self.extend(question.guess, "see its question")
        self.draft.take_up(question)

    def leave_open(self, question: Question) -> None:
        """With nothing written for it, so that `check` asks it too, even after --accept-guesses."""
        self._left_open.add(question.key)
        self.draft.ask_further(question.key, f"{question} No guess settles this, so nothing is written for it.")

    def is_new(self, question: Question) -> bool:
        return question.key not in self._left_open and bool(unanswered([question], self.site))

    def propose(self, subject: str, text: str, keys: Mapping[str, Any], *, open: bool) -> None:
        self.extend(keys, "see its question" if open else text)
        if open:
            change = Question(subject, text, keys).change
            self.draft.ask(subject, f"{text.removesuffix('.')}. Is this right: {change}? If not, change it.")

    def despite_doubt(self, read: Callable[[], Result]) -> Result:
        """Where a file has two readings, go on with the likelier, and leave that as an open question."""
        while True:
            try:
                return read()
            except UnclearError as doubt:
                if not doubt.guess.keys().isdisjoint(self.draft.values):
                    raise
                self.propose(next(iter(doubt.guess)), str(doubt), doubt.guess, open=True)

    def read(self, path: Path) -> Sheet:
        return self.despite_doubt(lambda: read_sheet(path, self.site))

    def reread(self) -> None:
        """Its columns keep their places, since new ones come last."""
        assert self.sheet
        path = self.sheet.path
        if self.sheet.site != self.site or not self.columns:
            self.sheet, self.columns = self.despite_doubt(lambda: self._described(path))
            self._profiles, self._ids = {}, set(patients.id_like(self.sheet, ()))
            self._ids |= {place for place, column in self.columns.items() if _counts_the_rows(column)}

    def _described(self, path: Path) -> tuple[Sheet, dict[int, Column]]:
        sheet = self.sheet if self.sheet and self.sheet.site == self.site else read_sheet(path, self.site)
        if self.files:
            sheet, _, _, self.files = listed_images(sheet)
        return sheet, describe(sheet)

    def skip_unlabelled(self, task: Task) -> None:
        if len(self.targets) == 1 and not task.coarse.target_shape:
            recoded = "" in outcome_recoding(self.site, task.target_name).entries.values()
            coded = isinstance(missing := self.site.missing, dict) and task.target_name in missing
            blank = 0 if outcome_recoding(self.site, task.target_name)("") else self.columns[self.targets[0]].missing
            for place in (self.place_of(name) for name in task.measures if name != task.target_name):
                blank = max(blank, 0 if place is None else self.columns[place].missing)
            if blank or recoded or coded:
                count = f"{blank} of {len(self.sheet or ())}" if blank else "some"
                self.draft.guess("skip-unlabelled", True, f"{count} rows have no label")


def _counts_the_rows(column: Column) -> bool:
    if column.numbers is None or len(column.numbers) < _FEWEST_COUNTED or quantity_named(column.name):
        return False
    counted = column.numbers[0] in (0, 1) or column.numbers[0] > 999
    return bool(counted and (np.diff(column.numbers[:1000]) == 1).mean() > 0.9)
