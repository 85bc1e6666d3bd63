"""What may leave a site of its findings: no count under 10, and no figure that rests on one or gives one away."""

from collections.abc import Mapping
from typing import Any

from fedekd_app.evaluation.metrics import METRICS, Labels

FEWEST_SHOWN = 10
#: Each is a fraction over the classes' sizes, which its digits give away.
TELL_CLASS_SIZES = ("balanced-accuracy", "auroc", "kappa")
_PAIRS = (("sensitivity", "specificity", "auroc"), ("ppv", "npv"))
_WITHHELD = f"it is withheld, since a count behind it is under {FEWEST_SHOWN}"


def is_small(count: int) -> bool:
    return 0 < count < FEWEST_SHOWN


def has_small_class(labels: Labels, classes: int) -> bool:
    marks = (labels.of_class(index)[1] for index in range(classes))
    return any(is_small(int(side.sum())) for present in marks for side in (present, ~present))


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
    tiny = any(is_small(entry["counts"].get(key, 0)) for entry in classes.values() for key in _PAIRS[0])
    hidden = [key for name in TELL_CLASS_SIZES if tiny and scores.get(key := METRICS[name].key) is not None]
    reasons = {"undefined": scores["undefined"] | dict.fromkeys(hidden, _WITHHELD)}
    return {**scores, **dict.fromkeys(hidden), **reasons, **({"per_class": public} if classes else {})}


def _public_class(entry: Mapping[str, Any], small: bool) -> dict[str, Any]:
    counts = entry["counts"]
    hidden = [key for keys in _PAIRS if small or any(is_small(counts.get(key, 0)) for key in keys) for key in keys]
    return {
        **{key: None if key in hidden else entry[key] for keys in _PAIRS for key in keys},
        "support": None if "sensitivity" in hidden else entry["support"],
        "intervals": {key: ends for key, ends in entry["intervals"].items() if key not in hidden},
        "undefined": entry["undefined"] | dict.fromkeys(hidden, _WITHHELD),
    }


def public_groups(groups: Mapping[str, Any], metric: str) -> dict[str, Any]:
    """A small group's very name may point to a patient, so it is left out whole."""
    small = withheld({value: group["samples"] for value, group in groups.items()})
    blurred = metric in TELL_CLASS_SIZES
    return {
        value: {
            "samples": group["samples"],
            "score": round(score, 2) if (score := group["score"]) and blurred else score,
        }
        for value, group in groups.items()
        if value not in small
    }
