"""Whether probabilities can be taken at their word: calibration in the large, and the calibration slope."""

import numpy as np

from fedekd_app.evaluation.metrics import Labels, label_probabilities

_NEWTON_STEPS = 100


def calibration(labels: Labels, outputs: np.ndarray) -> dict[str, float | None]:
    """Both are 1 for a calibrated model, and None where the samples cannot give them."""
    happened, odds, shares = labels.class_task.forecasts(labels, outputs)
    expected = float(shares @ label_probabilities(odds))
    return {
        "calibration_ratio": float(shares @ happened) / expected if expected > 1e-12 else None,
        "calibration_slope": _slope(happened, odds, shares),
    }


def _slope(happened: np.ndarray, odds: np.ndarray, shares: np.ndarray) -> float | None:
    """Of a logistic regression on the log odds (Cox, 1958). It has no finite fit unless the two outcomes overlap."""
    yes, no = odds[happened], odds[~happened]
    if not (len(yes) and len(no) and yes.min() < no.max() and no.min() < yes.max()):
        return None
    # By Newton's method, since the plug-in runs without scikit-learn.
    inputs, weights = np.column_stack([(odds - odds.mean()) / odds.std(), np.ones(len(odds))]), np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        fitted = label_probabilities(inputs @ weights)
        curvature = inputs.T * (shares * fitted * (1 - fitted)) @ inputs
        weights += (step := np.linalg.pinv(curvature) @ inputs.T @ (shares * (happened - fitted)))
        if np.abs(step).max() < 1e-9 * (1 + np.abs(weights).max()):
            return float(weights[0] / odds.std())
    return None
