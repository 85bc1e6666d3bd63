"""Errors whose text is meant for the person who ran the command."""

from pathlib import Path

_MOST_NAMED = 5


class FedeKDError(Exception):
    """Something that the user can put right. The message names the cause in one line."""

    #: The only part of the error that may leave a site.
    code = "error"


class SettingsError(FedeKDError):
    code = "settings"


class DataError(FedeKDError):
    code = "data"


class ModelError(FedeKDError):
    code = "model"


class OtherEncoderError(ModelError):
    code = "encoder"


class EarlierError(FedeKDError):
    """A site cannot go on from an earlier run."""

    code = "earlier"


class DeviceError(FedeKDError):
    code = "device"


class DivergedError(FedeKDError):
    code = "diverged"


class StateError(FedeKDError):
    code = "state-unwritable"


class MissingStateError(StateError):
    code = "state-missing"


class ForeignStateError(StateError):
    code = "state-foreign"


class DamagedStateError(StateError):
    code = "state-damaged"


class LedgerError(StateError):
    code = "ledger"


class InTheWayError(StateError):
    """Going on would replace files that we cannot prove we wrote."""

    def __init__(self, *paths: Path) -> None:
        more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
        named = ", ".join(map(str, paths[:_MOST_NAMED])) + more
        super().__init__(
            f"in the way, and either damaged or not written by FedeKD: {named}. "
            f"Move {'them' if paths[1:] else 'it'} away and run the command again, or choose another folder"
        )


class FederationError(FedeKDError):
    """The federation cannot go on, for example because too few sites answered."""


class RefusedError(FedeKDError):
    """A site will not do what it was asked. The code names the rule."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = code


class OutsiderError(FedeKDError):
    code = "outsider"


class Terminated(SystemExit):
    """A signal asks this process to end. No guard around a site's work may take it for that site's failure."""
