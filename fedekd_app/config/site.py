"""A site's own table of settings."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from fedekd_app.config.sections import ModelName, Real, Section


class Site(Section):
    """What a site decides for itself."""

    data: Path | None = None
    unlabelled: Path | None = None
    model: ModelName | None = None
    code_dir: Path | None = None
    patient: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    window: tuple[Real, Real] | None = None
    skip_unreadable: bool = False
    share_class_counts: bool = False

    @model_validator(mode="after")
    def _window_rises(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window is [black, white], and black must be the smaller")
        return self
