"""How true a survival model's chances are at each horizon, and what became of its risk groups.

`risk` is a column of log relative hazards. `log_hazards` has a column of log cumulative hazards for each horizon.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fedekd_app.evaluation import hazards
from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.storage.records import Findings, HorizonRecord, RiskGroup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEWTON_STEPS = 50
_STEEPEST = 30  # a slope beyond this, for each deviation of the risk, is on its way to infinity
_GROUPS, _FEWEST_IN_A_GROUP = {"low": "#2b6cb0", "middle": "#7b8794", "high": "#b8401a"}, 5
_GRID_STEPS = 12
_FIGURES = {
    "observed": ("share who had the event", ".1%"),
    "expected": ("mean chance given", ".1%"),
    "calibration_ratio": ("observed ÷ expected (ideally 1)", ".2f"),
    "calibration_slope": ("calibration slope (ideally 1)", ".2f"),
    "brier": ("Brier score (lower is better)", ".3f"),
}


class Horizon(NamedTuple):
    """A figure that the patients cannot give is None."""

    brier: float | None = None
    #: The share who had the event by then: by Kaplan–Meier, and by the model.
    observed: float | None = None
    expected: float | None = None
    #: Observed over expected, and the standard error of its logarithm.
    calibration_ratio: float | None = None
    log_ratio_error: float | None = None
    calibration_slope: float | None = None
    slope_error: float | None = None


def at_horizon(labels: Labels, log_hazards: np.ndarray, horizon: float) -> Horizon:
    """From that horizon's column."""
    if hazards.unknown(labels.targets, log_hazards, horizon):
        return Horizon()
    (free,), (variance,) = hazards.kaplan_meier(labels.targets, [horizon])
    observed, expected = float(1 - free), float(hazards.chances(log_hazards).mean())
    return Horizon(
        float(labels.shares @ hazards.squared_errors(labels.targets, log_hazards, horizon)),
        observed,
        expected,
        observed / expected if expected else None,
        float(np.sqrt(variance) / observed) if observed and free else None,
        *_slope(labels, log_hazards, horizon),
    )


def by_horizon(labels: Labels, arms: Mapping[str, np.ndarray], horizons: Sequence[float]) -> list[HorizonRecord]:
    """From each arm's log hazards, as a site stores it."""
    records = [
        {
            "horizon": horizon,
            "undefined": hazards.unknown(labels.targets, arms["final"][:, place], horizon),
            **{arm: at_horizon(labels, own[:, place], horizon)._asdict() for arm, own in arms.items()},
        }
        for place, horizon in enumerate(horizons)
    ]
    return cast(list[HorizonRecord], records)


def _slope(labels: Labels, log_hazards: np.ndarray, horizon: float) -> tuple[float, float] | tuple[None, None]:
    """Of a Cox model on the forecasts, with follow-up cut at the horizon (McLernon et al., 2023), and its error."""
    times, events = labels.targets.T
    targets, slope = np.column_stack([times, events * (times <= horizon)]), np.zeros(1)
    folds, spread = np.zeros(len(times)) if labels.folds is None else labels.folds, float(log_hazards.std())
    strata = [folds == fold for fold in np.unique(folds)]
    for _ in range(_NEWTON_STEPS if spread > 1e-9 else 0):
        parts = [hazards.partial_likelihood(log_hazards[rows, None] / spread, targets[rows], slope) for rows in strata]
        information = -sum(part.hessian.item() for part in parts)
        if information < 1e-9 or abs(slope[0]) > _STEEPEST:
            break
        slope += (step := np.clip(sum(part.gradient.item() for part in parts) / information, -1, 1))
        if abs(step) < 1e-9:
            return float(slope[0] / spread), float(information**-0.5 / spread)
    return None, None


def risk_groups(
    labels: Labels, risk: np.ndarray, log_hazards: np.ndarray, horizons: Sequence[float]
) -> dict[str, RiskGroup]:
    """Each third of the patients by risk: its Kaplan–Meier curve, and the chances that it was given.

    The curve is on a grid, since an exact time of an event identifies a patient. It ends where too few are followed.
    """
    grid = np.union1d(np.linspace(0, horizons[-1], _GRID_STEPS + 1).round(10), horizons)
    group, groups = np.searchsorted(np.quantile(risk, [1 / 3, 2 / 3]), risk[:, 0]), dict[str, RiskGroup]()
    for index, name in enumerate(_GROUPS):
        targets = labels.targets[group == index]
        if len(targets) < _FEWEST_IN_A_GROUP:
            continue
        followed = len(targets) - np.searchsorted(np.sort(targets[:, 0]), grid)
        times = grid[followed >= _FEWEST_IN_A_GROUP]
        given = hazards.chances(log_hazards[group == index]).mean(0)
        groups[name] = {
            "patients": len(targets),
            "times": times.tolist(),
            "followed": followed[: len(times)].tolist(),
            "observed": (1 - hazards.kaplan_meier(targets, times)[0]).round(4).tolist(),
            "expected": [None if np.isnan(chance) else round(chance, 4) for chance in given.tolist()],
        }
    return groups


def chapters(record: Findings, arms: Mapping[str, str]) -> Iterator[Chapter]:
    from pandas import DataFrame

    rows = [
        [
            f"{one['horizon']:g}" * (key == "observed"),
            label,
            *(_figure(cast(Mapping[str, float | None], one.get(arm)), key, form) for arm in arms),
        ]
        for one in record["horizons"]
        for key, (label, form) in _FIGURES.items()
        if not one["undefined"]
    ]
    caption = (
        f"The test patients had {record['events']:,} event(s). The share who had it by each horizon is Kaplan and "
        "Meier's estimate. A ratio under 1 means that the chances are too high, and a slope under 1 that they are too "
        "extreme. In brackets are 95% intervals, which take each row for a patient."
    )
    table = Table("horizons", caption, DataFrame(rows, columns=[record["time"], "", *arms.values()]))
    lacking = [f"There are no figures where {one['undefined']}." for one in record["horizons"] if one["undefined"]]
    yield Chapter("At each horizon", [*[table] * bool(rows), *lacking])
    if groups := record["risk_groups"]:
        caption = (
            f"The test patients in thirds, by the risk that “{arms['final']}” gave them. A line joins Kaplan–Meier "
            f"estimates on a grid of times, and ends where under {_FEWEST_IN_A_GROUP} are still followed. A ring is "
            "the mean chance that the model gave that group, which ideally lies on the line."
        )
        times = max((group["times"] for group in groups.values()), key=len)[::2]
        followed = [
            [name, *[*group["followed"][::2], *["–"] * len(times)][: len(times)]] for name, group in groups.items()
        ]
        frame = DataFrame(followed, columns=["risk", *(f"{time:.4g}" for time in times)])
        still = Table("followed", f"How many were still followed and free of the event, by {record['time']}.", frame)
        yield Chapter("By risk group", [Plot("risk-groups", caption, partial(_draw, record), (5.6, 3.4)), still])


def _figure(found: Mapping[str, float | None], key: str, form: str) -> str:
    if (value := found[key]) is None:
        return "–"
    if key == "calibration_ratio" and (error := found["log_ratio_error"]):
        return f"{value:.2f} ({value / np.exp(1.96 * error):.2f} to {value * np.exp(1.96 * error):.2f})"
    if key == "calibration_slope" and (error := found["slope_error"]):
        return f"{value:z.2f} ({value - 1.96 * error:z.2f} to {value + 1.96 * error:z.2f})".replace("-", "−")
    return format(value, form)


def _draw(record: Findings, axes: "Axes") -> None:
    horizons = [one["horizon"] for one in record["horizons"]]
    for name, group in reversed(record["risk_groups"].items()):
        colour, label = _GROUPS[name], f"{name} risk ({group['patients']:,})"
        axes.plot(group["times"], group["observed"], ".-", color=colour, label=label)
        axes.plot(horizons, np.array(group["expected"], float), "o", color=colour, fillstyle="none", markersize=9)
    axes.set(xlabel=record["time"], ylabel="share who have had the event", ylim=(0, None))
    axes.legend()
