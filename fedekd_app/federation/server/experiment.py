"""One experiment in its folder: started afresh or resumed, and ended with a result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.loop import RoundLoop, initial_weights
from fedekd_app.federation.server.progress import Progress
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.results import build_result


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
        checkpoints = Checkpoints(self.folder.path / "checkpoints", self.settings, durable=self.workers is None)
        with self.folder.claimed():
            if resume:
                weights, progress = checkpoints.load(rewind=rewind)
                self.say(f"resuming after round {progress.round}")
            else:
                weights, progress = initial_weights(self.settings), Progress()
                self.folder.start_afresh(overwrite=overwrite)
                checkpoints.save(weights, progress)
            self.folder.write_settings(self.settings)
            timing: dict[str, float] = {}
            loop = RoundLoop(self.settings, self.folder, self.workers, self.cache, self.twins, self.say)
            try:
                loop.run(grid, weights, progress, checkpoints, timing)
            except Exception as error:
                if not (progress.closed and self.folder.completed):  # a late collection's failure undoes nothing
                    self.record_failure(error, progress, timing)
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
