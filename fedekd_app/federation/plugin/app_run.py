"""An app's run in its folder, if it has one, and what the server's log says at the end."""

from contextlib import suppress

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedekd_app.config.plan import Plan
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.plugin.app_plan import result_of
from fedekd_app.federation.server.driver import Driver
from fedekd_app.federation.server.progress import Progress
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.pages import if_drawable
from fedekd_app.reporting.run_result import describe_result
from fedekd_app.storage.tensorfile import Tensors


def drive(driver: Driver, grid: Grid, weights: Tensors, *, resume: bool, rewind: bool) -> Result:
    if not (folder := driver.folder):
        return driver.run(grid, weights)
    if resume:
        folder.check_started()
    with folder.claimed():
        if resume:
            folder.check_resumable(driver.strategy.plan, simulated=False)
            weights = driver.resume(rewind=rewind)
        elif folder.holds_work:
            raise FedeKDError(f"{folder.path} already holds a run: choose another out=, or pass resume=True")
        else:
            folder.check_free(driver.strategy.plan, simulated=False, overwrite=False)
            folder.discard(folder.files())
            driver.checkpoint(weights)
        try:
            result = driver.run(grid, weights)
        except FederationError:
            with suppress(FedeKDError):  # the run's own error is the one to tell
                _report(folder)
            raise
        _report(folder)
        return result


def _report(folder: RunFolder) -> None:
    with if_drawable(folder.path, notices.warn):
        from fedekd_app.reporting.pages.run_report import write_run_report

        write_run_report(folder.path)
        notices.say(f"results are in {folder.path}; open report.html")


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
