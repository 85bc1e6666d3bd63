"""scikit-learn's own models, as yardsticks in a study of tables or of an encoder's features. None can be exported."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fedekd_app.errors import SettingsError
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.settings import MethodConfig
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors, checksum
from fedekd_app.training.vectors import Standard, Vectors

_PENALTIES = np.logspace(0.5, 3.5, 7)
_UNSEEN_CLASS = 1e-4
_MOST_COLUMNS_A_SPLIT = 64
#: Every site of a study's cell fits the same pooled model, so a process keeps it, by a checksum of its rows.
_pooled_fits: dict[str, Callable[[Tensor], Tensor]] = {}


class _Fitted(nn.Module):
    def __init__(self, predict: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.predict = predict

    def forward(self, inputs: Tensor) -> Tensor:
        with threadpool_limits(1):
            return self.predict(inputs.cpu()).float().to(inputs.device)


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
        outputs = state.private.frozen()(next(site.train.in_order())[0][:2]).shape[1]
        with threadpool_limits(1):
            model = _Fitted(self.fitted(site, own, outputs))
        # It has tuned itself, so it offers the site's own choices no evidence.
        return {"private": Member(model, held_out=torch.zeros(len(own.inputs), outputs))}

    def fitted(self, site: SiteRound, own: Vectors, outputs: int) -> Callable[[Tensor], Tensor]:
        return _searched(*self.candidates(site), own.inputs, own.targets, outputs)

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

    def fitted(self, site: SiteRound, own: Vectors, outputs: int) -> Callable[[Tensor], Tensor]:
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
            _pooled_fits[key] = _searched(*self.candidates(site), inputs, targets, outputs)
        return lambda rows: _pooled_fits[key](pooled(site.name, rows)) / scales[site.name]


def _searched(model: Any, grid: Any, inputs: Tensor, targets: Tensor, outputs: int) -> Callable[[Tensor], Tensor]:
    folds = KFold(5, shuffle=True, random_state=0)
    if targets.is_floating_point():
        search = GridSearchCV(model, grid, cv=folds, scoring="neg_mean_squared_error")
        search.fit(inputs.numpy(), targets.numpy())
        return lambda rows: torch.from_numpy(search.predict(rows.numpy()))

    def chances(fitted: Any, rows: Any) -> np.ndarray:
        every = np.full((len(rows), outputs), _UNSEEN_CLASS)
        every[:, fitted.classes_] = fitted.predict_proba(rows)
        return np.asarray(every / every.sum(1, keepdims=True))

    if len(classes := targets.unique()) == 1:
        return lambda rows: torch.full((len(rows), outputs), _UNSEEN_CLASS).index_fill(1, classes, 1).log()

    def log_likelihood(fitted: Any, rows: np.ndarray, labels: np.ndarray) -> float:
        return float(np.log(chances(fitted, rows)[np.arange(len(labels)), labels] + 1e-15).mean())

    # One fold that cannot be fitted would leave every candidate without a score.
    fittable = [(train, test) for train, test in folds.split(inputs) if len(targets[train].unique()) > 1]
    search = GridSearchCV(model, grid, cv=fittable or folds, scoring=log_likelihood).fit(
        inputs.numpy(), targets.numpy()
    )
    return lambda rows: torch.from_numpy(chances(search, rows.numpy())).log()
