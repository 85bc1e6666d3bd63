"""`fedekd run` and `fedekd study`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from fedekd_app.cli import simulation
from fedekd_app.cli.preflight import find_data, going_on
from fedekd_app.cli.runs import simulations
from fedekd_app.cli.terminal import progress
from fedekd_app.config.defaults import merge
from fedekd_app.config.identity import first_difference
from fedekd_app.config.loading import cache_dir, load_settings, normalise, parse_overrides, validate, written
from fedekd_app.config.settings import DEFAULT_SITES, Settings
from fedekd_app.config.study import load_study
from fedekd_app.deploy import CONNECTION, COORDINATOR_FILE, launch
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.reporting import layout
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.manifest import is_ours, refuse_obstacles

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, by its dotted key.")
]


def run(
    config: Annotated[str | None, typer.Argument(help="A settings file, or a preset's name.")] = None,
    assignments: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Where results go. By default, a new folder under results/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the interrupted experiment in --out.")] = False,
    rewind: Annotated[
        bool, typer.Option("--rewind", help="With --resume, go on from the checkpoint before the newest.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the result in --out, once this run has completed.")
    ] = False,
    superlink: Annotated[
        str | None, typer.Option(help="Run on this Flower connection. --out and --from are then on the coordinator.")
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Start from this finished run, which stays as it is.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the run is going. `fedekd status` and `stop` then reach it.")
    ] = False,
) -> None:
    """Run one experiment, and tell each site whether joining helped."""
    if resume and (out is None or overwrite):
        raise SettingsError("--resume needs --out, the interrupted experiment's folder, and excludes --overwrite")
    if rewind and not resume:
        raise SettingsError("--rewind goes with --resume")
    overrides = parse_overrides(assignments or [])
    switches = {"resume": resume, "rewind": rewind, "overwrite": overwrite}
    source = {"earlier": {"dir": str(earlier)}} if earlier else {}
    overrides = merge(overrides, source)
    if superlink:
        # Without a file, a resume takes the settings that are stored on the coordinator.
        given = {"overrides": overrides} if resume and not config else {"settings": written(config, overrides) | source}
        if not (resume or earlier):  # whose defaults only the coordinator knows
            load_settings(config, overrides).across_machines()
        with progress() as show:
            if not detach:
                show("Ctrl-C stops this run, and closing the terminal does not")
            ended = launch.submit({**given, "out": out and str(out), **switches}, superlink, show, detach=detach)
        if not ended:
            _say_detached(_way_to(superlink))
        return

    _refuse_if_running(out)
    if resume and out:
        settings = _settings_to_resume(RunFolder(out), config, overrides)
    else:
        settings = _new_settings(config, overrides, out)
    launch.resources(settings.runtime, 1)
    if out and out.exists():
        if not resume:
            RunFolder(out).check_free(settings, simulated=True, overwrite=overwrite)
        refuse_obstacles(out, "flower.log")
    find_data([settings], _cache(out), begun=resume)
    folder = RunFolder(out.absolute()) if out else RunFolder.new(settings)
    job = {"settings": settings.model_dump(mode="json"), "out": str(folder.path), "cache": str(_cache(out)), **switches}
    with folder.claimed():
        # Started here, so that a run that is killed while Flower starts can be resumed like any other.
        work = folder.to_resume() if resume else folder.start(settings, simulated=True, overwrite=overwrite)
        work.check_resumable(settings, simulated=True)
    if detach:
        simulation.detach(job)
        _say_detached(shlex.quote(str(folder.path)))
    else:
        simulation.attend(job)


def study(
    file: Annotated[str, typer.Argument(help="A study file, or a preset's name.")],
    assignments: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="Where results go. By default, results/ and the study's name.")
    ] = None,
    cells: Annotated[Path | None, typer.Option(help="A folder of cells to share with other studies.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="DATASET", help="Run just this data set.")] = None,
) -> None:
    """Run a grid of data sets, α, methods and seeds. Run again, it skips the cells that are finished."""
    from fedekd_app.reporting.pages.study_report import write_study_report

    out = (out or Path("results", Path(file).stem)).absolute()
    _refuse_if_running(out)
    manifest = load_study(file, parse_overrides(assignments or []), out, cells, only or ())
    if is_ours(out / "result.json") or is_ours(out / "settings.json"):
        raise SettingsError(f"{out} holds a single run's result: choose another --out")
    refuse_obstacles(out, *layout.STUDY, "flower.log")
    todo = [cell.settings for cell in manifest.cells if not RunFolder(manifest.cells_dir(out) / cell.key).completed]
    find_data(todo, _cache(out))
    with RunFolder(out).claimed():
        manifest.write(out)
        try:
            if todo:
                simulation.simulate(
                    {"study": str(out), "cache": str(_cache(out))},
                    todo[0],
                    max(len(settings.site_names) for settings in todo),
                    out,
                    manifest.cells_dir(out),
                )
        finally:
            typer.echo(write_study_report(out))
            typer.echo(f"tables and report.html are in {out}")


def _new_settings(config: str | None, overrides: dict[str, Any], out: Path | None) -> Settings:
    return going_on(settings_to_run(written(config, overrides)).with_sites(DEFAULT_SITES), out)


def _settings_to_resume(folder: RunFolder, config: str | None, overrides: dict[str, Any]) -> Settings:
    folder.check_started()
    if config and not folder.to_resume().has_settings:
        return _new_settings(config, overrides, folder.path)
    before = validate(Settings, stored := folder.settings_to_resume())
    if config:
        settings = settings_to_run(written(config, overrides), stored).with_sites(len(before.site_names))
    else:
        settings = validate(Settings, merge(stored, normalise(overrides, Path.cwd())))
    if settings.earlier and not before.earlier:
        raise SettingsError(f"cannot resume with --from: the run in {folder.path} began without it")
    if difference := first_difference(before.identity(), settings.identity()):
        raise SettingsError(f"cannot resume with changed settings: {difference}")
    return settings


def _cache(out: Path | None) -> Path:
    """On a cluster, the one folder known to be shared is the results'."""
    clustered = "RAY_ADDRESS" in os.environ and "FEDEKD_CACHE_DIR" not in os.environ
    return (out or Path("results")).absolute() / "cache" if clustered else cache_dir()


def _refuse_if_running(out: Path | None) -> None:
    """A simulation holds its folder's lock only once Flower has started."""
    if out and out.resolve() in simulations():
        raise FedeKDError(f"another run is writing to {out}: `fedekd stop` ends it")


def _way_to(superlink: str) -> str:
    """run.sh sets FLWR_HOME for itself alone, so its user names the coordinator's folder and not the connection."""
    hub = Path(os.environ.get("FLWR_HOME", "")).parent.parent
    ours = superlink == CONNECTION and (hub / COORDINATOR_FILE).exists()
    return shlex.join([str(hub)] if ours else ["--superlink", superlink])


def _say_detached(where: str) -> None:
    typer.echo(f"the run goes on by itself: `fedekd status {where}` shows it, and `fedekd stop {where}` stops it")
