"""The time to an event, which is censored for those who were not followed until they had it.

A target is a time, and 1 for the event or 0 for a censoring. The one output is the log of a patient's hazard over that
of the site's average patient. The baseline hazard is the site's own, so a federation fits a stratified Cox model.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedekd_app.config.sections import Names, Positive, refuse_repeats
from fedekd_app.evaluation import hazards, prognosis
from fedekd_app.evaluation.operating_point import adjusted
from fedekd_app.evaluation.scored import SHOWN
from fedekd_app.storage.records import Findings
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.outcome_models import Cox, OutcomeModel
from fedekd_app.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.evaluation.exhibits import Chapter
    from fedekd_app.evaluation.operating_point import OperatingPoint
    from fedekd_app.evaluation.scored import Scored
    from fedekd_app.tasks.task import OutcomeCells

_MOST_HORIZONS = 12
_LEAST_LOG_HAZARD = -60  # below the highest, so that no sum of hazards is 0 in float32
#: Under ε the hazard is constant between these multiples of the last horizon, and follow-up ends at the last of them.
_EDGES = (0, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4)
_FIRST_HAZARD = 0.25  # over the last horizon, which is where learning starts

log = logging.getLogger("fedekd.site")


def _several(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value


Horizons = Annotated[
    tuple[Positive, ...],
    BeforeValidator(_several),
    Field(min_length=1, max_length=_MOST_HORIZONS),
    AfterValidator(lambda times: tuple(sorted(set(times)))),
]


class Survival(Task):
    kind: str = "survival"
    #: For survival, in place of `target`: the column of follow-up times. [Its page](../survival.md#set-it-up) has its
    #: `classes` and metrics.
    time: str
    #: For survival: the column that says whether the event was seen.
    event: str
    #: For survival: the times at which a probability is given.
    horizons: Horizons
    #: The event's two codes, censored first.
    classes: Names = ("0", "1")

    metrics = ("harrell-c", "uno-c", "brier")
    curvature = 1.0  # where a group's events are as many as the model expects, they are at most one a patient
    has_baseline = True
    pieces = len(_EDGES) - 1

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if self.target:
            raise ValueError("a survival task has no target: time and event name its outcome")
        if len(self.classes) != 2:
            raise ValueError(
                "classes lists the event's two codes, censored first. A site's values can give any other code, such as "
                "a competing event's, the meaning of one of them"
            )
        refuse_repeats([*self.columns, self.time, self.event], "the task")
        return self

    def check_complete(self) -> None:
        pass

    @property
    def target_name(self) -> str:
        return self.event

    @property
    def target_shape(self) -> tuple[int, ...]:
        return (2,)

    @property
    def measures(self) -> tuple[str, ...]:
        return (self.time,)

    @property
    def outcomes(self) -> dict[str, tuple[str, ...]]:
        censored, event = self.classes
        return {self.time: (), self.event: (f"censored ({censored})", f"event ({event})")}

    def targets(self, cells: OutcomeCells) -> np.ndarray:
        cells.refuse_numbers((times := cells.numbers()) < 0, "is a negative time, and follow-up starts at 0")
        censored, event = self.classes
        codes = f"one of the event's two codes in task.classes, {censored!r} for censored and {event!r} for the event"
        return np.column_stack([times, cells.one_class(codes)])

    @property
    def coarse(self) -> Task:
        inputs = self.model_dump(include={"classes", "image", "numeric", "categorical"})
        return Classification(target=self.event, **inputs)

    def coarsened(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, 1].astype(np.int64)

    def gaps(self, targets: np.ndarray) -> Iterator[str]:
        (censored, events), longest = self.counts(targets), targets[:, 0].max()
        if not events:
            yield (
                f"no events: {self.event!r} is never {self.classes[1]!r} in the training rows. This site's ranking can "
                "only come from the others, and its chances rest on half an event"
            )
        if not censored:
            yield f"no training row is censored: {self.event!r} is always {self.classes[1]!r}, which means the event"
        for horizon in (horizon for horizon in self.horizons if horizon > longest):
            yield (
                f"the horizon {horizon:g} is past all follow-up, since the longest {self.time!r} in the training rows "
                f"is {longest:g}. This site's model leaves {_heading(horizon)} blank. Are both in the same unit?"
            )

    def target_widths(self, outputs: int) -> tuple[int, ...]:
        return (2,)

    def target_fault(self, targets: Tensor, outputs: int) -> str | None:
        times, events = targets.T
        right = (times.isfinite() & (times >= 0) & ((events == 0) | (events == 1))).all()
        return None if right else "a survival target is a time that is not negative, and 1 for the event or else 0"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Cox's partial likelihood among these rows, with Breslow's rule for ties.

        That leaves the outputs' level free, so a second term draws their mean to 0, where folds and models agree on it.
        """
        risk, (times, events) = outputs.float().flatten(), targets.T
        _, level, counts = (-times).unique(return_inverse=True, return_counts=True)
        at_risk = risk[level.argsort(stable=True)].logcumsumexp(0)[counts.cumsum(0)[level] - 1]
        losses: Tensor = events.float() * (at_risk - risk + risk.mean() ** 2 / 2)
        return losses

    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        used = outputs.new_ones(len(targets)) * used
        events, rows = used * targets[:, 1].float(), used.sum(-1, True).clamp(min=1)
        centring = used * events.sum(-1, True) * (used * outputs).sum(-1, True) / rows**2
        return self.weight(outputs, targets, used) - events + centring

    def weight(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        """The number of events that Breslow's baseline expects of each row."""
        times, level = targets[:, 0].unique(return_inverse=True)

        def by_time(values: Tensor) -> Tensor:
            return values.new_zeros(*values.shape[:-1], len(times)).index_add_(-1, level, values)

        own = used * (outputs - outputs.amax(-1, True)).clamp(min=_LEAST_LOG_HAZARD).exp()
        at_risk = by_time(own).flip(-1).cumsum(-1).flip(-1)
        baseline = by_time(used * targets[:, 1].to(own.dtype)) / at_risk.where(at_risk > 0, 1)
        return own * baseline.cumsum(-1)[..., level]

    def lone_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of a constant hazard, since a partial likelihood compares each patient with the others."""
        risk, (exposure, happened) = outputs.float().flatten(), self._by_piece(targets)
        return exposure.sum(0) * risk.exp() - happened.sum(0) * risk

    def lone_slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of a hazard that is constant within each piece of time."""
        exposure, happened = self._by_piece(targets)
        return exposure * outputs.exp() - happened

    def _by_piece(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Pieces × samples: the events to expect at an output of 0, and those that came."""
        times, edges = targets[:, 0] / self.horizons[-1], targets.new_tensor(_EDGES)[:, None]
        exposure, over = (times - edges[:-1]).clamp(min=0).minimum(edges.diff(dim=0)), times <= edges[1:]
        return _FIRST_HAZARD * exposure.float(), targets[:, 1].float() * (over & (over.cumsum(0) == 1))

    def baseline(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
        return tuple(hazards.log_baseline(targets, outputs[:, 0], self.horizons).round(3).tolist())

    @property
    def outcome_models(self) -> tuple[OutcomeModel, ...]:
        formula = "The chance of the event by a horizon is 1 − exp(−exp(LP)), with only that horizon's baseline in LP."
        return (Cox(self, self.event, formula, self.horizons),)

    def beside_outputs(self, outputs: Tensor, point: OperatingPoint) -> dict[str, Tensor]:
        return {"probabilities": 1 - (-(outputs + outputs.new_tensor(point.adjustment)).exp()).exp()}

    @property
    def in_words(self) -> str:
        horizons = ", ".join(f"{horizon:g}" for horizon in self.horizons)
        return f"a risk, and the chance that it is {self.classes[1]!r} by the time that {self.time!r} is {horizons}"

    def counts(self, targets: np.ndarray) -> list[int]:
        return [int((targets[:, 1] == code).sum()) for code in (0, 1)]

    def named(self, targets: np.ndarray) -> list[Any]:
        """A page never shows a patient's time."""
        return [self.classes[int(code)] for code in targets[:, 1]] if targets.ndim == 2 else targets.tolist()

    def output_columns(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> dict[str, list[Any]]:
        assert point
        for horizon in np.array(self.horizons)[np.isnan(point.adjustment)]:
            reason = "is past all follow-up, or nearly all, of the patients that the model learned from"
            log.warning("the horizon %g %s, so %s is blank", horizon, reason, _heading(horizon))
        return self._columns(outputs, point.adjusted(outputs))

    def sample_columns(self, test: Scored, calls: np.ndarray) -> dict[str, list[Any]]:
        outcome = {"time": test.labels.targets[:, 0].tolist(), "event": self.named(test.labels.targets)}
        return outcome | self._columns(test.outputs["final"], adjusted(test.outputs, "final"))

    def _columns(self, risk: np.ndarray, log_hazards: np.ndarray) -> dict[str, list[Any]]:
        chances = np.where(np.isnan(log_hazards), np.array(None), hazards.chances(log_hazards)).T.tolist()
        return {"risk": risk[:, 0].tolist(), **dict(zip(map(_heading, self.horizons), chances, strict=True))}

    def findings(self, test: Scored, calls: dict[str, np.ndarray], sought: list[int]) -> Findings:
        shown = {SHOWN[name]: adjusted(test.outputs, name) for name in calls}
        return {
            "time": self.time,
            "events": self.counts(test.labels.targets)[1],
            "horizons": prognosis.by_horizon(test.labels, shown, self.horizons),
            "risk_groups": prognosis.risk_groups(test.labels, test.outputs["final"], shown["final"], self.horizons),
        }

    @classmethod
    def chapters(cls, record: Findings, arms: Mapping[str, str]) -> Iterator[Chapter]:
        return prognosis.chapters(record, arms)


def _heading(horizon: float) -> str:
    return f"p_{horizon:.12g}"
