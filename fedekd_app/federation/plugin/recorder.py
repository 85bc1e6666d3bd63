"""A plug-in run's folder, which holds what that of `fedekd run` does: checkpoints, rounds, result and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import DamagedStateError, FedeKDError
from fedekd_app.federation import notices
from fedekd_app.federation.plugin.app_plan import used
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.progress import Progress
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import Json, build_result, describe_result
from fedekd_app.site.setup import OWN
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import round_files
from fedekd_app.storage.tensorfile import Tensors


@contextmanager
def if_drawable(folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    """A lean install has no plotting library, and its results must not be lost for that."""
    try:
        yield
    except ModuleNotFoundError as error:
        warn(f"report.html needs {error.name}: after a plain install of FedeKD, `fedekd report {folder}` draws it")


def began_with(out: Path) -> Json:
    """The settings in a run's newest checkpoint. If there is no sound one, the resume will say so."""
    with suppress(DamagedStateError, IndexError, KeyError):
        return dict(tensorfile.load([*round_files(out / "checkpoints").values()][-1])[1]["settings"])
    return {}


def result_of(plan: Plan, progress: Progress, rounds: list[Json], error: str | None = None) -> Json:
    sites, closed = progress.introductions, progress.closed
    result = build_result(_as_settings(plan, progress), progress.experiment, sites, closed, rounds, error)
    for name, metrics in closed.items():
        if own := {key.removeprefix(OWN): value for key, value in metrics.items() if key.startswith(OWN)}:
            result["sites"][name]["own_metrics"] = own
    return result | {"config": used(plan, sites), "absent": sorted(sites.keys() - closed.keys())}


def tell_outcome(plan: Plan, progress: Progress) -> None:
    closed = progress.closed
    untested = sorted(name for name, site in closed.items() if "num-examples" in site and "num-test" not in site)
    if len(untested) < len(closed):
        notices.say(describe_result(result_of(plan, progress, [])))
    if untested:
        notices.warn(f"without test samples there is no verdict at {', '.join(untested)}: pass test= to `respond`")
    shared = {"proxy": "the shared proxy", "model": "the shared model"}.get(method_for(plan).payload().down)
    notices.say(
        f"the arrays that `start` returns are {shared or 'what the sites shared'}. Each site's own final model stays "
        f"on its machine, in STATE/{progress.experiment}/NAME/model: its log has the path, and `load_model` opens it"
    )


def _as_settings(plan: Plan, progress: Progress) -> Settings:
    """Unchecked, since the app and not the plan has the data and the models."""
    return Settings.model_construct(**dict(plan), sites=dict.fromkeys(progress.introductions, Site()))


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
        folder.check_free(_as_settings(self.plan, progress), simulated=False, overwrite=False)
        folder.discard(folder.files())
        self.checkpoints.save(weights, progress)

    def resume(self) -> tuple[Tensors, Progress]:
        weights, progress = self.checkpoints.load()
        self.folder.check_resumable(_as_settings(self.plan, progress), simulated=False)
        self.folder.forget_rounds_after(progress.round)
        notices.say(f"resuming after round {progress.round}")
        return weights, progress

    def end(self, progress: Progress, error: str | None = None) -> None:
        folder = self.folder
        result = result_of(self.plan, progress, folder.rounds(), error)
        folder.write_result(result, {"round_seconds": sum(row["seconds"] for row in result["rounds"])})
        with if_drawable(folder.path, notices.warn):
            from fedekd_app.reporting.pages.run_report import write_run_report

            write_run_report(folder.path)
            if not error:
                notices.say(f"results are in {folder.path}; open report.html")
