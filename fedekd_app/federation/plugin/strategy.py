"""FedeKD as a strategy for other people's Flower apps."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from torch import nn

from fedekd_app.config.defaults import merge
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import expand, normalise
from fedekd_app.config.plan import PluginPlan
from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.errors import SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import METRICS
from fedekd_app.federation.internals import end_with_the_cause, is_simulation
from fedekd_app.federation.plugin import app_plan, linear_proxy
from fedekd_app.federation.plugin.app_run import drive, tell_outcome
from fedekd_app.federation.plugin.hyperparameters import check_closing, name_of, training_in
from fedekd_app.federation.server.driver import Driver
from fedekd_app.federation.server.progress import SiteMetrics
from fedekd_app.federation.server.protected import ProtectedStrategy
from fedekd_app.federation.server.round_strategy import Exchange, Quorum, weighted_means
from fedekd_app.federation.wire import to_record, to_tensors
from fedekd_app.methods.interface import Method
from fedekd_app.methods.registry import method_for, protects_updates
from fedekd_app.models.frozen import fingerprint, frozen_in
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.site.fold_packs import pack, unpack
from fedekd_app.site.setup import OWN
from fedekd_app.site.updates import floats, integers
from fedekd_app.storage.records import Tree
from fedekd_app.storage.tensorfile import Tensors

Summarise = Callable[[list[RecordDict], str], MetricRecord]
_FLOWERS_DEFAULT_ROUNDS = 3


class FedeKD(ProtectedStrategy):
    """Energy-gated federated distillation (Nguyen, Wang and Ku, arXiv 2605.05553).

    The arrays are those of a small proxy model. In each round a site trains its private model f on

        mean ℓ(f(x), y) + λ_kd · mean w · d(proxy(x), f(x)),    w = sigmoid(−β · standardised energy),

    and then distils f into its copy of the proxy, which the server averages. A proxy that is one linear layer is
    instead fitted by consensus, to all the sites' rows at once. Each site must answer query,
    train and evaluate messages with `fedekd_app.respond`. Sites are scored once, after the last round.

    Parameters
    ----------
    num_rounds : int, optional
        Needed under a wrapper, which does not pass it on. Otherwise `start` supplies it.
    fraction_train : float (default: 1.0)
        The share of the sites that train in a round.
    min_train_nodes : int (default: 2)
        The fewest sites to sample for one.
    fraction_evaluate : float (default: 1.0)
        It changes nothing: a site gets its final model in the closing exchange, so every site is in it.
    min_evaluate_nodes : int (default: 1)
        The fewest sites to start with, all of which are scored.
    min_available_nodes : int (default: 2)
        The sites to wait for before round 1, for at most `federation.start-timeout` seconds.
        It is raised to the other minimums.
    min_replies : int (default: 1)
        With fewer sound replies in a round, the run stops with `FedeKDError`. So it does if no site can close.
    aggregation : "mean", "uniform", "median" or "trimmed-mean" (default: "mean")
        "mean" weights by training samples. Under a wrapper the default is "uniform".
    task : "classification", "regression" or "multi-label" (default: "classification")
        Multi-label targets are samples × labels, each 1 or 0, or NaN or -1 to mask it.
    method : str (default: "fedekd-plus")
        "fedekd" is the paper's. A resumed run goes on with the method that it began with.
    beta, lambda_kd, temperature : float (default: 1.0)
        The gate's sharpness, the weight of distillation, and its temperature.
    settings : mapping, optional
        Any other setting, by dotted key: `{"patience": 3, "privacy.secure-sum": True}`. These win over the above.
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
        min_evaluate_nodes: int = 1,
        min_available_nodes: int = 2,
        min_replies: int = 1,
        aggregation: Literal["mean", "uniform", "median", "trimmed-mean"] | None = None,
        task: Literal["classification", "regression", "multi-label"] = "classification",
        method: str | None = None,
        beta: float = 1.0,
        lambda_kd: float = 1.0,
        temperature: float = 1.0,
        settings: Mapping[str, Any] | None = None,
        train_metrics_aggr_fn: Summarise | None = None,
        evaluate_metrics_aggr_fn: Summarise | None = None,
    ) -> None:
        end_with_the_cause()
        named = {
            "method": method,
            "rounds": num_rounds,
            "task.kind": task,
            "gate.beta": beta,
            "gate.lambda-kd": lambda_kd,
            "gate.temperature": temperature,
            "federation.fraction": fraction_train,
            "federation.aggregation": aggregation,
        }
        #: The settings that the script gives, without any default.
        self._chosen = merge(
            expand({key: value for key, value in named.items() if value is not None}),
            normalise(expand(dict(flatten(settings or {}))), Path.cwd()),
        )
        if not 0 <= fraction_evaluate <= 1 or min(min_train_nodes, min_available_nodes, min_replies) < 1:
            raise SettingsError("fraction_evaluate must be from 0 to 1, and every minimum at least 1")
        plan = app_plan.plan_of(self._chosen, {})
        if plan.privacy.secure_sum and plan.federation.fraction < 1:
            raise SettingsError("fraction_train: under privacy.secure-sum, sums over changing sites reveal them")
        if plan.privacy.epsilon and plan.has_vectors:
            raise SettingsError("plus.consensus: under privacy.epsilon an app's proxy learns by noisy steps instead")
        if plan.personalize.boosting:
            raise SettingsError("personalize.boosting: it needs a table under `fedekd run`")
        protects_updates(plan)  # refuses a method that cannot be protected
        if fraction_evaluate < 1:
            notices.warn("fraction_evaluate is ignored: a site left out of the closing exchange would have no model")
        if idle := app_plan.idle_in(self._chosen):
            notices.warn(f"Flower and your app decide where and how sites run, so {', '.join(idle)} has no effect")
        to_aggregate = max(plan.federation.min_sites or min_replies, FEWEST_IN_A_SUM if plan.privacy.secure_sum else 0)
        to_sample = max(min_train_nodes, to_aggregate)
        self._summaries = (train_metrics_aggr_fn, evaluate_metrics_aggr_fn)
        to_start = max(min_available_nodes, min_evaluate_nodes, to_sample)
        self._reset(plan, Quorum(None, to_start, to_sample, to_aggregate))

    def _reset(self, plan: PluginPlan, quorum: Quorum, grid: Grid | None = None) -> None:
        super().__init__(grid, plan, quorum)
        self._reads_config = bool(plan.plugin_version)
        self._frozen: Tensors = {}
        #: Under consensus: the user's own weight and bias, whose names the agreed ones take.
        self._layer: Tensors = {}

    @property
    def site_results(self) -> dict[str, dict[str, float]]:
        """Each site's closing metrics, such as `score`, `local-score`, `delta`, `delta-low` and `delta-high`."""
        return {
            name: _by_own_names(
                site | ({"delta": site["score"] - site["local-score"]} if "local-score" in site else {})
            )
            for name, site in self.progress.closed.items()
        }

    def with_counters(self, arrays: ArrayRecord) -> ArrayRecord:
        """Put the proxy's integer buffers back beside its weights. `start` does this; a wrapper's `start` does not."""
        last = unpack(to_tensors(arrays) | self.progress.buffers, self.plan.cross_validation)[-1]
        return to_record((self._published(last) if self._layer else last) | self._frozen)

    @property
    def method(self) -> Method[Any]:
        """A consensus must be of the task that the sites learn, which for a single output is another kind."""
        if not self._layer:
            return super().method
        task = self.plan.task.for_outputs(len(next(iter(self._layer.values()))))
        return method_for(self.plan.model_copy(update={"task": task}))

    def _published(self, broadcast: Tensors) -> Tensors:
        published = super()._published(broadcast)
        return linear_proxy.as_users_name(published, self._layer) if self._layer else published

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | nn.Module,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        out: str | Path | None = None,
        resume: bool = False,
        rewind: bool = False,
    ) -> Result:
        """As Flower's own `start`, with checkpoints. `evaluate_fn` and the result get the global proxy.

        Parameters
        ----------
        initial_arrays : ArrayRecord or torch.nn.Module
            The proxy's. Given the module itself, its frozen parameters never travel.
        timeout : float, optional
            By default the setting `federation.round-timeout`, an hour.
        train_config : ConfigRecord, optional
            It reaches the handler with every message. `lr`, `local-epochs`, `momentum` and `weight-decay` become
            `train.*` settings, and a site whose own optimiser or loader departs from them or `batch-size` refuses.
        out : str or Path, optional
            A folder for a checkpoint after every round, result.json, report.html and the global proxy.
        resume : bool (default: False)
            Go on with the experiment in `out`, instead of starting a new one.
        rewind : bool (default: False)
            With `resume`, go on from the round before the last, as a damaged checkpoint needs.
        """
        if resume and not out:
            raise SettingsError("resume: name the interrupted experiment's folder in out=")
        if rewind and not resume:
            raise SettingsError("rewind: it goes with resume=True")
        if timeout is None:
            timeout = self.plan.federation.round_timeout
        if num_rounds is None:
            num_rounds = self.plan.rounds if "rounds" in self._chosen else _FLOWERS_DEFAULT_ROUNDS
        self._chosen = merge(self._chosen, {"rounds": num_rounds, "federation": {"round-timeout": timeout}})
        if out and resume and (begun := app_plan.began_with(Path(out))) and app_plan.VERSION not in begun:
            notices.say("release 0.2 began this run, so it keeps its defaults and splits, and reads no train_config")
            self._reset(app_plan.as_begun(self._chosen, begun), self.quorum, grid)
        else:
            self._plan_by(app_plan.with_consensus(self._chosen, _learnt(initial_arrays)), train_config or {}, grid)
            check_closing(self.app_config, evaluate_config or {})
            if unread := [key for key in {**self.app_config, **(evaluate_config or {})} if not self._reads(key)]:
                notices.say(f"FedeKD does not read {', '.join(unread)}, and leaves that to your handler")
        weights, folder = self._first_broadcast(initial_arrays), RunFolder(Path(out).absolute()) if out else None
        workers = os.cpu_count() if is_simulation(grid) else None
        driver = Driver(self, folder, partial(app_plan.result_of, self.plan), workers=workers)
        driver.train_config, driver.evaluate_config = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        if evaluate_fn:
            driver.evaluate_fn = lambda round, arrays: evaluate_fn(round, self.with_counters(arrays))
        result = drive(driver, grid, weights, resume=resume, rewind=rewind)
        tell_outcome(self.plan, self.progress)
        result.arrays = self.with_counters(result.arrays)
        return result

    def _plan_by(self, chosen: Tree, train_config: Mapping[str, Any], grid: Grid | None) -> None:
        self._reset(app_plan.plan_of(chosen, train_config), self.quorum, grid)
        self.app_config = app_plan.config_of(chosen, train_config)

    def _reads(self, key: str) -> bool:
        return key in ("server-round", "optimizer") or name_of(key) in training_in(self.app_config)

    def _first_broadcast(self, initial: ArrayRecord | nn.Module) -> Tensors:
        """Returns its floating-point weights."""
        method = method_for(self.plan)
        if method.payload().down == "other" and not self.plan.task.outputs:
            raise SettingsError(f"task.classes: {self.plan.method} sends no proxy, so list the classes in settings=")
        if isinstance(initial, nn.Module):
            initial = copy.deepcopy(initial).cpu()
            frozen = frozen_in(initial) if method.payload().down == "proxy" else {}
            self.roster.encoder = fingerprint(frozen)
            self._frozen = {key: value.float() for key, value in frozen.items()}
            weights = {key: value for key, value in initial.state_dict().items() if key not in frozen}
        else:
            weights = to_tensors(initial)
        if self.plan.has_vectors:
            self._layer, weights = weights, linear_proxy.as_methods_name(weights)
        self.initial = self.method.first_broadcast(weights)
        packed = pack([self.initial] * (self.plan.cross_validation + 1))
        self.progress.buffers = integers(packed)
        return floats(packed)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if "rounds" not in self._chosen:
            raise SettingsError(
                "under a wrapper, give the number of rounds to the strategy too: FedeKD(num_rounds=...)"
            )
        if not self._grid and protects_updates(self.plan):
            raise SettingsError("privacy: a wrapper would alter masked or noised updates, so call FedeKD's own start")
        if not self._grid and (self.plan.cross_validation or self.plan.has_vectors):
            raise SettingsError("folds and consensus send more than one model's weights, so call FedeKD's own start")
        if not (self._grid or self.roster.nodes):
            self._plan_by(merge(app_plan.UNDER_A_WRAPPER, self._chosen), config, None)
        if self._reads_config:
            self.app_config |= config  # a subclass may change it from round to round
        if self.stopped:  # a wrapper's loop goes on to the last round all the same
            self.exchange = Exchange()
            return []
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.stopped:
            return None, None
        arrays, _ = super().aggregate_train(server_round, replies)
        if self.stopped and not self._grid:
            notices.say(self.why_stopped)
        return arrays, _summarised(self._summaries[0], self.exchange.metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._grid:
            check_closing(self.app_config, config)
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        if server_round < self.plan.rounds:
            return None
        super().aggregate_evaluate(server_round, replies)
        if not self._grid:
            self.check_closed()
            tell_outcome(self.plan, self.progress)
        return _summarised(self._summaries[1], self.progress.closed)


def _learnt(initial: ArrayRecord | nn.Module) -> Tensors:
    if not isinstance(initial, nn.Module):
        return to_tensors(initial)
    frozen = frozen_in(initial)
    return {key: value for key, value in initial.state_dict().items() if key not in frozen}


def _summarised(summarise: Summarise | None, sites: SiteMetrics) -> MetricRecord | None:
    if not sites:
        return None
    if summarise is None:
        return MetricRecord(_by_own_names(weighted_means(sites)))
    records = [RecordDict({METRICS: MetricRecord(_by_own_names(site))}) for site in sites.values()]
    return summarise(records, "num-examples")


def _by_own_names(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A user's metric keeps its prefix only where one of ours has its name."""
    return {key if key.removeprefix(OWN) in metrics else key.removeprefix(OWN): value for key, value in metrics.items()}
