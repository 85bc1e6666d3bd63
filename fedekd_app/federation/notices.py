"""Lines for the person who started the run. The launcher picks them out of Flower's log by their prefix."""

import logging

PREFIX = "FedeKD: "
COMPLETED = "completed"
FAILED = "failed: "

_log = logging.getLogger("flwr")


def say(text: str) -> None:
    for line in text.splitlines():
        _log.info("%s%s", PREFIX, line)


def warn(text: str) -> None:
    _log.warning("%swarning: %s", PREFIX, text)
