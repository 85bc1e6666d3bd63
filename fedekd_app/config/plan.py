"""The part of the settings that a plug-in has too."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fedekd_app.config import catalogue, defaults
from fedekd_app.config.goal import Goal
from fedekd_app.config.identity import ALWAYS_HASHED, flatten, without_implied
from fedekd_app.config.sections import (
    IF_SET,
    MAX_FOLDS,
    Count,
    Federation,
    Gate,
    Personalize,
    Plus,
    Privacy,
    Runtime,
    Section,
    Training,
    Whole,
    one_of,
)
from fedekd_app.references import resolve

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task
else:  # the kinds lie above the settings, which find them by name
    Task = Section
TaskTable = Annotated[SerializeAsAny[Task], BeforeValidator(catalogue.task_of)]

# These say where and how patiently an experiment runs, so a resume may change them.
_OPERATIONAL = (
    "data.dir",
    "earlier.dir",
    "model.code-dir",
    "model.encoder-weights",
    "federation.min-sites",
    "federation.start-timeout",
    "federation.round-timeout",
    "runtime.device",
    "runtime.engine",
    "runtime.workers",
    "runtime.sites-per-gpu",
    "runtime.tensorboard",
    "sites.",
    "source.",
)


def sample_size(sites: int, fraction: float, fewest: int) -> int:
    return max(int(sites * fraction + 1e-9), fewest)


class Plan(Section):
    """What the server tells the sites to do, whoever supplies their data and models."""

    #: Also `fedekd`, a [baseline](methods.md#baselines), or `module:Class`.
    method: Annotated[str, one_of(catalogue.METHODS, or_reference=True)] = catalogue.BEST_METHOD
    #: How many times the sites train and the server combines.
    rounds: Count = 15
    #: Stop early, once this many rounds in a row have not bettered the sites' mean validation score. [The alone
    #: arm](../reading-the-report.md#what-is-compared) stops by its own score. Not with `folds`, ε or a `fraction` below
    #: 1.
    patience: Annotated[Count | None, IF_SET] = None
    #: Decides partitions, splits, initial weights, batches and the sites sampled.
    seed: Annotated[Whole, Field(ge=0)] = 0
    #: Train the [alone arm and the twin](../reading-the-report.md#what-is-compared). Without them there is no Δ.
    twin: bool = True
    #: From 2 to 20: [cross-validate](verdicts.md#how-folds-work). 1 is a single split.
    folds: Annotated[Count, Field(le=MAX_FOLDS)] = 1
    task: TaskTable
    goal: Annotated[Goal | None, IF_SET] = None
    train: Training = Training()
    proxy: Training = Training()
    gate: Gate = Gate()
    plus: Plus = Plus()
    #: A table of [the baselines' settings](methods.md#their-settings).
    baseline: dict[str, int | float | None] = {}
    #: A table of settings for a method of your own.
    options: dict[str, bool | int | float | str] = {}
    personalize: Personalize = Personalize()
    federation: Federation = Federation()
    privacy: Privacy = Privacy()
    runtime: Runtime = Runtime()

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = defaults.with_method(given)
        method, baseline = str(given.get("method", catalogue.BEST_METHOD)), given.get("baseline", {})
        if isinstance(baseline, dict) and (baseline or method not in catalogue.FEDEKD):  # only they need torch
            given["baseline"] = resolve(catalogue.BASELINE_SETTINGS)(method, baseline)
        return given

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not self.task.has_classes and self.gate.energy in catalogue.CLASSIFICATION_ENERGIES:
            raise ValueError(f"gate.energy: {self.gate.energy!r} is defined for classification only")
        if self.task.outputs:  # a plug-in's classes may be known only at its sites
            self.task.sought(self.goal)
        if self.method == "fedproto" and not self.task.exclusive:
            raise ValueError(f"method: fedproto's prototypes are of classes, and the task is {self.task.kind}")
        if self.patience and self.cross_validation:
            raise ValueError("patience: one fold's validation rows are another's test rows, so it needs folds = 1")
        if self.patience and self.federation.fraction < 1:
            raise ValueError("patience: it compares rounds, which federation.fraction gives different sites")
        if self.patience and self.privacy.epsilon:
            raise ValueError("patience: under privacy.epsilon no validation score leaves a site")
        if self.personalize.fall_back and not self.twin:
            raise ValueError("personalize.fall-back: twin = false leaves no alone arm to fall back on")
        members = {"personalize.linear": self.personalize.linear, "personalize.boosting": self.personalize.boosting}
        for key, asked in {"plus.consensus": self.plus.consensus, **members}.items():
            if asked and not self.has_vectors:
                raise ValueError(f"{key}: it needs a table, or model.encoder, under `fedekd run`")
        if self.plus.early_stop and (self.patience or self.privacy.epsilon or not self.plus.consensus):
            raise ValueError("plus.early-stop: it is for plus.consensus = true, without patience or privacy.epsilon")
        if self.plus.solver == "newton" and not (self.plus.consensus and self.task.columns):
            raise ValueError('plus.solver: "newton" is for a table, with plus.consensus = true')
        return self

    @property
    def cross_validation(self) -> int:
        """How many folds are fitted beside the model that is exported."""
        return self.folds if self.folds > 1 else 0

    @property
    def has_vectors(self) -> bool:
        """Whether sites hold their samples as vectors that a linear model can be fitted to."""
        return False

    @property
    def screens(self) -> bool:
        """Whether each site holds its data to the others' votes before round 1."""
        return False

    @property
    def site_names(self) -> list[str]:
        """Empty where any site may join."""
        return []

    @property
    def is_benchmark(self) -> bool:
        return False

    @property
    def shared_test_set(self) -> bool:
        return False

    @property
    def code_dir(self) -> Path | None:
        """Where a `module:name` reference is sought before the installed packages."""
        return None

    def unprotected(self) -> Self:
        """The alone arm's plan: nothing leaves it, so it pays nothing for privacy."""
        return self.model_copy(update={"privacy": Privacy()})

    def identity(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted key."""
        flat = flatten(self.model_dump(mode="json"))
        unset = [*flatten(Privacy().model_dump(), "privacy."), ("privacy.secure-sum", False)]
        unset += [
            ("gate.trust", "published"),
            ("plus.solver", "admm"),
            ("plus.early-stop", False),
            ("plus.screen", False),
            ("plus.drift", 0),
            ("model.encoder-version", 1),
            ("personalize.boosting", False),
        ]  # release 0.2 had no such keys
        decisive = {key: value for key, value in flat if not key.startswith(_OPERATIONAL) and (key, value) not in unset}
        columns = {"task.categorical": list(self.task.categorical), "task.scale": sorted(self.task.scale)}
        return without_implied(ALWAYS_HASHED | decisive | columns)


class PluginPlan(Plan):
    """For sites whose data and models are a user's own app's."""

    #: None in a run that release 0.2 began, whose sites hold out no rows and read no training key of a config.
    plugin_version: Annotated[Literal[3] | None, IF_SET] = None

    @model_validator(mode="after")
    def _unscreened(self) -> Self:
        if self.plus.screen:
            raise ValueError("plus.screen: it needs the sites' files, and so `fedekd run`")
        return self

    @property
    def has_vectors(self) -> bool:
        return self.plus.consensus
