"""A site's result and the federation's summary, from the aggregates that sites send."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedekd_app.evaluation.intervals import (
    FEWEST_FOR_INTERVAL,
    HARMED,
    HELPED,
    UNCLEAR,
    Difference,
    Interval,
    Verdict,
    judgement,
    mean_difference,
)
from fedekd_app.evaluation.metrics import Metric
from fedekd_app.evaluation.suppression import FEWEST_SHOWN

SUSPECT_MODEL = (
    "this model's site stayed out of the federation, since its data differ grossly from the other sites'. If that is "
    "a mistake, such as a reversed outcome, the model has learned it. Read that site's report before you use it"
)
#: What Δ is against. Results of format version 1 have only the twin.
Baseline = Literal["alone", "twin"]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Measurement(NamedTuple):
    """Of one group. A score is None where the group cannot give the metric."""

    patients: int
    score: float | None = None
    alone: float | None = None
    difference: Difference | None = None
    sites: int = 1


class GroupResult(_Stored):
    """Δ in one group of patients. One that is withheld has only its name."""

    column: str
    #: "" stands for no value.
    level: str
    sites: int | None = None
    patients: int | None = None
    score: float | None = None
    local_score: float | None = None
    delta: float | None = None
    delta_interval: Interval | None = None
    verdict: Verdict | None = None
    negligible: bool = False

    @classmethod
    def of(cls, metric: Metric, column: str, level: str, own: Measurement, comparisons: int) -> Self:
        values: dict[str, object] = {
            "sites": own.sites,
            "patients": own.patients,
            "score": own.score,
            "local_score": own.alone,
        }
        if own.difference:
            interval = own.difference.interval_among(comparisons)
            values |= {"delta": own.difference.delta, "delta_interval": interval}
            values |= judgement(metric, interval, own.alone).items()
        return cls.model_validate({"column": column, "level": level} | (values if own.patients else {}))

    @property
    def name(self) -> str:
        return f"{self.column} = {self.level or '(missing)'}"


class SiteResult(_Stored):
    """`docs/reference/files.md` describes each field. Those that begin with `local_` are the baseline's."""

    n_train: int | None = None
    n_validation: int | None = None
    n_test: int | None = None
    n_test_patients: int | None = None
    baseline: Baseline | None = None
    score: float | None = None
    local_score: float | None = None
    twin_score: float | None = None
    delta: float | None = None
    delta_interval: Interval | None = None
    delta_standard_error: float | None = None
    delta_reach: float | None = None
    verdict: Verdict | None = None
    negligible: bool = False
    patients_needed: int | None = None
    groups_harmed: int | None = None
    #: None where its scores stay at the site, since this then does too.
    stayed_out: bool | None = None
    epsilon: float | None = None

    accuracy: float | None = None
    local_accuracy: float | None = None
    balanced_accuracy: float | None = None
    local_balanced_accuracy: float | None = None
    auroc: float | None = None
    local_auroc: float | None = None
    log_loss: float | None = None
    local_log_loss: float | None = None
    kappa: float | None = None
    local_kappa: float | None = None
    rmse: float | None = None
    local_rmse: float | None = None
    mae: float | None = None
    local_mae: float | None = None
    harrell_c: float | None = None
    local_harrell_c: float | None = None
    uno_c: float | None = None
    local_uno_c: float | None = None
    brier: float | None = None
    local_brier: float | None = None
    calibration_ratio: float | None = None
    local_calibration_ratio: float | None = None
    calibration_slope: float | None = None
    local_calibration_slope: float | None = None

    predictor: dict[str, float] | None = None
    fine_tuned_epochs: int | None = None
    fell_back: bool = False
    previous_score: float | None = None
    kept_previous: bool = False
    private_score: float | None = None
    private_delta: float | None = None

    closing_seconds: float | None = None
    closing_cpu_seconds: float | None = None
    closing_alone_seconds: float | None = None
    closing_twin_seconds: float | None = None
    closing_validation: tuple[float | None, float | None] = (None, None)
    precision: str | None = None
    device: str | None = None
    threads: int | None = None
    class_counts: list[int] | None = None
    samples_moved: int | None = None
    honest: bool = True
    undefined: dict[str, str] = {}

    @classmethod
    def of(cls, metric: Metric, reported: Mapping[str, Any], *, honest: bool = True) -> Self:
        """From all that a site said, in its handshake and at the close."""
        said = {key.replace("-", "_"): value for key, value in reported.items()}
        values = {key: said[key] for key in said.keys() & cls.model_fields.keys()}
        values |= {ours: said[theirs] for ours, theirs in _REPORTED_AS.items() if theirs in said}
        values["stayed_out"] = "stayed_out" in said if said.keys() & {"num_examples", "score"} else None
        values["closing_validation"] = (said.get("val_score"), said.get("val_local_score"))
        values["predictor"] = {key[len("blend_") :]: said[key] for key in said if key.startswith("blend_")} or None
        values |= {metric.key: said.get("score"), f"local_{metric.key}": said.get("local_score")}
        if "score" in said and "local_score" in said:
            values |= _compared(metric, said)
        reasons = _reasons(metric, said)
        return cls(
            **values, honest=honest, undefined={key: why for key, why in reasons.items() if values.get(key) is None}
        )

    @property
    def difference(self) -> Difference | None:
        if self.delta is None or self.delta_standard_error is None or self.delta_reach is None:
            return None
        return Difference(self.delta, self.delta_standard_error, self.delta_reach, self.n_test_patients or 0)

    def arms(self, metric: Metric) -> tuple[float | None, float | None]:
        """Any metric's value alone, and joined."""
        return getattr(self, f"local_{metric.key}"), getattr(self, metric.key)


_REPORTED_AS = {
    "n_train": "num_examples",
    "n_validation": "num_validation",
    "n_test": "num_test",
    "n_test_patients": "num_test_patients",
    "samples_moved": "num_moved",
    "groups_harmed": "num_groups_harmed",
    **{f"closing_{name}": name for name in ("seconds", "cpu_seconds", "alone_seconds", "twin_seconds")},
}


def _compared(metric: Metric, said: Mapping[str, Any]) -> dict[str, Any]:
    delta, twin = said["score"] - said["local_score"], said.get("twin_score", said["local_score"])
    interval = (said["delta_low"], said["delta_high"]) if {"delta_low", "delta_high"} <= said.keys() else None
    values = {
        "baseline": "alone" if "twin_score" in said else "twin",
        "twin_score": twin,
        "delta": delta,
        "delta_interval": interval,
        **judgement(metric, interval, said["local_score"]),
        "private_delta": said["private_score"] - twin if "private_score" in said else None,
    }
    spread = [said.get(key) for key in ("delta_standard_error", "delta_reach", "num_test_patients")]
    if values["verdict"] == UNCLEAR and not values["negligible"] and None not in spread:
        values["patients_needed"] = Difference(delta, *spread).patients_needed  # type: ignore[arg-type]
    return values


def _reasons(metric: Metric, said: Mapping[str, Any]) -> dict[str, str]:
    if "num_examples" not in said:
        return {"score": "under privacy.epsilon, or to hide which site stayed out, its scores stay at the site"}
    if not said.keys() & {"score", "num_test"}:
        return {"score": "it has no test samples"}
    if "score" not in said:
        return {"score": f"the test samples cannot give {metric.label}: the site's own report says why"}
    given = {*said, metric.key}
    withholds = given & {"accuracy", "log_loss"} and not given & {"balanced_accuracy", "auroc"}
    small = f"a class has fewer than {FEWEST_SHOWN} test samples"
    return {
        **(dict.fromkeys(("balanced_accuracy", "auroc"), small) if withholds else {}),
        "local_score": "twin = false switched the alone arm off",
        "delta_interval": f"it needs the alone arm, and at least {FEWEST_FOR_INTERVAL} test samples or patients",
        **({"auroc": "the test split holds a single class"} if "balanced_accuracy" in said else {}),
    }


class Summary(_Stored):
    """Every site counts alike, except in `pooled_score`, where every test sample does."""

    sites: list[str]
    mean_score: float | None
    pooled_score: float | None
    mean_local_score: float | None
    mean_twin_score: float | None
    mean_balanced_accuracy: float | None
    mean_local_balanced_accuracy: float | None
    avg_delta: float | None
    worst_delta: float | None
    tail_delta: float | None
    avg_private_delta: float | None
    worst_private_delta: float | None
    tail_private_delta: float | None
    helped: int | None
    harmed: int | None
    delta_interval: Interval | None
    verdict: Verdict | None
    negligible: bool = False
    patients_needed: int | None
    #: The task's groups, each over all the sites.
    groups: list[GroupResult] = []
    groups_harmed: int | None = None
    worst_group_delta: float | None = None

    @classmethod
    def of(
        cls,
        metric: Metric,
        results: Mapping[str, SiteResult],
        groups: Sequence[GroupResult] = (),
        *,
        independent: bool = True,
    ) -> Self:
        scored = {name: site for name, site in results.items() if site.honest and site.score is not None}
        sites = scored.values()

        def known(key: str) -> list[Any]:
            return [value for site in sites if (value := getattr(site, key)) is not None]

        def mean(key: str) -> float | None:
            return fmean(values) if (values := known(key)) else None

        def lowest(key: str, quantile: float) -> float | None:
            gains = [metric.sign * value for value in known(key)]
            return metric.sign * float(np.quantile(gains, quantile)) if gains else None

        differences, verdicts, power = known("difference"), known("verdict"), metric.pooling_power
        overall = mean_difference(differences, independent=independent) if 0 < len(differences) == len(sites) else None
        answer = judgement(metric, overall.interval if overall else None, mean("local_score"))
        undecided = answer["verdict"] == UNCLEAR and not answer["negligible"]
        sizes = [site.n_test or 1 for site in sites]
        by_group = [group.delta for group in groups if group.delta is not None]
        return cls(
            sites=list(scored),
            mean_score=mean("score"),
            pooled_score=math.pow(fmean([x**power for x in known("score")], sizes), 1 / power)
            if power and sizes
            else None,
            mean_local_score=mean("local_score"),
            mean_twin_score=mean("twin_score"),
            mean_balanced_accuracy=mean("balanced_accuracy"),
            mean_local_balanced_accuracy=mean("local_balanced_accuracy"),
            avg_delta=mean("delta"),
            worst_delta=lowest("delta", 0),
            tail_delta=lowest("delta", 0.1),
            avg_private_delta=mean("private_delta"),
            worst_private_delta=lowest("private_delta", 0),
            tail_private_delta=lowest("private_delta", 0.1),
            helped=verdicts.count(HELPED) if verdicts else None,
            harmed=verdicts.count(HARMED) if verdicts else None,
            delta_interval=overall.interval if overall else None,
            verdict=answer["verdict"] if overall else None,
            negligible=answer["negligible"],
            patients_needed=overall.patients_needed if overall and undecided else None,
            groups=list(groups),
            groups_harmed=sum(group.verdict == HARMED for group in groups) if by_group else None,
            worst_group_delta=min(by_group, key=lambda delta: metric.sign * delta, default=None),
        )
