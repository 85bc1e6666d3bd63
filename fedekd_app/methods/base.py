"""Where methods that were written for release 0.1 import their base from. New ones use `interface.py`."""

from fedekd_app.methods.adapter import ReleasedMethod as Method
from fedekd_app.methods.adapter import Turn

__all__ = ["Method", "Turn"]
