"""Keys that nobody may write any more.

Each stays a field of its model, since a stored run resumes with the value that it began with, and its plan's digest
holds that value.
"""

from collections.abc import Mapping
from typing import Any

from fedekd_app.config.identity import flatten
from fedekd_app.errors import SettingsError

#: By key, its upgrade step.
RETIRED = {
    "plus.blend": "write personalize.blend, and under consensus or privacy.epsilon personalize.linear too",
    "plus.server-momentum": "remove it, since plus.drift brings its own; for a plain mean, write plus.drift = 0",
    "baseline.ft-epochs": "write personalize.fine-tune-epochs",
    "baseline.ft-lr": "write personalize.fine-tune-lr",
}


def refuse_retired(written: Mapping[str, Any]) -> None:
    for key, step in RETIRED.items():
        table, _, name = key.partition(".")
        if isinstance(entries := written.get(table), Mapping) and name in entries:
            raise SettingsError(f"{key}: this setting has gone; {step}")


def without_retired(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in own.items() if f"{name}.{key}" not in RETIRED}
        if isinstance(own, Mapping)
        else own
        for name, own in tree.items()
    }


def retired_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """By table, the values that a stored run has for them."""
    tables: dict[str, Any] = {}
    for key, value in flatten(stored):
        if key in RETIRED:
            table, _, name = key.partition(".")
            tables.setdefault(table, {})[name] = value
    return tables
