"""The text of the files that `fedekd init` writes."""

import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedekd_app.config.notation import printable, toml_key, toml_value
from fedekd_app.data.infer.draft import Draft

HEAD = "# Written by `fedekd init`. Check each line that is marked as a guess. Paths are relative to this file."
_WIDTH = 118
#: In a task, each is a table of its own.
_TABLES = {
    "categorical": "",
    "scale": "centre and scale, which all sites must share",
    "units": 'what each site\'s numbers must be in; fill in any ""',
    "range": "the least and the most that are plausible; a site with a number outside must answer for it",
}
#: At a site, each has a line for each column.
_BY_COLUMN = ("values", "missing", "units")


@dataclass(frozen=True)
class SettingsFile:
    path: Path

    def questions(self, questions: Mapping[str, str], *, accepted: bool) -> Iterator[str]:
        if questions and accepted:
            yield from ("", "# --accept-guesses answered each of these with its guess.")
            yield from (line for key, text in questions.items() for line in _comment(f"{key}: {text}"))
        elif questions:
            yield from ("", "# Open questions. `check` and `run` refuse this file while one is left. For each, correct")
            yield from ("# the setting if the guess is wrong, and then delete the question's line.", "[questions]")
            yield from (f"{toml_key(printable(key))} = {_text(text)}" for key, text in questions.items())

    def table(self, name: str, draft: Draft) -> Iterator[str]:
        yield from ("", f"[{name}]") if name else ()
        tables = _TABLES if name == "task" else {}
        for key, value in draft.values.items():
            if key in _BY_COLUMN and isinstance(value, Mapping) and key not in tables:
                yield from (f"{key}.{toml_key(own)} = {self.value(entry)}  # guess" for own, entry in value.items())
            elif key not in tables and value != []:
                yield f"{key} = {self.value(value)}{_mark(draft, key)}"
        for remark in draft.remarks:
            yield from _comment(remark)
        for key, meaning in tables.items():
            if entries := draft.values.get(key):
                yield from ("", f"[{name}.{key}]{_mark(draft, key) or f'  # {meaning}'}")
                yield from (f"{toml_key(column)} = {self.value(value)}" for column, value in entries.items())

    def value(self, value: Any) -> str:
        if isinstance(value, Path):
            path, here = value.parent.resolve() / value.name, self.path.parent.resolve()
            related = path.parts[:2] == here.parts[:2]
            value = (Path(os.path.relpath(path, here)) if related else path).as_posix()
        return toml_value(value)


def _text(text: str) -> str:
    """A literal string, where it can be one, leaves the settings in a question fit to be copied."""
    text = printable(text)
    return toml_value(text) if "'''" in text or text.endswith("'") else f"'''{text}'''"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _mark(draft: Draft, key: str) -> str:
    return f"  # guess: {printable(draft.guesses[key])}" if key in draft.guesses else ""
