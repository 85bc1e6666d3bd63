"""A plug-in run's folder, which holds what that of `fedekd run` does: checkpoints, rounds, result and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import FedeKDError
from fedekd_app.federation import notices
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.progress import Progress
from fedekd_app.reporting import ownership
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.results import build_result, describe_result
from fedekd_app.site.setup import OWN
from fedekd_app.tensorfile import Tensors


@contextmanager
def if_drawable(folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    """A lean install has no plotting library, and its results must not be lost for that."""
    try:
        yield
    except ModuleNotFoundError as error:
        warn(f"report.html needs {error.name}: after a plain install of FedeKD, `fedekd report {folder}` draws it")


@dataclass(frozen=True)
class Recording:
    folder: RunFolder
    plan: Plan

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder.path / "checkpoints", self.plan)

    def begin(self, weights: Tensors, progress: Progress) -> None:
        folder = self.folder
        if folder.holds_work:
            raise FedeKDError(f"{folder.path} already holds a run: choose another out=, or pass resume=True")
        folder.check_free(self._as_settings(progress), simulated=False, overwrite=False)
        folder.discard(folder.files())
        self.checkpoints.save(weights, progress)

    def resume(self) -> tuple[Tensors, Progress]:
        weights, progress = self.checkpoints.load()
        self.folder.check_resumable(self._as_settings(progress), simulated=False)
        self.folder.forget_rounds_after(progress.round)
        notices.say(f"resuming after round {progress.round}")
        return weights, progress

    def end(self, progress: Progress, error: str | None = None) -> None:
        folder, closed = self.folder, progress.closed
        result = build_result(
            self._as_settings(progress), progress.experiment, progress.introductions, closed, folder.rounds(), error
        )
        result["config"] = self.plan.model_dump(mode="json") | {"data": {"name": None}}
        result["absent"] = sorted(progress.introductions.keys() - closed.keys())
        for name, metrics in closed.items():
            if own := {key.removeprefix(OWN): value for key, value in metrics.items() if key.startswith(OWN)}:
                result["sites"][name]["own_metrics"] = own
        folder.write_result(result, {"round_seconds": sum(row["seconds"] for row in result["rounds"])})
        ownership.refuse_obstacles(folder.path, ownership.RUN_REPORT)
        with if_drawable(folder.path, notices.warn):
            from fedekd_app.reporting.run_report import write_run_report

            write_run_report(folder.path)
        if not error:
            notices.say(describe_result(result))
            notices.say(f"results are in {folder.path}; open report.html")

    def _as_settings(self, progress: Progress) -> Settings:
        """Unchecked, since the app and not the plan has the data and the models."""
        return Settings.model_construct(**dict(self.plan), sites=dict.fromkeys(progress.introductions, Site()))
