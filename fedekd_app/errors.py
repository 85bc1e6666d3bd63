"""Errors whose text is meant for the person who ran the command."""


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


class FederationError(FedeKDError):
    """The federation cannot go on, for example because too few sites answered."""


class OutsiderError(FedeKDError):
    code = "outsider"
