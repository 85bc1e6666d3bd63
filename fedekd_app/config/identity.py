"""Telling whether two experiments' settings are the same, and naming where they differ."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fedekd_app.config import catalogue

#: The data dictionary. A site approves it, since its data is held to it, but no model rests on it.
DICTIONARY = ("task.range.", "task.units.")
_SET_OR_ABSENT = (
    "analyses",
    "validation",
    "goal.",
    "earlier.",
    "patience",
    "plus.solver",
    "train.batches",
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


def without_implied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A key that its method would decide alike counts as unset, so that writing it down makes no other plan."""
    if (method := settings["method"]) not in catalogue.METHODS:
        return dict(settings)
    blend, tunes = method in ("fedekd", "fedekd-plus") and settings["plus.blend"], method == "fedavg-ft"
    vectors = any(settings.get(key) for key in ("task.numeric", "task.categorical", "model.encoder"))
    noised = vectors and settings.get("privacy.epsilon") and settings["plus.share"]
    implied = {
        "personalize.blend": blend,
        "personalize.linear": bool(blend and (settings.get("plus.consensus") or noised)),
        "personalize.fine-tune-epochs": settings["baseline.ft-epochs"] if tunes else 0,
        "personalize.fine-tune-lr": settings["baseline.ft-lr"] if tunes else catalogue.FINE_TUNE_LR,
        "personalize.fall-back": False,
        "baseline.lr": settings["train.lr"],
    }
    kept = {key: value for key, value in settings.items() if (key, value) not in catalogue.BASELINE_DEFAULTS.items()}
    return kept | {key: None for key, value in implied.items() if settings.get(key) == value}


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Name a setting that changed."""
    if "task.kind" in before:  # settings that were stored before these keys existed had their defaults
        unset = {key: None for key in now if key.startswith(("personalize.", "options.", "model.encoder", "privacy."))}
        before = {"task.metric": catalogue.kind_named(before["task.kind"]).metrics[0], "folds": 1, **unset, **before}
        before.setdefault("plus.consensus", False)
    if "rounds" in before:
        before = without_implied(before)
    added = (key for key in now if key.startswith(_SET_OR_ABSENT) or key.endswith(".lacks"))
    for key, value in (dict.fromkeys(added) | dict(before)).items():
        if now.get(key) != value:
            return f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
    return None
