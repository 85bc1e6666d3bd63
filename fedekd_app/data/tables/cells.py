"""A table as a file holds it, whatever the format, before any of the site's keys gives its cells a meaning."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedekd_app.errors import DataError

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_COLUMNS = 10_000
SAMPLE_ROWS = 200
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

#: For each column that is sought, the names that it may have.
Sought = Sequence[Collection[str]]


class UnclearError(DataError):
    """A file has two readings, and `guess` holds the site's keys for the likelier."""

    def __init__(self, text: str, guess: Mapping[str, Any]) -> None:
        super().__init__(text)
        self.guess = guess


@dataclass(frozen=True, kw_only=True)
class Cells(ABC):
    path: Path
    header: list[str]
    #: None where the file has no header, and the columns are named by their places.
    header_line: int | None
    #: For each row of data: its first line, its number among all the rows below the header, and how many cells it has.
    lines: np.ndarray
    numbers: np.ndarray
    widths: np.ndarray
    delimiter: str = ","
    #: Whether the file stores numbers as numbers, so that no decimal mark applies to them.
    typed: bool = False
    #: By column: a second header or variable label, the label of each code, and the codes declared to be no value.
    descriptions: Mapping[int, str] = field(default_factory=dict)
    labels: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    absent: Mapping[int, Collection[str]] = field(default_factory=dict)

    @abstractmethod
    def read(
        self, texts: Collection[int], numbers: Collection[int], mark: str, blanks: Callable[[int], list[str]]
    ) -> tuple[dict[int, pd.Categorical], dict[int, np.ndarray | None]]:
        """Some columns as text and others as numbers, or as None where a cell is neither a plain number nor blank."""

    @abstractmethod
    def first_rows(self) -> list[list[str]]:
        """Each column's first cells."""

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    @property
    def heading(self) -> str:
        """Where the columns' names are, to start a sentence."""
        return f"Line {self.header_line}" if self.header_line else "It has no header, so it"


def categorical(codes: np.ndarray, texts: Sequence[str] | np.ndarray) -> pd.Categorical:
    """Each row's text is `texts[code]`. The texts may repeat, and a code of -1 is the last."""
    if not (distinct := pd.Index(texts, dtype=object)).is_unique:
        merged, distinct = distinct.factorize()
        codes = merged[codes]
    return pd.Categorical.from_codes(codes % len(distinct), distinct, validate=False)


def recoded(cells: pd.Categorical, change: Callable[[str], str]) -> pd.Categorical:
    return categorical(cells.codes, list(map(change, cells.categories.tolist())))


def as_text(value: object) -> str:
    """A typed cell, written so that it has one reading."""
    if isinstance(value, float | Decimal):
        text = str(int(value)) if abs(float(value)) < 2**63 and value == int(value) else str(value)
        return f"{text}0" if _LIKE_THOUSANDS.fullmatch(text) else text
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class Added:
    """A column that the data's own file lacks: one of a second file, or a part of a cell that holds several things."""

    name: str
    #: Row for row with the data's file.
    texts: pd.Categorical
    #: For a second file's: that file, the column's place in it, and each row's line there, or 0 where it has none.
    file: Cells | None = None
    column: int = 0
    lines: np.ndarray | None = None
    #: The rows whose key is on several lines of that file, which differ in this column.
    disputed: np.ndarray | None = None
