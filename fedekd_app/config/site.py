"""A site's own table of settings. `docs/data.md` describes each key."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedekd_app.config.sections import ModelName, Names, Real, Section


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
_NOT_READING = {"data", "unlabelled", "model", "code_dir", "encoder_weights", "image_dir", "share_class_counts"}


class Site(Section):
    """What a site decides for itself."""

    data: Path | None = None
    unlabelled: Path | None = None
    model: ModelName | None = None
    code_dir: Path | None = None
    encoder_weights: Annotated[Path | None, _IF_SET] = None
    sheet: Annotated[str | None, _IF_SET] = None
    columns: Annotated[dict[str, str], _IF_SET] = {}
    labels: Annotated[dict[str, str], _IF_SET] = {}
    missing: Annotated[tuple[str, ...] | dict[str, Texts], BeforeValidator(_one_or_more), _IF_SET] = ()
    skip_unlabelled: Annotated[bool, _IF_SET] = False
    image_column: Annotated[str | None, _IF_SET] = None
    image_dir: Annotated[Path | None, _IF_SET] = None
    ignore: Annotated[Texts, _IF_SET] = ()
    patient: Literal[False] | str | None = None
    patient_pattern: Annotated[str | None, AfterValidator(_pattern), _IF_SET] = None
    split_column: Annotated[str | None, _IF_SET] = None
    groups: Annotated[Names, _IF_SET] = ()
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    window: tuple[Real, Real] | None = None
    skip_unreadable: bool = False
    share_class_counts: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window is [black, white], and black must be the smaller")
        if self.patient_pattern and self.patient is False:
            raise ValueError("patient-pattern finds patients, and patient = false says that there are none")
        return self

    def lacks(self, other: "Site") -> list[str]:
        """The keys for reading data that only `other` sets. Paths are not among them, since they differ by machine."""
        own, theirs = (site.model_dump(exclude_defaults=True, exclude=_NOT_READING) for site in (self, other))
        return [key for key in theirs if key not in own]

    def admit_targets(self, columns: Sequence[str]) -> None:
        """Told which columns the labels are about to be read from. Only a deployed site may refuse them."""
