"""A table of settings in the making."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedekd_app.data.questions import Question


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    #: Why a key has its value, for each one that is a guess.
    guesses: dict[str, str] = field(default_factory=dict)
    #: By subject: where another reading is sensible too, and would give another result.
    questions: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    #: By key: the last doubt whose guess was taken up.
    tried: dict[str, Question] = field(default_factory=dict)

    def guess(self, key: str, value: Any, why: str) -> None:
        """What the user gave stands."""
        if key not in self.values:
            self.values[key], self.guesses[key] = value, why

    def extend(self, keys: Mapping[str, Any], why: str) -> None:
        """As `guess`, but a list or a table gains the entries that it lacks."""
        for key, value in keys.items():
            self.guess(key, value, why)
            self.values[key] = _extended(self.values[key], value) if key != "patient" else self.values[key]

    def ask(self, subject: str, text: str) -> None:
        self.questions.setdefault(subject, text)

    def ask_further(self, subject: str, text: str) -> None:
        self.questions[subject] = f"{self.questions[subject]} Then: {text}" if subject in self.questions else text

    def take_up(self, question: Question) -> None:
        """Write the likelier reading of a doubt that `check` would raise, and leave it open."""
        if question.guess:
            self.tried[question.key] = question
            self.extend(question.guess, "see its question")
            otherwise = f"If the data is right as it is, take that out and {question.confirmation}."
            self.ask_further(question.key, f"{question.sentences} The guess is yes: {question.change}. {otherwise}")
        else:
            self.extend({"confirmed": [question.key]}, "the data is right as it is")
            self.ask(question.key, f"{question.sentences} The guess is to use the data as it is, which confirmed says.")

    def withdraw(self, key: str) -> Question:
        del self.questions[key]
        return self.tried.pop(key)


def _extended(held: Any, more: Any) -> Any:
    if isinstance(held, Mapping) and isinstance(more, Mapping):
        return {**held, **{key: _extended(held.get(key, value), value) for key, value in more.items()}}
    if isinstance(more, list) and not isinstance(held, Mapping):
        held = held if isinstance(held, list) else [held]
        return [*held, *(entry for entry in more if entry not in held)]
    return held
