"""A doubt about a site's data that would change the result, and how whoever reads the data raises one."""

import logging
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fedekd_app.config.notation import printable, toml_value
from fedekd_app.config.site import Site
from fedekd_app.data.text import folded
from fedekd_app.errors import DataError

_LONGEST_SETTING = 200

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Question:
    #: What the site's `confirmed` lists to say that the data is right as it is.
    key: str
    #: What was seen, and why it matters.
    text: str
    #: The site keys of the likelier reading. With none, that is the data as it is.
    guess: Mapping[str, Any] = field(default_factory=dict)
    #: An input that the likelier reading does without.
    drop: str = ""

    @property
    def sentences(self) -> str:
        return self.text if self.text.endswith((".", "?")) else f"{self.text}."

    @property
    def change(self) -> str:
        keys = " and ".join(f"{key} = {toml_value(value)}" for key, value in self.guess.items())
        return textwrap.shorten(keys, _LONGEST_SETTING, placeholder=" …")

    @property
    def confirmation(self) -> str:
        return f"add {toml_value(self.key)} to the site's confirmed"

    def __str__(self) -> str:
        remedy = f" If so, set the site's {self.change}." if self.guess else ""
        remedy += " If so, take it out of the task." if self.drop else ""
        return printable(f"{self.sentences}{remedy} If the data is right as it is, {self.confirmation}.")


def ask(key: str, text: str, guess: Mapping[str, Any] | None = None) -> None:
    """It stops `check` and `run` until it is answered. Where nothing is trained, as in `predict`, it is a warning."""
    log.warning("%s", printable(text), extra={"question": Question(key, text, guess or {})})


@contextmanager
def collected_questions() -> Iterator[list[Question]]:
    found: list[Question] = []

    def collect(record: logging.LogRecord) -> bool:
        if (question := getattr(record, "question", None)) and question not in found:
            found.append(question)
        return question is None

    log.filters.insert(0, collect)  # the innermost collector comes first
    try:
        yield found
    finally:
        log.removeFilter(collect)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Hold back the site's warnings, for a command to show in its own way."""
    found: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and record.getMessage() not in found:
            found.append(record.getMessage())
        return record.levelno != logging.WARNING

    log.filters.insert(0, collect)
    try:
        yield found
    finally:
        log.removeFilter(collect)


def unanswered(questions: Iterable[Question], site: Site) -> list[Question]:
    confirmed = set(map(folded, site.confirmed))
    return [question for question in questions if folded(question.key) not in confirmed]


def refuse(questions: list[Question], where: str = "") -> None:
    if questions:
        listed = "".join(f"\n- {question}" for question in questions)
        raise DataError(f"{where}{len(questions)} question(s) about the data must be answered first:{listed}")
