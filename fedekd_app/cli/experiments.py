"""`fedekd run` and `fedekd study`."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.api.preparation import checked_job, prepare_run, refuse_if_running
from fedekd_app.api.simulation import attend, simulate
from fedekd_app.cli import detachment
from fedekd_app.cli.terminal import progress
from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import load_settings, parse_overrides, to_submit, written
from fedekd_app.config.study import load_study
from fedekd_app.deploy import CONNECTION, COORDINATOR_FILE, launch
from fedekd_app.errors import SettingsError
from fedekd_app.federation.job import Job
from fedekd_app.reporting import layout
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
        given = {} if resume and not config else written(config, overrides) | source
        job = Job(str(out or ""), settings=to_submit(given), overrides={} if given else to_submit(overrides))
        job = replace(job, resume=resume, rewind=rewind, overwrite=overwrite)
        if not (resume or earlier):  # whose defaults only the coordinator knows
            load_settings(config, overrides).across_machines()
        with progress() as show:
            if not detach:
                show("Ctrl-C stops this run, and closing the terminal does not")
            ended = launch.submit(job, superlink, show, detach=detach)
        if not ended:
            _say_detached(_way_to(superlink))
        return

    job = prepare_run(None if resume and not config else written(config, overrides), overrides, out, **switches)
    if detach:
        detachment.detach(job)
        _say_detached(shlex.quote(job.out))
    else:
        try:
            with progress() as show:
                attend(job, show)
        except KeyboardInterrupt:
            typer.echo(f"stopped: fedekd run --resume --out {shlex.quote(job.out)} goes on", err=True)
            raise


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
    refuse_if_running(out)
    manifest = load_study(file, parse_overrides(assignments or []), out, cells, only or ())
    if is_ours(out / "result.json") or is_ours(out / "settings.json"):
        raise SettingsError(f"{out} holds a single run's result: choose another --out")
    refuse_obstacles(out, "study.json", *layout.STUDY_REPORT, "flower.log")
    todo = [cell.settings for cell in manifest.cells if not RunFolder(manifest.cells_dir(out) / cell.key).completed]
    job = checked_job(todo, out) if todo else Job()
    with RunFolder(out).claimed():
        manifest.write(out)
        try:
            if todo:
                with progress() as show:
                    simulate(
                        replace(job, out=str(out), study=True), todo[0].runtime, out, manifest.cells_dir(out), show
                    )
        except KeyboardInterrupt:
            typer.echo("stopped: the same command goes on from here", err=True)
            raise
        finally:
            typer.echo(write_study_report(out))
            typer.echo(f"tables and report.html are in {out}")


def _way_to(superlink: str) -> str:
    """run.sh sets FLWR_HOME for itself alone, so its user names the coordinator's folder and not the connection."""
    hub = Path(os.environ.get("FLWR_HOME", "")).parent.parent
    ours = superlink == CONNECTION and (hub / COORDINATOR_FILE).exists()
    return shlex.join([str(hub)] if ours else ["--superlink", superlink])


def _say_detached(where: str) -> None:
    typer.echo(f"the run goes on by itself: `fedekd status {where}` shows it, and `fedekd stop {where}` stops it")
