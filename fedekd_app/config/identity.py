"""Telling whether two experiments' settings are the same, and naming where they differ."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fedekd_app.config import catalogue

#: The data dictionary and the groups. A site approves them, since its data is held to them, but no model rests on them.
DICTIONARY = ("task.range.", "task.units.", "task.groups.")
#: Approvals, sites' state and studies' cells are named by digests, so a plan is spelled for them as release 0.2 did.
#: It had the first of these in every plan, and the second only where they were set. Neither follows a changed default.
ALWAYS_HASHED: dict[str, Any] = {
    "baseline.lr": None, "baseline.mu": 0.01, "baseline.dyn-alpha": 0.01, "baseline.ft-epochs": 5,
    "baseline.ft-lr": 1e-3, "baseline.fml-private": 0.5, "baseline.fml-proxy": 0.5, "baseline.type-epsilon": 0.1,
    "baseline.type-kappa": 5, "baseline.type-lambda": 0.5,
}  # fmt: skip
_NEVER_HASHED = (("baseline.proto-lambda", 1), ("baseline.proto-width", 128), ("baseline.kd-lambda", 1))
_SET_OR_ABSENT = (
    "analyses",
    "validation",
    "goal.",
    "task.groups.",
    "earlier.",
    "patience",
    "gate.trust",
    "plus.solver",
    "plus.early-stop",
    "plus.screen",
    "plus.drift",
    "train.batches",
    "baseline.",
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
    kept = {key: value for key, value in settings.items() if (key, value) not in _NEVER_HASHED}
    if (method := settings["method"]) not in catalogue.METHODS:
        return kept
    blend, tunes = method in catalogue.FEDEKD and settings["plus.blend"], method == "fedavg-ft"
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
