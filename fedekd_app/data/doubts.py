"""Moved to `questions` and `validation`."""

from fedekd_app.data.questions import collected_warnings

__all__ = ["collected_warnings", "warn_of_doubts"]


def warn_of_doubts(*_: object) -> None:
    pass
