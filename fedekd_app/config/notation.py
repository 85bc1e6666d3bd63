"""Settings as they are typed in TOML, with users' text kept as text."""

import json
import re
from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """Safe in a comment and on a terminal: it can neither end the line nor start an escape sequence."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)


def toml_value(value: Any) -> str:
    """One line of TOML, whose strings, numbers and booleans are JSON's."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{toml_key(key)} = {toml_value(entry)}" for key, entry in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else rf"\U{ord(letter):08x}" for letter in text)
