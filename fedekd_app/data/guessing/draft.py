"""A table of settings in the making."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    #: Why a key has its value, for each one that is a guess.
    guesses: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def guess(self, key: str, value: Any, why: str) -> None:
        """What the user gave stands."""
        if key not in self.values:
            self.values[key], self.guesses[key] = value, why
