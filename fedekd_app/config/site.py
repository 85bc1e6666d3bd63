"""A site's own table of settings. `docs/data.md` describes each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from fedekd_app.config.sections import ModelName, Names, Real, Section


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple | dict) else [value]


Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_more)]


class Site(Section):
    """What a site decides for itself."""

    data: Path | None = None
    unlabelled: Path | None = None
    model: ModelName | None = None
    code_dir: Path | None = None
    sheet: str | None = None
    columns: dict[str, str] = {}
    labels: dict[str, str] = {}
    missing: Annotated[tuple[str, ...] | dict[str, Texts], BeforeValidator(_one_or_more)] = ()
    skip_unlabelled: bool = False
    image_column: str | None = None
    image_dir: Path | None = None
    ignore: Texts = ()
    patient: Literal[False] | str | None = None
    patient_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    split_column: str | None = None
    groups: Names = ()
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
