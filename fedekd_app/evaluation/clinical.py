"""One class against the rest, as a diagnostic test is judged, with 95% intervals whose unit is the patient."""

import numpy as np

from fedekd_app.evaluation.metrics import Labels, UndefinedError, binary_auroc, label_probabilities
from fedekd_app.evaluation.reliability import calibration
from fedekd_app.evaluation.scored import SHOWN, Scored
from fedekd_app.storage.records import Curves, Diagnostics, Ends, Findings

RATES = ("sensitivity", "specificity", "ppv", "npv")
_TAIL = 0.025
_MOST_CURVES, _MOST_POINTS = 4, 1000
_BINS, _FEWEST_IN_A_BIN = 10, 15
#: At chance, the share of a call's variance, and of a rank's, that is linear in a normal score.
_LINEAR_IN_A_CALL, _LINEAR_IN_A_RANK = 2 / np.pi, 3 / np.pi


def diagnostics(labels: Labels, outputs: np.ndarray, calls: np.ndarray, index: int) -> Diagnostics:
    """A figure that the samples cannot give is None, and `undefined` has the reason."""
    known, present = labels.of_class(index)
    called = labels.called(calls, index)
    shares, patients = labels.shares[known], labels.units[known]
    values, intervals, undefined = dict[str, float](), dict[str, Ends](), dict[str, str]()
    among = (
        (present, "the test split has no sample of this class"),
        (~present, "the test split has no sample of another class"),
        (called, "the model never called this class"),
        (~called, "the model called nothing else"),
    )
    for name, (rows, reason) in zip(RATES, among, strict=True):
        if rows.any():
            values[name] = float(np.average((called == present)[rows], weights=shares[rows]))
            trials = _patients(shares[rows], patients[rows])
            intervals[name] = _exact(values[name], trials / _inflation(labels, values[name], _LINEAR_IN_A_CALL))
        else:
            undefined[name] = reason
    try:
        if cause := undefined.get("sensitivity") or undefined.get("specificity"):
            raise UndefinedError(cause)
        area = binary_auroc(present, labels.class_task.log_odds(outputs)[known, index], labels[known])
    except UndefinedError as why:
        undefined["auroc"] = str(why)
    else:
        values["auroc"], variance = area.value, float(np.square(np.bincount(patients, area.influence)).sum())
        # As a share of as many trials as give DeLong's variance. That variance vanishes as the area nears 1.
        fewest = min(_patients(area.leverage[rows], patients[rows]) for rows in (present, ~present))
        trials = min(area.value * (1 - area.value) / variance, 3 * fewest) if variance > 1e-12 else fewest
        intervals["auroc"] = _exact(area.value, trials / _inflation(labels, area.value, _LINEAR_IN_A_RANK))
    return Diagnostics(
        support=int(present.sum()),
        sensitivity=values.get("sensitivity"),
        specificity=values.get("specificity"),
        ppv=values.get("ppv"),
        npv=values.get("npv"),
        auroc=values.get("auroc"),
        intervals=intervals,
        undefined=undefined,
        counts=dict(zip(RATES, (int(rows.sum()) for rows, _ in among), strict=True)),
    )


def _inflation(labels: Labels, rate: float, linear: float) -> float:
    """Folds share training rows. That adds at most the linear part of the variance, which fades towards 0 and 1."""
    return 1.0 if labels.folds is None else 1 + linear * 4 * rate * (1 - rate)


def _patients(shares: np.ndarray, patients: np.ndarray) -> float:
    """Kish's effective number. It takes a patient's samples to be all right or all wrong, which is the worst case."""
    totals = np.bincount(patients, shares)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def _exact(rate: float, trials: float) -> tuple[float, float]:
    """Clopper and Pearson's interval."""
    from scipy.special import betaincinv  # slow to import, and `check` scores nothing

    hits, misses = rate * trials, (1 - rate) * trials
    low = betaincinv(hits, misses + 1, _TAIL) if hits > 1e-9 else 0.0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses > 1e-9 else 1.0
    return float(low), float(high)


def class_findings(classes: tuple[str, ...], test: Scored, shown: list[str], sought: list[int]) -> Findings:
    """Calibration, and the curves of the classes that are sought, or else of the commonest."""
    commonest = sorted(sought or range(len(classes)), key=lambda index: -test.labels.of_class(index)[1].sum())
    return {
        "calibration": {SHOWN[name]: calibration(test.labels, test.outputs[name]) for name in shown},
        "curves": {classes[index]: curves for index in commonest[:_MOST_CURVES] if (curves := _curves(test, index))},
    }


def _curves(test: Scored, index: int) -> dict[str, Curves]:
    known, present = test.labels.of_class(index)
    if not set(test.folds[known][present]) & set(test.folds[known][~present]):
        return {}
    curves, bins = {}, int(np.clip(known.sum() // _FEWEST_IN_A_BIN, 2, _BINS))
    for name in [name for name in ("alone", "final") if name in test.outputs]:
        scores = test.labels.class_task.log_odds(test.outputs[name])[known, index]
        roc = _mean_roc(present, scores, test.labels.shares[known], test.folds[known])
        kept = np.unique(np.linspace(0, roc.shape[1] - 1, _MOST_POINTS).astype(int))
        binned = _calibration_curve(present, label_probabilities(scores), bins)
        curves[SHOWN[name]] = Curves(roc=roc[:, kept].round(4).tolist(), calibration=np.round(binned, 4).tolist())
    return curves


def _calibration_curve(present: np.ndarray, chances: np.ndarray, bins: int) -> np.ndarray:
    """In bins of equal size, the share present and the mean chance. Importing scikit-learn's would cost a second."""
    places = np.searchsorted(np.quantile(chances, np.arange(1, bins) / bins), chances)
    return np.array([[values[places == place].mean() for place in np.unique(places)] for values in (present, chances)])


def _roc(present: np.ndarray, scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The rates of false and of true positives, from 0 and then at each distinct score, downwards."""
    ranks = np.unique(-scores, return_inverse=True)[1] + 1
    called = np.array([np.bincount(ranks, shares * group).cumsum() for group in (~present, present)])
    return np.asarray(called / called[:, -1:])


def _mean_roc(present: np.ndarray, scores: np.ndarray, shares: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The folds' mean sensitivity at each specificity, so that the area under the curve is the AUROC."""
    mixed = (folds == fold for fold in np.intersect1d(folds[present], folds[~present]))
    curves = [_roc(present[rows], scores[rows], shares[rows]) for rows in mixed]
    if len(curves) == 1:
        return curves[0]
    corners = np.unique(np.concatenate([false for false, _ in curves]))
    grid = (corners[:, None] + [-1e-9, 1e-9]).ravel()  # either side of each step
    return np.stack([grid.clip(0, 1), np.mean([np.interp(grid, *curve) for curve in curves], 0)])
