"""Whether a site stays out of the sums. It decides that once, for all its folds, and keeps to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import NonNegativeInt

from fedekd_app.config.sections import Section
from fedekd_app.storage.files import read_versioned, write_json

#: The numbers of the exchanges before the first round: the sites vote, and then count those that stay out.
VOTE, POLL = -2, -1
#: The prefix of the summed votes in a message, and the figure by which a site says in the open that it stays out.
VOTES, STAYS_OUT = "votes", "stays-out"
_NAME, _VERSION = "standing.json", 1


class Screening(Section):
    """What the server knows of it, and tells every site."""

    #: The sites whose ballots are in the votes, and those that were in the poll, which only a secure sum needs.
    voters: tuple[str, ...] = ()
    polled: tuple[str, ...] = ()
    #: How many of the polled stay out. Nobody knows which.
    hidden: NonNegativeInt = 0


@dataclass(frozen=True)
class Standing:
    #: For the site's own people: what it found, and what to do. It is empty if the site takes part.
    advice: tuple[str, ...] = ()

    @classmethod
    def stored(cls, state: Path) -> Self | None:
        path = state / _NAME
        return cls(tuple(read_versioned(path, _VERSION)["advice"])) if path.exists() else None

    def save(self, state: Path) -> None:
        write_json(state / _NAME, {"format_version": _VERSION, "advice": self.advice})
