"""One experiment in its folder: started afresh or resumed, and ended with a result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from safetensors import SafetensorError

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError, SettingsError, StateError
from fedekd_app.federation import notices
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.server.round_loop import RoundLoop, initial_weights
from fedekd_app.inference.published_proxy import is_agreed_linear, read_proxy
from fedekd_app.methods.registry import as_rehearsed
from fedekd_app.reporting.earlier_run import going_on_from_earlier
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import build_result
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import round_files, unwritable
from fedekd_app.storage.tensorfile import Tensors, group


@dataclass
class Experiment:
    settings: Settings
    folder: RunFolder
    #: How many simulated sites run at once, or None where the sites are elsewhere.
    workers: int | None = None
    cache: Path = field(default_factory=cache_dir)
    twins: Path | None = None
    say: Callable[[str], None] = notices.say

    def run(self, grid: Grid, *, resume: bool = False, rewind: bool = False, overwrite: bool = False) -> dict[str, Any]:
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
                weights, progress = self._resume(work, rewind=rewind)
            else:
                if work:
                    self.say("the run had not reached its first checkpoint, so it starts afresh")
                self._settle_secure_sum()
                weights, progress = self._first_weights(), Progress()
                work = self.folder.start(self.settings, simulated=self._simulated, overwrite=overwrite or resume)
                self._checkpoints(work).save(weights, progress)
            if work != self.folder:
                self.say(f"the earlier result stays until this run completes; to abandon the run, delete {work.path}")
            result = replace(self, folder=work)._run_rounds(grid, weights, progress)
            work.tidy()
            self.folder.finish_overwrite()
            return result

    @property
    def _simulated(self) -> bool:
        return self.workers is not None

    def _settle_secure_sum(self) -> None:
        self.settings = as_rehearsed(self.settings) if self._simulated else self.settings.across_machines()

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

    def _resume(self, work: RunFolder, *, rewind: bool) -> tuple[Tensors, Progress]:
        if work.has_settings and self.settings.privacy.secure_sum is None:
            self.settings = self.settings.with_secure_sum(work.settings()["privacy"]["secure-sum"])
        self._settle_secure_sum()
        work.check_resumable(self.settings, simulated=self._simulated)
        weights, progress = self._checkpoints(work).load(rewind=rewind)
        if (unbegun := self.folder.newest()) != work:
            self.say("an --overwrite here never did a round, so it is dropped")
            unbegun.discard(unbegun.files())
        if lost := set(range(1, progress.round + 1)) - {row["round"] for row in work.rounds()}:
            notices.warn(f"{work.path / 'rounds.jsonl'} lacks {len(lost)} round(s), and so will the report")
        work.write_settings(self.settings)
        self.say(f"resuming after round {progress.round}")
        return weights, progress

    def _checkpoints(self, folder: RunFolder) -> Checkpoints:
        return Checkpoints(folder.path / "checkpoints", self.settings, durable=not self._simulated)

    def _run_rounds(self, grid: Grid, weights: Tensors, progress: Progress) -> dict[str, Any]:
        timing: dict[str, float] = {}
        loop = RoundLoop(self.settings, self.folder, self.workers, self.cache, self.twins, self.say)
        try:
            loop.run(grid, weights, progress, self._checkpoints(self.folder), timing)
        except Exception as error:
            # On a full disk the first error is the one to tell. And a late collection's failure undoes nothing.
            with suppress(StateError):
                if not (progress.closed and self.folder.completed):
                    self.record_failure(error, progress, timing)
            if isinstance(error, SafetensorError):
                raise unwritable(self.folder.path, error) from error
            raise
        return self._write_result(progress, timing, None)

    def record_failure(self, error: Exception, progress: Progress, timing: dict[str, float]) -> None:
        cause = str(error) if isinstance(error, FedeKDError) else f"{type(error).__name__}: {error}"
        self._write_result(progress, timing, cause)

    def _write_result(self, progress: Progress, timing: dict[str, float], error: str | None) -> dict[str, Any]:
        result = build_result(
            self.settings, progress.experiment, progress.introductions, progress.closed, self.folder.rounds(), error
        )
        return self.folder.write_result(result, timing)
