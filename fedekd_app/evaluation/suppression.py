"""What may leave a site of its findings: no count under 10, and no figure that rests on one or gives one away."""

from collections.abc import Mapping
from typing import Any

FEWEST_SHOWN = 10
_PAIRS = (("sensitivity", "specificity", "auroc"), ("ppv", "npv"))
_WITHHELD = f"it is withheld, since a count behind it is under {FEWEST_SHOWN}"


def is_small(count: int) -> bool:
    return 0 < count < FEWEST_SHOWN


def withheld(counts: Mapping[str, int]) -> set[str]:
    """The small cells. One alone could be worked out from the total, so the next smallest goes with it."""
    small = {name for name, count in counts.items() if is_small(count)}
    ranked = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__)
    return set(ranked[:2]) if len(small) == 1 else small


def public_scores(scores: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """One predictor's, as `all_scores` gives them."""
    if is_small(samples):
        hidden = [key for key, value in scores.items() if isinstance(value, float)]
        return dict.fromkeys(hidden) | {"undefined": dict.fromkeys(hidden, _WITHHELD)}
    classes = scores.get("per_class", {})
    small = withheld({name: entry["support"] for name, entry in classes.items()})
    public = {name: _public_class(entry, name in small) for name, entry in classes.items()}
    return {**scores, **({"per_class": public} if classes else {})}


def _public_class(entry: Mapping[str, Any], small: bool) -> dict[str, Any]:
    counts = entry["counts"]
    hidden = [key for keys in _PAIRS if small or any(is_small(counts.get(key, 0)) for key in keys) for key in keys]
    return {
        **{key: None if key in hidden else entry[key] for keys in _PAIRS for key in keys},
        "support": None if "sensitivity" in hidden else entry["support"],
        "intervals": {key: ends for key, ends in entry["intervals"].items() if key not in hidden},
        "undefined": entry["undefined"] | dict.fromkeys(hidden, _WITHHELD),
    }


def public_groups(groups: Mapping[str, Any]) -> dict[str, Any]:
    """A small group's very name may point to a patient, so it is left out whole."""
    small = withheld({value: group["samples"] for value, group in groups.items()})
    return {
        value: {key: group[key] for key in ("samples", "score")}
        for value, group in groups.items()
        if value not in small
    }
