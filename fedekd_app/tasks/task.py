"""What all sites agree on, and all that depends on the kind of outcome. A kind is a subclass of `Task`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from pydantic import model_validator

from fedekd_app.config.groups import Levels, levels_of, spelled_out
from fedekd_app.config.sections import IF_SET, Names, Positive, Real, Section, Side, refuse_repeats, suggest
from fedekd_app.errors import ModelError
from fedekd_app.storage.records import Findings, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from fedekd_app.config.goal import Goal
    from fedekd_app.config.site import Site
    from fedekd_app.evaluation.exhibits import Chapter
    from fedekd_app.evaluation.metrics import Labels
    from fedekd_app.evaluation.operating_point import OperatingPoint
    from fedekd_app.evaluation.scored import Scored
    from fedekd_app.tasks.outcome_models import OutcomeModel

EPSILON = 1e-8
#: Each category is an input of its own, so thousands of them would exhaust a site's memory.
#: In one column, and in all together. Each is an input, and a fit costs the cube of their number.
MAX_CATEGORIES, MAX_ALL_CATEGORIES = 500, 2000

#: By name: a categorical column's categories, or None for a number.
Columns = Mapping[str, Sequence[str] | None]
#: Each example's row, its label and its weight.
Examples = tuple[np.ndarray, np.ndarray, np.ndarray]


class OutcomeCells(Protocol):
    """A table's outcome, in each way that it can be read. NaN stands for no label."""

    def numbers(self) -> np.ndarray: ...
    def one_class(self, expected: str = "") -> np.ndarray: ...
    def any_classes(self) -> np.ndarray: ...
    def refuse_numbers(self, wrong: np.ndarray, problem: str) -> None: ...


class Task(Section):
    """The [task] table. A kind defines `loss`, `slope`, `curvature` and `metrics`, and for a measurement `scaled`."""

    #: `classification` (default), `multi-label`, `regression` or `survival`.
    kind: str
    #: Names, in the order of the outputs. Of two, the second is the one to find.
    classes: Names = ()
    #: `[channels, height, width]`, with 1 or 3 channels and sides up to 4,096. With an encoder, it defaults to that
    #: model's own.
    image: tuple[Literal[1, 3], Side, Side] | None = None
    #: A table's column to predict.
    target: str | None = None
    #: A table's columns of numbers.
    numeric: Names = ()
    #: Its columns of categories, as `{ column = [categories] }`.
    categorical: dict[str, Names] = {}
    #: `{ column = [centre, scale] }`, for numeric columns and a regression target: see [Scaling](data.md#scaling).
    scale: dict[str, tuple[Real, Positive]] = {}
    #: `{ column = "mg/dL" }`, for the same columns, in [the data dictionary](questions.md#the-data-dictionary).
    units: Annotated[dict[str, str], IF_SET] = {}
    #: `{ column = [least, most] }`, in the same dictionary. Each site's numbers are held to it.
    range: Annotated[dict[str, tuple[Real, Real]], IF_SET] = {}
    #: `{ SEX = ["F", "M"], AGE = [65, 80] }`: the levels or cuts of [groups of
    #: patients](../reading-the-report.md#who-gains), whose Δ is combined over the sites. A plain list of categorical
    #: columns takes their categories.
    groups: Annotated[dict[str, Levels], IF_SET] = {}
    #: [The verdict](../reading-the-report.md#choose-the-metric) goes by it. For classes `log-loss` (default on your own
    #: data), `accuracy` (default on a benchmark), `balanced-accuracy`, `auroc` or `kappa`; for regression `rmse`
    #: (default), `mae` or `kappa`; for multi-label `auroc` (default), `log-loss`, `balanced-accuracy` or `accuracy`.
    metric: str = ""

    #: The first is the default.
    metrics: ClassVar[tuple[str, ...]]
    #: A bound on the loss's second derivative in the outputs.
    curvature: ClassVar[float]
    #: Whether outputs are classes' logits, as in `ClassTask`.
    has_classes: ClassVar[bool] = False
    #: Whether a sample has exactly one of them.
    exclusive: ClassVar[bool] = False
    #: Whether models learn the target on a standard scale, and their outputs are turned back into its units.
    scaled: ClassVar[bool] = False
    #: Whether outputs mean nothing in absolute terms until a site adds its `baseline`.
    has_baseline: ClassVar[bool] = False
    #: Under ε: how many intercepts each output has in `lone_slope`.
    pieces: ClassVar[int] = 1
    target_type: ClassVar[type] = np.float64
    #: The settings that the kind brings: under "any" method, and under one by its name.
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        groups = spelled_out(given.get("groups", {}), given.get("categorical"))
        return {"metric": cls.metrics[0], **given, "groups": groups}

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        refuse_repeats(self.groups, "groups")
        for name, given in self.groups.items():
            if name.casefold() in map(str.casefold, (self.target_name, *self.measures, *self.outcomes)):
                raise ValueError(f"groups names the outcome {name!r}, and the report has each class's scores already")
            if (categories := self.categorical.get(name)) and set(categories) != set(levels_of(given)):
                raise ValueError(f"the groups of {name!r} must be its categories, in quotes: {list(categories)}")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.metric not in self.metrics:
            raise ValueError(f"metric {self.metric!r} is not one for {self.kind}; {suggest(self.metric, self.metrics)}")
        refuse_repeats(self.classes, "classes")
        refuse_repeats([*self.columns, *filter(None, [self.target])], "the task")
        for column, categories in self.categorical.items():
            refuse_repeats(categories, f"column {column!r}")
        if self.image and self.columns:
            raise ValueError("give either image, or numeric and categorical columns")
        tables = {"scale": self.scale.keys(), "units": self.units.keys(), "range": self.range.keys()}
        for column in (name for own in tables.values() for name in own if name not in (*self.numeric, *self.measures)):
            first, *more = (key for key, own in tables.items() if column in own)
            problem = f"{first} names {column!r}, which is neither a numeric column nor a regression target"
            raise ValueError(problem + f": take it out of {' and '.join(more)} too" * bool(more))
        for column in (column for column, (least, most) in self.range.items() if least >= most):
            raise ValueError(f"the range of {column!r} is [least, most], and the least must be the smaller")
        return self

    def check_complete(self) -> None:
        """Raises ValueError for what a plug-in may leave out, and a site that reads files may not."""
        if self.columns and not self.target:
            raise ValueError("task.target: name the column to predict")

    # Inputs and targets

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.numeric, *self.categorical)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The column of each place in a row: each number, a missing flag for each, then each category or missing."""
        one_hot = (name for name, categories in self.categorical.items() for _ in (*categories, None))
        return (*self.numeric, *self.numeric, *one_hot)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image or (len(self.inputs),)

    def with_columns(self, columns: Columns) -> Self:
        """A site's task: these follow the federation's numbers, or its categorical columns."""
        numeric = (*self.numeric, *(name for name, categories in columns.items() if categories is None))
        categorical = self.categorical | {name: tuple(own) for name, own in columns.items() if own is not None}
        return self.model_copy(update={"numeric": numeric, "categorical": categorical})

    def without(self, columns: Collection[str]) -> Self:
        numeric = tuple(name for name in self.numeric if name not in columns)
        categorical = {name: values for name, values in self.categorical.items() if name not in columns}
        groups = {name: levels for name, levels in self.groups.items() if name not in columns}
        return self.model_copy(update={"numeric": numeric, "categorical": categorical, "groups": groups})

    def check_site(self, site: Site) -> None:
        """Raises ValueError where its `lacks` or `own-columns` do not fit."""
        if self.image and (site.lacks or site.own_columns):
            raise ValueError("lacks and own-columns are for a table, and the task has images")
        for name in (name for name in site.lacks if name not in self.columns):
            raise ValueError(f"lacks names {name!r}, which is no column of the task; {suggest(name, self.columns)}")
        taken = {name.strip().casefold() for name in (*self.columns, self.target_name, *self.measures)}
        for name in (name for name in site.own_columns if name.strip().casefold() in taken):
            raise ValueError(f"own-columns names {name!r}, which the task has already")
        if site.lacks and not (self.without(site.lacks).columns or site.own_columns):
            raise ValueError("lacks names every column of the task")

    @property
    def outputs(self) -> int:
        return 1

    @property
    def target_name(self) -> str:
        return self.target or "label"

    @property
    def target_shape(self) -> tuple[int, ...]:
        """One sample's."""
        return ()

    @property
    def outcomes(self) -> dict[str, tuple[str, ...]]:
        """For Table 1: each column of the targets, with its levels, or none for a number."""
        return {self.target_name: self.classes}

    @property
    def measures(self) -> tuple[str, ...]:
        """The outcome's columns that hold numbers, and so can have a unit and a range."""
        return (self.target_name,)

    def targets(self, cells: OutcomeCells) -> np.ndarray:
        return cells.numbers()

    @property
    def coarse(self) -> Task:
        """The simpler task by which splits are balanced, and inputs that give the outcome away are found."""
        return self

    def coarsened(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def gaps(self, targets: np.ndarray) -> Iterator[str]:
        """What these training targets cannot teach."""
        if lacking := [name for name, count in zip(self.classes, self.counts(targets), strict=False) if not count]:
            yield f"no training sample of {', '.join(lacking)}"

    def mistaken(self, targets: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Wrong labels, for a stress test."""
        return rng.choice(others, len(targets))

    # A plug-in's own models and loaders

    def for_outputs(self, outputs: int) -> Task:
        """The task that models with this many outputs learn."""
        if self.classes and len(self.classes) != outputs:
            raise ModelError(f"the models have {outputs} output(s), and task.classes lists {len(self.classes)}")
        return self

    def target_widths(self, outputs: int) -> tuple[int, ...]:
        """How many numbers a loader may give for a sample."""
        return (outputs,)

    def target_fault(self, targets: Tensor, outputs: int) -> str | None:
        return None if targets.isfinite().all() else f"a {self.kind} target is not finite"

    def as_read(self, targets: np.ndarray) -> np.ndarray:
        """A loader's targets, with the shape and type that a site's own files give."""
        rows = targets.reshape(len(targets), -1)
        return rows[:, 0].astype(self.target_type) if rows.shape[1] == 1 else targets

    # Training. Every loss is per sample, in float32.

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss against the labels."""

    @abstractmethod
    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        """The loss's derivative in outputs of shape … × outputs × samples, for many models at once.

        `used` is 1 for each sample that a model is fitted on, and 0 for the others, whose slope is 0.
        """

    def weight(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        """As `slope`, but the second derivative in each output alone, or a bound on it."""
        return outputs.new_full(outputs.shape, self.curvature) * used

    def lone_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss under ε, where a sample's may depend on no other sample."""
        return self.loss(outputs, targets)

    def lone_slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Its derivative, in outputs × `pieces` × samples."""
        return self.slope(outputs[:, 0], targets)[:, None]

    def distance(self, teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
        """The distillation loss. No gradient reaches the teacher."""
        return squared_difference(student, teacher.detach())

    def energy(self, private: Tensor, proxy: Tensor) -> Tensor:
        """How strongly the two models disagree."""
        return squared_difference(private, proxy)

    def examples(self, targets: np.ndarray, teacher: Tensor, weights: np.ndarray) -> Examples:
        """For a scikit-learn estimator: examples whose weighted loss is ℓ(targets) + weights · d(teacher)."""
        raise ModelError(f'no scikit-learn estimator can learn a {self.kind} task: set model = "boosting"')

    def prior(self, targets: Tensor, outputs: int) -> Tensor:
        """The output of a model that knows these labels and nothing of the inputs."""
        return targets.new_zeros(outputs).float()

    def summed_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of several models, from models × samples × outputs."""
        import torch

        return torch.as_tensor(torch.vmap(lambda own: self.loss(own, targets).double().sum())(outputs))

    def evidence(self, losses: Tensor, rows: float) -> Tensor:
        """The log-likelihood that summed losses stand for, up to a constant."""
        return -losses

    def baseline(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
        """From a predictor's outputs on a site's own samples. NaN stands for what they cannot tell."""
        return ()

    def beside_outputs(self, outputs: Tensor, point: OperatingPoint) -> dict[str, Tensor]:
        """What else an ONNX file gives."""
        return {}

    @property
    def outcome_models(self) -> tuple[OutcomeModel, ...]:
        """The regressions behind a paper's effects and its shared model. They give the last of the outputs."""
        return ()

    # What a person reads. Outputs are in the target's units.

    @property
    def in_words(self) -> str:
        """Completes "it predicts the target as …"."""
        return "a number"

    def counts(self, targets: np.ndarray) -> list[int]:
        """The samples of each class."""
        return []

    def sought(self, goal: Goal | None) -> list[int]:
        """The outputs that get a threshold."""
        if goal:
            raise ValueError(f"goal: a {self.kind} has no threshold")
        return []

    def calls(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> np.ndarray:
        """Predictions, in the form of the targets."""
        return outputs[:, 0]

    def named(self, targets: np.ndarray) -> list[Any]:
        return list(targets.reshape(len(targets), -1)[:, 0].tolist()) if len(targets) else []

    def output_columns(self, outputs: np.ndarray, point: OperatingPoint | None = None) -> dict[str, list[Any]]:
        """What `predict` writes."""
        return {"prediction": self.named(self.calls(outputs, point))}

    def sample_columns(self, test: Scored, calls: np.ndarray) -> dict[str, list[Any]]:
        """What test.csv says of each sample."""
        label = {"label": self.named(test.labels.targets)}
        return label | self.output_columns(test.outputs["final"]) | {"prediction": self.named(calls)}

    def scores(self, labels: Labels, outputs: np.ndarray, calls: np.ndarray) -> Scores:
        """What a site keeps of one predictor, beside the metrics."""
        return {}

    def findings(self, test: Scored, calls: dict[str, np.ndarray], sought: list[int]) -> Findings:
        """What a site stores for the sections of its report that only this kind has."""
        return {}

    @classmethod
    def chapters(cls, record: Findings, arms: Mapping[str, str]) -> Iterator[Chapter]:
        """Those sections, from a record that holds the `findings`. `arms` has each shown predictor's heading."""
        return iter(())


def squared_difference(first: Tensor, second: Tensor) -> Tensor:
    # Flat targets against a column of outputs would otherwise broadcast to a square.
    first = first.float().reshape(len(first), -1)
    return (first - second.float().reshape(first.shape)).square().mean(-1)
