"""A site's own table of settings. `docs/reference/data.md` describes each key."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedekd_app.config.sections import (
    IF_SET,
    SMALLEST_CELL,
    ModelName,
    Names,
    Positive,
    Real,
    Section,
    Whole,
    refuse_repeats,
    suggest,
)


def _pattern(text: str | None) -> str | None:
    try:
        re.compile(text or "")
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple | dict) else [value]


Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_more)]
# A study's cells are named by a digest of these settings, so a key that is unused must not change it.
_IF_SET = Field(exclude_if=lambda value: not value)
_NOT_READING = {
    "data", "join", "unlabelled", "model", "code_dir", "encoder_weights", "image_dir", "share_class_counts",
    "confirmed", "withheld", "lacks", "own_columns",
}  # fmt: skip


class Conversion(Section):
    """From a site's units to the task's: subtract, then multiply and divide, then add."""

    subtract: Real = 0
    multiply: Positive = 1
    divide: Positive = 1
    add: Real = 0
    #: Only the numbers above or below these, as the file has them.
    above: Annotated[Real | None, IF_SET] = None
    below: Annotated[Real | None, IF_SET] = None
    #: Only the numbers with this unit, which follows each of them, or else stands in the column `unit_column`.
    unit: Annotated[str | None, IF_SET] = None
    unit_column: Annotated[str | None, IF_SET] = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_factor(cls, given: Any) -> Any:
        keys = [name.replace("_", "-") for name in cls.model_fields]
        for key in given if isinstance(given, dict) else ():
            if key.replace("_", "-") not in keys:
                raise ValueError(f"{key!r} is no key of a conversion; {suggest(key, keys)}")
        return given if isinstance(given, dict | Conversion) else {"multiply": given}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.unit_column and self.unit is None:
            raise ValueError("unit-column needs unit, to say which of its rows are meant")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"no number is above {self.above:g} and below {self.below:g}")
        return self


Conversions = Annotated[
    tuple[Conversion, ...], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]


class Site(Section):
    """What a site decides for itself."""

    data: Path | None = None
    unlabelled: Path | None = None
    model: ModelName | None = None
    code_dir: Path | None = None
    encoder_weights: Annotated[Path | None, _IF_SET] = None
    sheet: Annotated[str | None, _IF_SET] = None
    join: Annotated[Path | None, _IF_SET] = None
    join_on: Annotated[Texts, _IF_SET] = ()
    join_sheet: Annotated[str | None, _IF_SET] = None
    lacks: Annotated[Names, _IF_SET] = ()
    own_columns: Annotated[Names, _IF_SET] = ()
    rename: Annotated[dict[str, str], _IF_SET] = {}
    values: Annotated[dict[str, dict[str, str]], _IF_SET] = {}
    #: The `values` of the outcome, which class folders and a column for each class give no one name.
    labels: Annotated[dict[str, str], _IF_SET] = {}
    units: Annotated[dict[str, Conversions], _IF_SET] = {}
    lists: Annotated[Texts, _IF_SET] = ()
    parts: Annotated[dict[str, Texts], _IF_SET] = {}
    fill_down: Annotated[Texts, _IF_SET] = ()
    row_names: Annotated[bool | None, IF_SET] = None
    missing: Annotated[tuple[str, ...] | dict[str, Texts], BeforeValidator(_one_or_more), _IF_SET] = ()
    skip_unlabelled: Annotated[bool, _IF_SET] = False
    image_column: Annotated[str | None, _IF_SET] = None
    image_dir: Annotated[Path | None, _IF_SET] = None
    ignore: Annotated[Texts, _IF_SET] = ()
    patient: Literal[False] | str | tuple[str, ...] | None = None
    patient_pattern: Annotated[str | None, AfterValidator(_pattern), _IF_SET] = None
    split_column: Annotated[str | None, _IF_SET] = None
    groups: Annotated[Names, _IF_SET] = ()
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    window: tuple[Real, Real] | None = None
    skip_unreadable: bool = False
    share_class_counts: bool = False
    smallest_cell: Annotated[Whole, Field(ge=SMALLEST_CELL, exclude_if=lambda n: n == SMALLEST_CELL)] = SMALLEST_CELL
    confirmed: Annotated[Texts, _IF_SET] = ()
    #: Only in a plan that is sent: see `as_sent`.
    withheld: Annotated[tuple[str, ...], _IF_SET] = ()

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, given: Any) -> Any:
        """Release 0.2 stored `rename` as `columns`, in settings and in exported models."""
        if not isinstance(given, dict) or "columns" not in given:
            return given
        old, new = given["columns"], given.get("rename", {})
        rename = old | new if isinstance(old, dict) and isinstance(new, dict) else new or old
        return {key: value for key, value in given.items() if key != "columns"} | {"rename": rename}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        refuse_repeats(self.own_columns, "own-columns")
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window is [black, white], and black must be the smaller")
        for name, entries in self.values.items():
            meanings: dict[str, str] = {}
            for own, shared in entries.items():
                if meanings.setdefault(own.strip().casefold(), shared) != shared:
                    raise ValueError(f"values.{name} gives {own!r} two meanings (letter case does not count)")
        if self.patient_pattern and self.patient is False:
            raise ValueError("patient-pattern finds patients, and patient = false says that there are none")
        return self

    def as_sent(self) -> "Site":
        """For others: which keys it sets, so that none is forgotten in site.toml, but not what they hold."""
        return Site(model=self.model, lacks=self.lacks, withheld=tuple(Site().unset_keys(self)))

    def unset_keys(self, other: "Site") -> list[str]:
        """The keys for reading data that only `other` sets. Paths are not among them, since they differ by machine."""
        own = self.model_dump(exclude_defaults=True).keys() | {key.replace("_", "-") for key in self.model_fields_set}
        theirs = other.model_dump(exclude_defaults=True, exclude=_NOT_READING)
        return [key for key in (*theirs, *other.withheld) if key not in own]

    def admit_targets(self, columns: Sequence[str]) -> None:
        """Told which columns the labels are about to be read from. Only a deployed site may refuse them."""
