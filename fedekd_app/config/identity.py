"""Telling whether two experiments' settings are the same, and naming where they differ."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fedekd_app.config import catalogue

_SET_OR_ABSENT = (
    "goal.",
    "earlier.",
    "patience",
    "baseline.proto-",
    "baseline.kd-",
    "stress.noisy-",
    "stress.shifted-",
)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Name a setting that changed."""
    if "task.kind" in before:  # settings that were stored before these keys existed had their defaults
        unset = {key: None for key in now if key.startswith(("personalize.", "options.", "model.encoder", "privacy."))}
        before = {"task.metric": catalogue.TASK_METRICS[before["task.kind"]][0], "folds": 1, **unset, **before}
        before.setdefault("plus.consensus", False)
    for key, value in (dict.fromkeys(key for key in now if key.startswith(_SET_OR_ABSENT)) | dict(before)).items():
        if now.get(key) != value:
            return f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
    return None
