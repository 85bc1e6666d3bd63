"""An experiment that comes from settings, in its folder: started afresh or resumed, and ended with a result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from flwr.serverapp import Grid

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.server.driver import Driver, cause_of
from fedekd_app.federation.server.group_totals import groups_of
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.round_strategy import Quorum, RoundStrategy
from fedekd_app.federation.server.screened_strategy import ScreenedStrategy
from fedekd_app.federation.wire import Places
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.inference.published_proxy import is_agreed_linear, read_proxy
from fedekd_app.methods.registry import as_rehearsed
from fedekd_app.methods.statistics.analyses import Analyses
from fedekd_app.reporting.earlier_run import going_on_from_earlier
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import build_result
from fedekd_app.site.fold_packs import unpack
from fedekd_app.site.shared_model import check_shared, first_broadcast, shared_architecture
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import round_files
from fedekd_app.storage.records import RoundRow, RunRecord
from fedekd_app.storage.tensorfile import Tensors, group


def initial_weights(settings: Settings, cache: Path) -> Tensors:
    encoder = LocalEncoder.of(settings, cache)
    features = encoder.card.width if encoder else 0
    if settings.privacy.epsilon and (shared := shared_architecture(settings, features)):
        check_shared(settings, shared[0])
    return first_broadcast(settings, features, pretrained=True)


@dataclass
class Experiment:
    settings: Settings
    folder: RunFolder
    #: How many simulated sites run at once, or None where the sites are elsewhere.
    workers: int | None = None
    cache: Path = field(default_factory=cache_dir)
    twins: Path | None = None
    say: Callable[[str], None] = notices.say

    def run(self, grid: Grid, *, resume: bool = False, rewind: bool = False, overwrite: bool = False) -> RunRecord:
        """Returns the result. One that failed is written too, before the error is raised."""
        if self.settings.runtime.tensorboard and not find_spec("tensorboard"):
            raise SettingsError("runtime.tensorboard needs the tensorboard extra: install fedekd[tensorboard]")
        if resume:
            self.folder.check_started()
        if self.settings.earlier and not (resume and self.settings.earlier.experiment):
            self.settings = going_on_from_earlier(self.settings, self.folder.path)
            self._first_weights()
        with self.folder.claimed():
            work = self.folder.to_resume() if resume else None
            if work and (work.has_checkpoint or work.holds_work):
                driver, weights = self._resume(grid, work, rewind=rewind)
            else:
                if work:
                    self.say("the run had not reached its first checkpoint, so it starts afresh")
                self._settle()
                weights = self._first_weights()
                work = self.folder.start(self.settings, simulated=self._simulated, overwrite=overwrite or resume)
                (driver := self._driver(grid, work)).checkpoint(weights)
            if work != self.folder:
                self.say(f"the earlier result stays until this run completes; to abandon the run, delete {work.path}")
            if driver.strategy.unclosed:
                self._prepare_greeting(driver.strategy, weights)
            driver.run(grid, weights)
            work.tidy()
            self.folder.finish_overwrite()
            return self.folder.result()

    @property
    def _simulated(self) -> bool:
        return self.workers is not None

    def _settle(self) -> None:
        """The defaults that depend on where the sites are. A study's cells keep only their scores."""
        settings = self.settings.with_analyses(()) if self.twins else self.settings
        self.settings = as_rehearsed(settings) if self._simulated else settings.without_own_columns().across_machines()
        Analyses.of(self.settings)

    def _first_weights(self) -> Tensors:
        """An earlier run's proxy, unless it is a linear one on an agreed scale: that is fitted afresh."""
        fresh, earlier = initial_weights(self.settings, self.cache), self.settings.earlier
        if not (fresh and earlier and earlier.dir):
            return fresh
        published = read_proxy(RunFolder(earlier.dir).proxy)
        if is_agreed_linear(published):
            return fresh
        if self.settings.cross_validation:  # each fold has its own, which only the last checkpoint holds
            folder = earlier.dir / "checkpoints"
            checkpoint = tensorfile.load(folder / f"round-{max(round_files(folder), default=0)}.safetensors")[0]
            published = group(checkpoint, "weights") | group(checkpoint, "counters")
        if {key: value.shape for key, value in published.items()} != {key: value.shape for key, value in fresh.items()}:
            raise SettingsError(f"cannot go on from {earlier.dir}: the shared model no longer fits its proxy's weights")
        return {key: published[key] for key in fresh}

    def _resume(self, grid: Grid, work: RunFolder, *, rewind: bool) -> tuple[Driver, Tensors]:
        if work.has_settings and self.settings.privacy.secure_sum is None:
            self.settings = self.settings.with_secure_sum(work.settings()["privacy"]["secure-sum"])
        if work.has_settings:
            self.settings = self.settings.with_analyses(work.settings().get("analyses", ()))
        self._settle()
        work.check_resumable(self.settings, simulated=self._simulated)
        weights = (driver := self._driver(grid, work)).resume(rewind=rewind)
        if (unbegun := self.folder.newest()) != work:
            self.say("an --overwrite here never did a round, so it is dropped")
            unbegun.discard(unbegun.files())
        work.write_settings(self.settings)
        return driver, weights

    def _driver(self, grid: Grid, work: RunFolder) -> Driver:
        plan, names = self.settings, self.settings.site_names
        least, fewest = plan.federation.min_sites or len(names), plan.fewest_replies
        places = Places(sites=work.path / "sites", cache=self.cache, twins=self.twins) if self._simulated else None
        if not self._simulated:  # across machines, one site's paths, names and spellings are not the others' to see
            plan = plan.model_copy(update={"sites": {name: site.as_sent() for name, site in plan.sites.items()}})
        elif places and any(site.own_columns for site in plan.sites.values()):
            plan, places = plan.without_own_columns(), places.model_copy(update={"run": work.path})
        strategy = ScreenedStrategy(grid, plan, Quorum(names, least, fewest, fewest, least), places)
        # A study counts cells, several of which run at once, so nobody watches one.
        driver = Driver(strategy, work, self._result, self.say, self.workers, watched=self.twins is None)
        if plan.runtime.tensorboard:
            from fedekd_app.reporting.board import log_round

            driver.on_round = partial(log_round, work.path / "tensorboard")
        return driver

    def _prepare_greeting(self, strategy: RoundStrategy, weights: Tensors) -> None:
        settings, exact = self.settings, self.settings.unprotected()
        initial = initial_weights(exact, self.cache) if strategy.progress.round or exact != settings else weights
        strategy.initial = unpack(initial, settings.cross_validation)[-1]
        if encoder := LocalEncoder.of(settings, self.cache):
            strategy.roster.encoder = encoder.card.fingerprint

    def record_failure(self, error: Exception) -> None:
        """Of a run that never began."""
        self.folder.write_result(self._result(Progress(), self.folder.rounds(), cause_of(error)), {})

    def _result(self, progress: Progress, rounds: list[RoundRow], error: str | None) -> RunRecord:
        groups = groups_of(self.settings, progress.group_sums)
        return build_result(
            self.settings,
            progress.experiment,
            progress.said,
            progress.closed,
            rounds,
            error,
            progress.stayed_out,
            groups,
        )
