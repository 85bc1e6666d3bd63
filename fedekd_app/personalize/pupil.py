"""A private model that is fitted in one go, after the last round: boosting, an estimator, or a head on its own encoder.

It learns from the labels and from the proxy's outputs, each row weighted by the gate. The gate compares the two
models on rows that neither was fitted on, since on its own rows a forest is always right.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fedekd_app.errors import ModelError, SettingsError
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.methods.backward import GateConfig, energy_of, gate_on
from fedekd_app.methods.interface import Candidates, Method, SiteRound, no_vectors
from fedekd_app.methods.local import LocalMethod
from fedekd_app.models.build import Recipe
from fedekd_app.models.estimator import Estimator, outputs_from, predicted, spread_of
from fedekd_app.models.predictor import Predictor
from fedekd_app.models.trees import Trees
from fedekd_app.models.wrappers import Member
from fedekd_app.personalize.boosting import boost
from fedekd_app.personalize.evidence import Scorer
from fedekd_app.personalize.stacking import fit_temperature
from fedekd_app.tasks.task import Examples, Task
from fedekd_app.training.linear import LinearFits
from fedekd_app.training.samples import outputs_on
from fedekd_app.training.vectors import Standard, Vectors

_LEAST_WEIGHT = 0.01
_TRIAL_ROWS = 200


@dataclass(frozen=True)
class _Lesson:
    """A task whose derivatives are those of ℓ + weights · d(teacher). Held-out rows are still judged by ℓ alone."""

    task: Task
    teacher: Tensor
    #: λ_kd times the gate, for each row.
    weights: Tensor
    temperature: float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    @property
    def curvature(self) -> float:
        return self.task.curvature * (1 + float(self.weights.max()))

    def slope(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        def distance(student: Tensor) -> Tensor:
            return (self.weights * self.task.distance(self.teacher, student.T, self.temperature)).sum()

        pull: Tensor = torch.vmap(torch.func.grad(distance))(outputs.reshape(-1, *outputs.shape[-2:]))
        return self.task.slope(outputs, targets, used) + pull.reshape(outputs.shape) * used

    def weight(self, outputs: Tensor, targets: Tensor, used: Tensor | float = 1.0) -> Tensor:
        return self.task.weight(outputs, targets, used) * (1 + self.weights)


class OwnFeatures(NamedTuple):
    """A site's rows as its own encoder sees them."""

    vectors: Vectors
    #: From a linear model's weight and bias to that model on the encoder.
    head: Callable[[Tensor, Tensor], Predictor]


def check_teaches(method: Method[Any], name: str) -> None:
    if isinstance(method.config, GateConfig):
        if getattr(energy_of(method.config), "uses_features", False):
            raise SettingsError("gate.energy: it compares two networks' features, and this site's model is no network")
    elif not isinstance(method, LocalMethod):
        raise SettingsError(f"method: {name} trains only networks, so this site's model needs fedekd-plus or fedekd")


@dataclass(frozen=True)
class Pupil:
    site: SiteRound
    recipe: Recipe
    encoded: Callable[[], OwnFeatures] = no_vectors

    @cached_property
    def untaught(self) -> Member:
        return self._fitted(None)

    def in_place(self, candidates: Candidates, method: Method[Any]) -> Candidates:
        """In that of the network that stood in for it."""
        config, proxy, own = method.config, candidates.get("proxy"), self.untaught
        if proxy and isinstance(config, GateConfig) and config.gate.lambda_kd:
            assert own.held_out is not None
            teacher = self._outputs(proxy) if proxy.held_out is None else proxy.held_out
            weights = config.gate.lambda_kd * gate_on(config, self.site, own.held_out, teacher)
            own = self._fitted(_Lesson(self.site.task, teacher, weights, config.gate.temperature))
        return candidates | {"private": own}

    def _outputs(self, proxy: Member) -> Tensor:
        """On the rows of `Vectors`, from inputs that may hold pixels too."""
        site, frozen = self.site, self.site.engine.exact().frozen(proxy.model)
        splits = (site.samples[name] for name in ("train", "validation") if name in site.samples)
        outputs = torch.cat([outputs_on(split, frozen)[0] for split in splits]).cpu()
        return outputs if proxy.offset is None else outputs + proxy.offset.cpu()

    def _head(self, task: Task) -> Member:
        vectors, head = self.encoded()
        vectors = replace(vectors, target_scale=1.0)  # as the teacher's outputs are
        tuned = LinearFits(vectors, Standard.of(vectors.moments()), task, task.outputs).tuned_alone()
        return Member(head(tuned.state_dict["1.weight"], tuned.state_dict["1.bias"]), held_out=tuned.held_out)

    def _fitted(self, lesson: _Lesson | None) -> Member:
        if self.recipe.encoder:
            return self._head(cast(Task, lesson or self.site.task))
        vectors, task, estimator = self.site.vectors(), self.site.task, self.recipe.estimator
        if estimator is None:
            trees, held_out = boost(vectors, cast(Task, lesson or task))
            return Member(trees, held_out=held_out)
        held_out, inputs = torch.zeros(len(vectors.inputs), task.outputs), vectors.inputs.numpy()
        examples = _examples(task, vectors.targets, lesson)
        for fold in vectors.folds.unique():
            held = vectors.folds == fold
            if (fitted := _fit(estimator, inputs, examples, (~held).numpy())) is None:
                held_out[held] = task.prior(vectors.targets[~held], task.outputs)
            else:
                found = torch.from_numpy(predicted(fitted, inputs[held.numpy()]))
                held_out[held] = outputs_from(found, spread_of(fitted, task.outputs))
        if (fitted := _fit(estimator, inputs, examples, np.ones(len(inputs), bool))) is None:
            return Member(Trees.constant(task.prior(vectors.targets, task.outputs)), held_out=held_out)
        scorer = Scorer(task, METRICS[task.metric], self.site.train)
        temperature = fit_temperature(scorer, held_out, vectors.targets) if task.has_classes else 1.0
        return Member(Estimator.of(fitted, inputs.shape[1], task.outputs, temperature), held_out=held_out / temperature)


def _examples(task: Task, targets: Tensor, lesson: _Lesson | None) -> Examples:
    teacher = lesson.teacher if lesson else torch.zeros(len(targets), task.outputs)
    return task.examples(targets.numpy().ravel(), teacher, lesson.weights.numpy() if lesson else np.zeros(len(targets)))


def _fit(estimator: Any, inputs: np.ndarray, examples: Examples, used: np.ndarray) -> Any:
    """None where every row has the same label, which most estimators refuse."""
    from sklearn.base import clone
    from threadpoolctl import threadpool_limits

    (rows, labels, weights), key = examples, _weight_argument(estimator)
    # An estimator that takes no weights gets a random sample of the examples instead.
    kept = used[rows] & (weights > (_LEAST_WEIGHT if key else np.random.default_rng(0).random(len(weights))))
    if len(np.unique(labels[kept])) < 2:
        return None
    estimator, weighted = clone(estimator), {key: weights[kept]} if key and (weights[kept] != 1).any() else {}
    settings = estimator.get_params().items()
    estimator.set_params(**{name: 0 for name, value in settings if name.endswith("random_state") and value is None})
    try:
        with threadpool_limits(1):
            return estimator.fit(inputs[rows[kept]], labels[kept], **weighted)
    except Exception as error:
        raise ModelError(f"fitting {type(estimator).__name__} raised {type(error).__name__}: {error}") from error


def _weight_argument(estimator: Any) -> str | None:
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return (inner := _weight_argument(last)) and f"{name}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def try_estimator(estimator: Any, task: Task, features: int) -> None:
    """On made-up rows, so that what cannot be fitted or stored is refused before training, whatever the data."""
    inputs = np.random.default_rng(0).random((_TRIAL_ROWS, features or task.input_shape[0]), np.float32)
    examples, name = _examples(task, torch.arange(_TRIAL_ROWS) % max(2, task.outputs), None), type(estimator).__name__
    if task.has_classes != hasattr(estimator, "predict_proba"):
        wanted = "a classifier that has predict_proba" if task.has_classes else "a regressor"
        raise ModelError(f"a {task.kind} task needs {wanted}, and this {name} is none")
    fitted = _fit(estimator, inputs, examples, np.ones(_TRIAL_ROWS, bool))
    Estimator.of(fitted, inputs.shape[1], task.outputs).run(inputs[:2])
