"""What `load_model` returns: a torch module that is also a fitted scikit-learn estimator."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from torch import Tensor, nn

from fedekd_app.data.questions import collected_warnings
from fedekd_app.errors import DataError, ModelError
from fedekd_app.inference.export import Exported

if TYPE_CHECKING:
    from fedekd_app.inference.prediction import Inputs, Predictions


class LoadedModel(nn.Module):
    """Called, it takes prepared tensors. `predict`, `predict_proba` and `score` take data as the site has it."""

    def __init__(self, exported: Exported, blend: nn.Module) -> None:
        super().__init__()
        self.exported, self.network, self._warned = exported, exported.in_units(blend), False
        self.eval()

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        outputs: Tensor = self.network(*inputs, **named)
        return outputs

    @property
    def classes_(self) -> np.ndarray:
        """Sorted, as scikit-learn assumes, and numbers or booleans if they read so. Labels keep the task's order."""
        task = self.exported.task
        if not task.has_classes:
            raise AttributeError(f"a {task.kind} model has no classes")
        return np.sort(_values(task.classes)) if task.exclusive else np.array(task.classes)

    def predict(self, inputs: Inputs) -> np.ndarray:
        """Classes, at the model's threshold; a 1 or 0 for each label; or numbers."""
        task, calls = self.exported.task, self._predictions(inputs).predictions
        if task.exclusive:
            return _values(task.classes)[[task.classes.index(name) for name in calls]]
        if task.has_classes:
            return np.array([[f"|{name}|" in f"|{called}|" for name in task.classes] for called in calls], int)
        return np.array(calls)

    def predict_proba(self, inputs: Inputs) -> np.ndarray:
        """A column for each of `classes_`, or for each horizon."""
        task, chances = self.exported.task, self._predictions(inputs).probabilities
        if chances is None:
            raise ModelError(f"a {task.kind} model gives no probabilities")
        return chances[:, np.argsort(_values(task.classes))] if task.exclusive else chances

    def score(self, inputs: Inputs, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, or R², as scikit-learn's own estimators give."""
        from sklearn.metrics import accuracy_score, r2_score

        task = self.exported.task
        if not (task.has_classes or task.scaled):
            raise ModelError(f"a {task.kind} model has no usual score: use fedekd_app.evaluate, or pass `scoring`")
        if task.exclusive and (strangers := set(np.ravel(y).tolist()) - set(self.classes_.tolist())):
            raise DataError(f"y has {strangers.pop()!r}, and the model's classes are {self.classes_.tolist()}")
        measure = accuracy_score if task.has_classes else r2_score
        return float(measure(y, self.predict(inputs), sample_weight=sample_weight))

    def fit(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError("this model is fitted by its federation, and cannot be fitted again: use fedekd_app.run")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        task, inputs = self.exported.task, InputTags(allow_nan=True, categorical=True, string=True)
        if not task.has_classes:
            return Tags("regressor", TargetTags(True), regressor_tags=RegressorTags(), input_tags=inputs)
        classifier = ClassifierTags(multi_label=not task.exclusive)
        return Tags("classifier", TargetTags(True), classifier_tags=classifier, input_tags=inputs)

    def _predictions(self, inputs: Inputs) -> Predictions:
        """Only the first call that has warnings gives them, since scikit-learn makes hundreds on altered rows."""
        from fedekd_app.inference.prediction import predict_with  # which needs more than the plug-in's lean install has

        task = self.exported.task
        if not (task.columns or task.image):
            raise ModelError("a model from your own Flower app reads no data: call it on its tensors")
        with collected_warnings() as found:
            blend = self.network.get_submodule("model") if task.scaled else self.network
            predictions = predict_with(self.exported, blend, inputs, {})
        if not isinstance(inputs, str | Path) and len(predictions.ids) != len(inputs):
            raise DataError(f"not every row has a prediction: {'; '.join(found)}")
        for text in () if self._warned else found:
            warnings.warn(text, stacklevel=3)
        self._warned |= bool(found)
        return predictions


def _values(names: tuple[str, ...]) -> np.ndarray:
    """The classes as pandas would read them."""
    if {name.lower() for name in names} == {"false", "true"}:
        return np.array([name.lower() == "true" for name in names])
    whole = all(name.removeprefix("-").isdecimal() and name == str(int(name)) for name in names)
    return np.array(list(map(int, names))) if whole else np.array(names, object)


def load_model(
    folder: str | Path,
    *,
    private: nn.Module | None = None,
    proxy: nn.Module | None = None,
    code_dir: str | Path | None = None,
    trust_code: bool = False,
) -> LoadedModel:
    """A site's final predictor: preprocessed inputs to logits, or to predictions in the target's units.

    It is also a fitted scikit-learn estimator, whose `predict` and `predict_proba` take a DataFrame.

    Parameters
    ----------
    folder : str or Path
        The site's `model` folder.
    private, proxy : torch.nn.Module, optional
        The architectures, for a model trained through `respond`. They are copied, not changed.
        `proxy` is needed only where the predictor is a blend.
    code_dir : str or Path, optional
        A folder of your own that holds a `module:factory` model's code. Modules in it may be imported.
    trust_code : bool
        Import whatever code the model names: from `code_dir`, the model's folder, the current folder, or the
        installed packages. Built-in models need neither.
    """
    exported, code = Exported.open(Path(folder)), Path(code_dir) if code_dir else None
    return LoadedModel(exported, exported.blend({"private": private, "proxy": proxy}, code, trust_code))
