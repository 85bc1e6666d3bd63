"""Lines for the person who started the run. The launcher picks them out of Flower's log by their prefix."""

import logging
import re

PREFIX = "FedeKD: "
COMPLETED = "completed"
FAILED = "failed: "
WARNING = "warning: "
STARTING = "starting Flower's simulation"
STARTING_HERE = "simulating the sites in this process"
RESULTS = "results go to "
#: For `fedekd status`, and not shown as it comes.
STATUS = "status: "
COLOUR = re.compile(r"\x1b\[[0-9;]*m")

_log = logging.getLogger("flwr")


def say(text: str) -> None:
    for line in text.splitlines():
        _log.info("%s%s", PREFIX, line)


def warn(text: str) -> None:
    _log.warning("%s%s%s", PREFIX, WARNING, text)


def fail(text: str) -> None:
    for line in f"{FAILED}{text}".splitlines():
        _log.error("%s%s", PREFIX, line)


def read(log: str) -> list[str]:
    return [line.partition(PREFIX)[2].rstrip() for line in COLOUR.sub("", log).splitlines() if PREFIX in line]


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return "under a minute" if seconds < 60 else f"{hours} h {minutes} min" if hours else f"{minutes} min"


def time_left(pace: float, later_exchanges: int, spent: float) -> str:
    """`spent` is on the exchange that is under way."""
    left = later_exchanges * pace + max(pace - spent, 0)
    return f"{'about ' * (left >= 60)}{duration(left)} left"
