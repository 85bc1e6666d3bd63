"""scikit-learn's own models, as yardsticks in a study of tables or of an encoder's features."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from threadpoolctl import threadpool_limits
from torch import Tensor

from fedekd_app.errors import SettingsError
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import MethodConfig
from fedekd_app.models.estimator import Estimator, graph_of, outputs_from, predicted, spread_of
from fedekd_app.models.trees import Trees
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors, checksum
from fedekd_app.training.vectors import Standard, Vectors

_PENALTIES = np.logspace(0.5, 3.5, 7)
_MOST_COLUMNS_A_SPLIT = 64


class _Search(NamedTuple):
    #: None where every row has one class.
    best: Any
    held_out: Tensor


#: Every site of a study's cell fits the same pooled model, so a process keeps it, by a checksum of its rows.
_pooled_fits: dict[str, _Search] = {}


class _Live(Estimator):
    """It becomes a graph only when it is exported, so a study needs no extra."""

    def __init__(self, fitted: Any, outputs: int) -> None:
        super().__init__(type(fitted).__name__, b"", fitted.n_features_in_, spread_of(fitted, outputs))
        self.fitted = fitted

    @cached_property
    def graph(self) -> bytes:
        return graph_of(self.fitted, self.width)

    def run(self, rows: np.ndarray) -> np.ndarray:
        with threadpool_limits(1):
            return predicted(self.fitted, rows)


class Linear(Method[MethodConfig]):
    """Logistic or ridge regression on the site's training and validation rows, tuned by five-fold cross-validation."""

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="nothing", down="nothing")

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        return state, {}

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        if not (site.task.exclusive or site.task.scaled):
            raise SettingsError(f"{type(self).__name__} takes classification and regression only")
        own = site.vectors()
        with threadpool_limits(1):
            best, held_out = self.fitted(site, own)
        model = Trees.constant(held_out[0]) if best is None else _Live(best, site.task.outputs)
        return {"private": Member(model, held_out=held_out)}

    def fitted(self, site: SiteRound, own: Vectors) -> _Search:
        return _searched(*self.candidates(site), own.inputs, own.targets, site.task.outputs)

    def candidates(self, site: SiteRound) -> tuple[Any, dict[str, Any]]:
        if site.task.scaled:
            return Ridge(), {"alpha": _PENALTIES}
        return LogisticRegression(max_iter=1000), {"C": 1 / _PENALTIES}


class Boosting(Linear):
    def candidates(self, site: SiteRound) -> tuple[Any, dict[str, Any]]:
        kind = HistGradientBoostingRegressor if site.task.scaled else HistGradientBoostingClassifier
        share = min(1.0, _MOST_COLUMNS_A_SPLIT / site.vectors().inputs.shape[1])
        model = kind(max_iter=50, min_samples_leaf=10, max_features=share, max_bins=32, random_state=0)
        return model, {"learning_rate": [0.03, 0.1], "max_depth": [1, 3]}


class PooledLinear(Linear):
    """The same on all sites' rows, with an intercept for each site, and weights for its own columns."""

    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="nothing", down="nothing", pools_data=True)

    def fitted(self, site: SiteRound, own: Vectors) -> _Search:
        sites = site.pooled_vectors()
        shared = Standard.of(torch.stack([vectors.shared().moments() for vectors in sites.values()]).sum(0))
        standards = {name: vectors.standard(shared) for name, vectors in sites.items()}

        def pooled(name: str, inputs: Tensor) -> Tensor:
            inputs, own = sites[name].on(standards[name], inputs), sites[name].home
            apart = [
                inputs[:, own] if other == name else torch.zeros(len(inputs), int(vectors.home.sum()))
                for other, vectors in sites.items()
            ]
            # The flags are large, so that the penalty leaves each site's intercept nearly free.
            flags = 10.0 * torch.tensor([name == other for other in sites]).expand(len(inputs), -1)
            return torch.cat([inputs[:, ~own], *apart, flags], 1)

        inputs = torch.cat([pooled(name, vectors.inputs) for name, vectors in sites.items()])
        scales = {name: vectors.target_scale if site.task.scaled else 1 for name, vectors in sites.items()}
        targets = torch.cat([vectors.targets * scales[name] for name, vectors in sites.items()])
        if (key := checksum({"inputs": inputs, "targets": targets})) not in _pooled_fits:
            _pooled_fits[key] = _searched(*self.candidates(site), inputs, targets, site.task.outputs)
        (best, held_out), scale = copy.deepcopy(_pooled_fits[key]), scales[site.name]
        if best is not None:  # `pooled` is affine, so the same model can take this site's own inputs
            width = own.inputs.shape[1]
            origin, units = (pooled(site.name, rows).numpy() for rows in (torch.zeros(1, width), torch.eye(width)))
            best.intercept_ = (best.intercept_ + best.coef_ @ origin[0]) / scale
            best.coef_, best.n_features_in_ = best.coef_ @ (units - origin).T / scale, width
        parts = held_out.split([len(vectors.inputs) for vectors in sites.values()])
        return _Search(best, parts[list(sites).index(site.name)] / scale)


def _searched(model: Any, grid: Any, inputs: Tensor, targets: Tensor, outputs: int) -> _Search:
    rows, labels, folds = inputs.numpy(), targets.numpy().ravel(), KFold(5, shuffle=True, random_state=0)

    def outputs_of(fitted: Any, rows: np.ndarray) -> Tensor:
        return outputs_from(torch.from_numpy(predicted(fitted, rows)), spread_of(fitted, outputs))

    def only(labels: np.ndarray) -> Tensor | None:
        """The outputs where every row has one class, which a classifier refuses."""
        alike = not targets.is_floating_point() and (labels == labels[0]).all()
        return outputs_from(torch.ones(1, 1), torch.eye(outputs)[labels[:1].tolist()]) if alike else None

    def log_likelihood(fitted: Any, rows: np.ndarray, labels: np.ndarray) -> float:
        return float(outputs_of(fitted, rows).log_softmax(1)[np.arange(len(labels)), labels].mean())

    if (constant := only(labels)) is not None:
        return _Search(None, constant.repeat(len(rows), 1))
    scoring = "neg_mean_squared_error" if targets.is_floating_point() else log_likelihood
    # One fold that cannot be fitted would leave every candidate without a score.
    fittable = [(used, held) for used, held in folds.split(rows) if only(labels[used]) is None]
    best = GridSearchCV(model, grid, cv=fittable or folds, scoring=scoring).fit(rows, labels).best_estimator_
    held_out = torch.zeros(len(rows), outputs)
    for used, held in folds.split(rows):
        found = only(labels[used])
        held_out[held] = outputs_of(clone(best).fit(rows[used], labels[used]), rows[held]) if found is None else found
    return _Search(best, held_out)
