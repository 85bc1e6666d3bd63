"""The one loop that takes a strategy from its handshake to its closing, and records each round."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from safetensors import SafetensorError

from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError, FederationError, StateError
from fedekd_app.evaluation.exhibits import SHARED_MODEL, Chapter
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSALS
from fedekd_app.federation.notices import Event
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.monitor import Watch
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.round_strategy import RoundStrategy
from fedekd_app.federation.server.transport import exchange
from fedekd_app.federation.wire import to_record, to_tensors
from fedekd_app.methods.registry import ignored_settings
from fedekd_app.methods.statistics.analyses import MOST_EXTRA_EXCHANGES, why_withheld
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import describe_round
from fedekd_app.site.governance.consent import hash_of
from fedekd_app.storage.files import unwritable
from fedekd_app.storage.records import RoundRow, RunRecord
from fedekd_app.storage.tensorfile import Tensors

_MOST_LOST_EXCHANGES = 2  # of those that carry only analyses: each may be waited out


@dataclass
class Driver:
    """Flower's `start`, with what that lacks: checkpoints, resuming, early stopping and a result."""

    strategy: RoundStrategy
    #: A plug-in may run without one.
    folder: RunFolder | None
    #: From the progress, the rounds' rows and the cause of any failure to what result.json holds.
    result_of: Callable[[Progress, list[RoundRow], str | None], RunRecord]
    say: Callable[[str], None] = notices.say
    #: How many simulated sites run at once, or None where that is not ours to know.
    workers: int | None = None
    #: Whether the log says where the run stands, for `fedekd status`.
    watched: bool = False
    #: Told each round's row, once its checkpoint is written.
    on_round: Callable[[RoundRow], None] = lambda row: None
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] = lambda round, arrays: None
    timing: dict[str, float] = field(default_factory=dict)

    def _checkpoints(self, folder: RunFolder) -> Checkpoints:
        return Checkpoints(folder.path / "checkpoints", self.strategy.plan, durable=self.workers is None)

    def checkpoint(self, weights: Tensors) -> None:
        if self.folder:
            self._checkpoints(self.folder).save(weights, self.strategy.progress)

    def resume(self, *, rewind: bool) -> Tensors:
        """Returns the weights to go on from."""
        assert self.folder
        weights, progress = self._checkpoints(self.folder).load(rewind=rewind)
        self.strategy.progress = progress
        if lost := set(range(1, progress.round + 1)) - {row["round"] for row in self.folder.rounds()}:
            notices.warn(f"{self.folder.path / 'rounds.jsonl'} lacks {len(lost)} round(s), and so will the report")
        self.say(Event("step", f"resuming after round {progress.round}"))
        return weights

    def run(self, grid: Grid, weights: Tensors) -> Result:
        """A run that fails has its result written too, before the error is raised."""
        result, folder = Result(arrays=to_record(weights)), self.folder
        try:
            self._exchanges(grid, result)
        except Exception as error:
            # On a full disk the first error is the one to tell. And a late collection's failure undoes nothing.
            with suppress(StateError):
                if folder and not (self.strategy.progress.closed and folder.completed):
                    self._write_result(cause_of(error))
            if folder and isinstance(error, SafetensorError):
                raise unwritable(folder.path, error) from error
            raise
        self._write_result(None)
        return result

    def _write_result(self, error: str | None) -> None:
        if folder := self.folder:
            folder.write_result(self.result_of(self.strategy.progress, folder.rounds(), error), self.timing)

    def _exchanges(self, grid: Grid, result: Result) -> None:
        strategy, plan, progress = self.strategy, self.strategy.plan, self.strategy.progress
        if progress.closed and not strategy.unclosed:
            self._note_closing(result, [])
            return
        rows = self.folder.rounds() if self.folder else []
        watch = Watch(grid, strategy.roster, plan.rounds, [row["seconds"] for row in rows])
        if self.watched:
            strategy.roster.awaiting = watch.awaiting
        if not progress.round:
            self._evaluate(result, 0)
        started = time.perf_counter()
        self._assemble(grid)
        if self.folder:
            self.folder.forget_rounds_after(progress.round)
        strategy.screen(grid, partial(self._ask, grid), lambda: self.checkpoint(to_tensors(result.arrays)))
        self.timing["startup_seconds"] = time.perf_counter() - started

        for round in range(progress.round + 1, plan.rounds + 1):
            if strategy.stopped:
                self.say(strategy.why_stopped)
                break
            watch.begin(round)
            self._train(grid, round, result)
            self._evaluate(result, round)
        self._finish_analyses(grid, to_tensors(result.arrays))

        started = time.perf_counter()
        watch.begin(plan.rounds + 1)
        messages = strategy.configure_evaluate(plan.rounds, result.arrays, self.evaluate_config, grid)
        self._note_closing(result, self._ask(grid, list(messages)))
        if self.folder and result.arrays:
            strategy.save_proxy(self.folder.proxy, to_tensors(result.arrays))
        self.checkpoint(to_tensors(result.arrays))
        self.timing["closing_seconds"] = time.perf_counter() - started
        strategy.check_closed(". --resume lets them collect it" if self.folder else "")

    def _assemble(self, grid: Grid) -> None:
        strategy, plan = self.strategy, self.strategy.plan
        if ignored := ignored_settings(plan):
            self.say(Event("warning", ignored))
        if strategy.progress.closed:  # only the sites that missed the closing exchange need be online for it
            rest = strategy.unclosed
            self.say(f"waiting for {', '.join(rest)} to collect a final model")
            strategy.handshake(grid, among=rest, wanted=len(rest), needed=1)
            return
        if self.workers is None:
            known_by = hash_of(plan)
            self.say(f"the plan's hash is {known_by}. A site approves it with: fedekd approve SITE_FOLDER {known_by}")
        self.say(f"{plan.method}: waiting for {strategy.wanted} site(s) to read their data")
        self.say(f"starting with {', '.join(strategy.begin(grid))}")

    def _ask(self, grid: Grid, messages: list[Message]) -> list[Message]:
        timeout, awaiting = self.strategy.plan.federation.round_timeout, self.strategy.roster.awaiting_nodes
        return exchange(grid, messages, timeout, workers=self.workers, awaiting=awaiting)

    def _train(self, grid: Grid, round: int, result: Result) -> None:
        strategy, started = self.strategy, time.perf_counter()
        messages = strategy.configure_train(round, result.arrays, self.train_config, grid)
        combined, metrics = strategy.aggregate_train(round, self._ask(grid, list(messages)))
        result.arrays = combined or result.arrays
        if metrics is not None:
            result.train_metrics_clientapp[round] = metrics
        row = strategy.exchange.row(round, time.perf_counter() - started)
        if self.folder:
            self._stop_while_rewinding_helps(round)
            self.folder.log_round(row)
            self.checkpoint(to_tensors(result.arrays))
        self.on_round(row)
        self.say(Event("step", describe_round(row, strategy.plan), (round, strategy.plan.rounds)))

    def _finish_analyses(self, grid: Grid, weights: Tensors) -> None:
        strategy, plan = self.strategy, self.strategy.plan
        if not (self.folder and isinstance(plan, Settings) and plan.analyses):
            return
        from fedekd_app.federation.equation_folder import write_shared_model
        from fedekd_app.reporting.pages.paper import write_paper

        lost = 0
        while lost < _MOST_LOST_EXCHANGES and (messages := strategy.configure_analyses(grid)):
            self.say(f"one more exchange, for {', '.join(strategy.inquiry.unfinished)}")
            strategy.aggregate_analyses(self._ask(grid, messages))
            lost += not strategy.exchange.totals
            self.checkpoint(weights)
        why = f"the rounds and {MOST_EXTRA_EXCHANGES} more exchanges were too few for it"
        if away := {*plan.site_names} - strategy.roster.nodes.keys() | strategy.exchange.left_out.keys():
            why = f"every site must take part, and {', '.join(sorted(away))} did not"
        if unfinished := strategy.inquiry.unfinished:
            notices.warn(f"{', '.join(unfinished)} did not finish: {why}")
        withheld = why_withheld(plan, strategy.progress.stayed_out)
        chapters = [Chapter("Withheld", [f"The analyses ({', '.join(plan.analyses)}) are withheld: {withheld}."])]
        if strategy.progress.stayed_out:
            notices.warn(f"the paper's analyses are withheld: {withheld}")
        chapters = chapters if withheld else strategy.inquiry.chapters(why)
        for equation in (chapter.model for chapter in chapters if chapter.model):
            write_shared_model(self.folder.path / SHARED_MODEL, plan, equation)
        for warning in (warning for chapter in chapters for warning in chapter.warnings):
            notices.warn(warning)
        write_paper(self.folder.path, plan, chapters)

    def _evaluate(self, result: Result, round: int) -> None:
        if (metrics := self.evaluate_fn(round, result.arrays)) is not None:
            result.evaluate_metrics_serverapp[round] = metrics

    def _note_closing(self, result: Result, replies: list[Message]) -> None:
        last = self.strategy.plan.rounds
        if (metrics := self.strategy.aggregate_evaluate(last, replies)) is not None:
            result.evaluate_metrics_clientapp[last] = metrics

    def _stop_while_rewinding_helps(self, round: int) -> None:
        """One more checkpoint would replace the last one from which a site with damaged state can go on."""
        for name, why in self.strategy.exchange.left_out.items():
            if why == REFUSALS["state-damaged"] and self.strategy.progress.accepted.get(name) == round - 1:
                raise FederationError(f"site {name} {why}")


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, FedeKDError) else f"{type(error).__name__}: {error}"
