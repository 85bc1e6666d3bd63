"""Scores, and the interval of a site's Δ. Outputs are logits, or regression predictions in the target's units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedekd_app.evaluation.intervals import FEWEST_FOR_INTERVAL

_RESAMPLES = 2000
_DRAWS_AT_ONCE = 2_000_000


def probabilities(logits: np.ndarray) -> np.ndarray:
    scaled = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    result: np.ndarray = scaled / scaled.sum(1, keepdims=True)
    return result


@dataclass(frozen=True)
class Labels:
    """A split's labels, with each sample's weight and patient where it has them."""

    regression: bool
    targets: np.ndarray
    weights: np.ndarray | None = None
    patients: np.ndarray | None = None

    def _errors(self, outputs: np.ndarray) -> np.ndarray:
        errors: np.ndarray = outputs.astype(np.float64) - self.targets.reshape(outputs.shape)
        return errors

    def _per_sample(self, outputs: np.ndarray) -> np.ndarray:
        if self.regression:
            return np.asarray(np.square(self._errors(outputs)).mean(1))
        return np.asarray(outputs.argmax(1) == self.targets.ravel(), dtype=np.float64)

    def _finish(self, mean: Any) -> Any:
        return np.sqrt(mean) if self.regression else mean

    def score(self, outputs: np.ndarray) -> float:
        """Accuracy, or RMSE."""
        return float(self._finish(np.average(self._per_sample(outputs), weights=self.weights)))

    def interval(self, outputs: np.ndarray, local: np.ndarray, seed: int) -> tuple[float, float] | None:
        """95% for score − local score, by a paired bootstrap over patients, or else samples."""
        weights = np.ones(len(outputs)) if self.weights is None else self.weights
        unit = np.arange(len(outputs)) if self.patients is None else self.patients
        columns = (weights, weights * self._per_sample(outputs), weights * self._per_sample(local))
        sums = np.stack([np.bincount(unit, column) for column in columns], axis=1)
        if len(sums) < FEWEST_FOR_INTERVAL:
            return None
        # Most units of a classification task are alike, so draw counts of each kind instead of units.
        kinds, counts = np.unique(sums, axis=0, return_counts=True)
        rng, step = np.random.default_rng(seed), max(1, _DRAWS_AT_ONCE // len(kinds))
        sizes = [min(step, _RESAMPLES - done) for done in range(0, _RESAMPLES, step)]
        totals = np.concatenate([rng.multinomial(len(sums), counts / len(sums), size) @ kinds for size in sizes])
        deltas = self._finish(totals[:, 1] / totals[:, 0]) - self._finish(totals[:, 2] / totals[:, 0])
        low, high = np.quantile(deltas, [0.025, 0.975])
        return float(low), float(high)

    def scores(self, outputs: np.ndarray, classes: tuple[str, ...] = ()) -> dict[str, Any]:
        """Every score. An undefined one is None, and `undefined` beside it gives the reason."""
        if self.regression:
            mae = float(np.average(np.abs(self._errors(outputs)).mean(1), weights=self.weights))
            return {"rmse": self.score(outputs), "mae": mae}
        chances = probabilities(outputs)
        names = classes or tuple(map(str, range(outputs.shape[1])))
        per_class = {name: self._one_class(index, chances) for index, name in enumerate(names)}
        present = [name for name, entry in per_class.items() if entry["support"]]
        several = len(present) > 1
        return {
            "accuracy": self.score(outputs),
            "balanced_accuracy": float(np.mean([per_class[name]["sensitivity"] for name in present])),
            "auroc": float(np.mean([per_class[name]["auroc"] for name in present])) if several else None,
            "classes_averaged": present,
            "per_class": per_class,
            "undefined": {} if several else {"auroc": "the test split holds a single class"},
        }

    def _one_class(self, index: int, chances: np.ndarray) -> dict[str, Any]:
        weights = np.ones(len(chances)) if self.weights is None else self.weights
        actual, called = self.targets.ravel() == index, chances.argmax(1) == index
        entry: dict[str, Any] = {"support": int(actual.sum()), "sensitivity": None, "specificity": None, "auroc": None}
        undefined = {}
        if actual.any():
            entry["sensitivity"] = float(np.average(called[actual], weights=weights[actual]))
        else:
            undefined = dict.fromkeys(("sensitivity", "auroc"), "the test split has no sample of this class")
        if not actual.all():
            entry["specificity"] = float(np.average(~called[~actual], weights=weights[~actual]))
        else:
            undefined = dict.fromkeys(("specificity", "auroc"), "the test split has no sample of another class")
        if not undefined:
            entry["auroc"] = _auroc(actual, chances[:, index], weights)
        return entry | {"undefined": undefined}


def _auroc(positive: np.ndarray, chance: np.ndarray, weights: np.ndarray) -> float:
    """The weighted share of positive-negative pairs in the right order, a tie counting half.

    Written out because importing scikit-learn would double the cost of a deployed closing message.
    """
    level = np.unique(chance, return_inverse=True)[1]
    positives, negatives = np.bincount(level, weights * positive), np.bincount(level, weights * ~positive)
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))
