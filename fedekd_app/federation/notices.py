"""Events for the person who started the run. They travel as lines of Flower's log, which reaches every submitter."""

import logging
import re
from collections.abc import Callable
from typing import Literal, Self, cast, get_args

Kind = Literal["note", "started", "results", "step", "status", "warning", "failed", "completed"]

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = "FedeKD: "
_LINE = re.compile(rf"{_PREFIX}(?:({'|'.join(get_args(Kind))})(?: (\d+)/(\d+))?(?:: |$))?(.*)")
_LEVELS = {"warning": logging.WARNING, "failed": logging.ERROR}

_log = logging.getLogger("flwr")


class Event(str):
    """Its text is for people. A program goes by its kind, and for a round or a cell by how many of all are done."""

    kind: Kind
    progress: tuple[int, int] | None

    def __new__(cls, kind: Kind, text: str = "", progress: tuple[int, int] | None = None) -> Self:
        event = super().__new__(cls, text)
        event.kind, event.progress = kind, progress
        return event

    def lines(self) -> list[str]:
        """As the log has it. Any line after the first is read as a note."""
        tag = self.kind + (" {}/{}".format(*self.progress) if self.progress else "")
        text = self if self.kind == "note" else f"{tag}: {self}" if self else tag
        return [_PREFIX + line for line in text.splitlines()]

    def shown(self) -> str | None:
        """What a terminal prints as it comes."""
        if self.kind in ("status", "failed", "completed"):
            return None
        return {"warning": f"warning: {self}", "results": f"results go to {self}"}.get(self.kind, self)


Hear = Callable[[Event], None]


def say(text: str) -> None:
    event = text if isinstance(text, Event) else Event("note", text)
    for line in event.lines():
        _log.log(_LEVELS.get(event.kind, logging.INFO), "%s", line)


def warn(text: str) -> None:
    say(Event("warning", text))


def fail(text: str) -> None:
    say(Event("failed", text))


def read(log: str) -> list[Event]:
    found = (match.groups() for line in COLOUR.sub("", log).splitlines() if (match := _LINE.search(line.rstrip())))
    return [
        Event(cast(Kind, kind or "note"), text, (int(done), int(total)) if done else None)
        for kind, done, total, text in found
    ]


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return "under a minute" if seconds < 60 else f"{hours} h {minutes} min" if hours else f"{minutes} min"


def time_left(pace: float, later_exchanges: int, spent: float) -> str:
    """`spent` is on the exchange that is under way."""
    left = later_exchanges * pace + max(pace - spent, 0)
    return f"{'about ' * (left >= 60)}{duration(left)} left"
