"""FedeKD as a strategy for other people's Flower apps."""

import copy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import expand, normalise, validate
from fedekd_app.config.sections import Privacy
from fedekd_app.config.settings import Plan, flatten
from fedekd_app.errors import FederationError, SettingsError
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.strategy import Quorum, RoundStrategy
from fedekd_app.federation.vocabulary import METRICS

Summarise = Callable[[list[RecordDict], str], MetricRecord]
_FLOWERS_DEFAULT_ROUNDS = 3


class FedeKD(RoundStrategy):
    """Energy-gated federated distillation (Nguyen, Wang and Ku, arXiv 2605.05553).

    The arrays are those of a small proxy model. In each round a site trains its private model f on

        mean ℓ(f(x), y) + λ_kd · mean w · d(proxy(x), f(x)),    w = sigmoid(−β · standardised energy),

    and then distils f into its copy of the proxy, which the server averages. Each site must answer
    query, train and evaluate messages with `fedekd_app.respond`. Sites are scored once, after the last round.

    Parameters
    ----------
    num_rounds : int, optional
        Needed under a wrapper, which does not pass it on. Otherwise `start` supplies it.
    fraction_train, fraction_evaluate : float (default: 1.0)
        The share of the sites that train in a round, and that get the closing exchange and so a final model.
    min_train_nodes, min_evaluate_nodes : int (default: 2)
        The fewest sites to sample for each.
    min_available_nodes : int (default: 2)
        The sites to wait for before round 1, for at most `federation.start-timeout` seconds.
        It is raised to `min_train_nodes` and `min_replies`.
    min_replies : int (default: 1)
        With fewer sound replies in a round, the run stops with `FedeKDError`. So it does if no site can close.
    aggregation : "mean", "uniform", "median" or "trimmed-mean" (default: "mean")
        "mean" weights by training samples.
    task : "classification", "regression" or "multi-label" (default: "classification")
        Multi-label targets are samples × labels, each 1 or 0, or NaN or -1 to mask it.
    method : str (default: "fedekd")
        Also "fedekd-plus", which needs a validation loader at every site.
    beta, lambda_kd, temperature : float (default: 1.0)
        The gate's sharpness, the weight of distillation, and its temperature.
    settings : mapping, optional
        Any other setting, by dotted key: `{"train.epochs": 1, "twin": False}`. These win over the arguments above.
    train_metrics_aggr_fn, evaluate_metrics_aggr_fn : callable, optional
        As in Flower's `FedAvg`. By default each figure is a mean weighted by training samples.
    """

    def __init__(
        self,
        num_rounds: int | None = None,
        *,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        min_replies: int = 1,
        aggregation: Literal["mean", "uniform", "median", "trimmed-mean"] = "mean",
        task: Literal["classification", "regression", "multi-label"] = "classification",
        method: str = "fedekd",
        beta: float = 1.0,
        lambda_kd: float = 1.0,
        temperature: float = 1.0,
        settings: Mapping[str, Any] | None = None,
        train_metrics_aggr_fn: Summarise | None = None,
        evaluate_metrics_aggr_fn: Summarise | None = None,
    ) -> None:
        named = {
            "method": method,
            "task": {"kind": task},
            "gate": {"beta": beta, "lambda-kd": lambda_kd, "temperature": temperature},
            "federation": {"fraction": fraction_train, "aggregation": aggregation},
            **({} if num_rounds is None else {"rounds": num_rounds}),
        }
        tree = merge(named, normalise(expand(dict(flatten(settings or {}))), Path.cwd()))
        if not 0 <= fraction_evaluate <= 1 or min(min_train_nodes, min_available_nodes, min_replies) < 1:
            raise SettingsError("fraction_evaluate must be from 0 to 1, and every minimum at least 1")
        plan = validate(Plan, tree)
        if plan.cross_validation:
            raise SettingsError("folds: your own loaders decide the splits, so cross-validation needs `fedekd run`")
        if plan.privacy != Privacy():
            raise SettingsError(
                "privacy: a secure sum and ε need `fedekd run`, which knows each site's peers and patients"
            )
        to_aggregate = plan.federation.min_sites or min_replies
        to_sample = max(min_train_nodes, to_aggregate)
        super().__init__(plan, Quorum(None, max(min_available_nodes, to_sample), to_sample, to_aggregate))
        self._rounds_known = "rounds" in tree
        self._evaluating = (fraction_evaluate, min_evaluate_nodes if fraction_evaluate else 0)
        self._summaries = (train_metrics_aggr_fn, evaluate_metrics_aggr_fn)

    @property
    def site_results(self) -> dict[str, dict[str, float]]:
        """Each site's closing metrics, such as `score`, `local-score`, `delta`, `delta-low` and `delta-high`."""
        return {
            name: metrics | ({"delta": metrics["score"] - metrics["local-score"]} if "local-score" in metrics else {})
            for name, metrics in self.progress.closed.items()
        }

    def with_counters(self, arrays: ArrayRecord) -> ArrayRecord:
        """Put the proxy's integer buffers back beside its weights. `start` does this; a wrapper's `start` does not."""
        return ArrayRecord({**arrays, **{key: Array(value.numpy()) for key, value in self.progress.buffers.items()}})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's own `start`, for a new experiment. `evaluate_fn` and the result get the global proxy.

        `timeout` is by default the setting `federation.round-timeout`, an hour.
        """
        if timeout is None:
            timeout = self.plan.federation.round_timeout
        if num_rounds is None:
            num_rounds = self.plan.rounds if self._rounds_known else _FLOWERS_DEFAULT_ROUNDS
        self.plan = validate(
            Plan, merge(self.plan.model_dump(), {"rounds": num_rounds, "federation": {"round-timeout": timeout}})
        )
        self._rounds_known = True
        if self.progress.round:
            RoundStrategy.__init__(self, self.plan, self.quorum, Progress())
        evaluate = evaluate_fn and (lambda round, arrays: evaluate_fn(round, self.with_counters(arrays)))
        result = super().start(
            grid, copy.deepcopy(initial_arrays), num_rounds, timeout, train_config, evaluate_config, evaluate
        )
        result.arrays = self.with_counters(result.arrays)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._rounds_known:
            raise SettingsError(
                "under a wrapper, give the number of rounds to the strategy too: FedeKD(num_rounds=...)"
            )
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = super().aggregate_train(server_round, replies)
        return arrays, self._summarised(self._summaries[0], metrics)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        metrics = super().aggregate_evaluate(server_round, replies)
        if self.exchange.sent and metrics is None:
            causes = "; ".join(f"{name} {why}" for name, why in self.exchange.left_out.items())
            raise FederationError(f"no site has its final model: {causes}")
        return self._summarised(self._summaries[1], metrics)

    def _summarised(self, summarise: Summarise | None, default: MetricRecord | None) -> MetricRecord | None:
        if summarise is None or default is None:
            return default
        return summarise(
            [RecordDict({METRICS: MetricRecord(site)}) for site in self.exchange.metrics.values()], "num-examples"
        )

    def _closing(self, present: list[str]) -> list[str]:
        return self._sample(present, self.plan.rounds + 1, *self._evaluating)
