"""`fedekd status` and `fedekd stop`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.cli import runs
from fedekd_app.cli.runs import Run, Standing
from fedekd_app.deploy import CONNECTION, COORDINATOR_FILE, SITE_FILE
from fedekd_app.deploy.launch import simulations
from fedekd_app.deploy.processes import quiet_environment
from fedekd_app.errors import FedeKDError, SettingsError

Folder = Annotated[
    Path | None,
    typer.Argument(
        help="A run's folder, a coordinator's or a site's. By default, the simulations started from the current one."
    ),
]
Out = Annotated[Path | None, typer.Option(help="The run's --out, to choose among a coordinator's runs.")]
Superlink = Annotated[str | None, typer.Option(help="The Flower connection that the run was submitted to.")]


def status(
    folder: Folder = None,
    out: Out = None,
    superlink: Superlink = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Until the run ends, and exit with 0 only if it completed.")
    ] = False,
) -> None:
    """Show a run's round, its time left, which sites are online and which are awaited. At a site, show that site."""
    if not (superlink or out) and ((here := folder or Path()) / SITE_FILE).exists():
        from fedekd_app.deploy.site_status import describe_site

        if wait:
            raise SettingsError("--wait follows a run, and only the coordinator knows when that has ended")
        _show(*describe_site(here / SITE_FILE))
        return
    ends = [_follow(run, wait=wait) for run in _find(folder, out, superlink)]
    if (hub := _coordinator(folder, superlink)) and "running" not in ends:
        from fedekd_app.deploy.coordinator import describe_sites

        _show("the coordinator is running", describe_sites(hub))
    elif not ends:
        typer.echo("no run has been submitted")
    if wait and set(ends) != {"completed"}:
        raise typer.Exit(1)


def stop(folder: Folder = None, out: Out = None, superlink: Superlink = None) -> None:
    """Stop a run. It keeps every finished round, and `fedekd run --resume` goes on from there."""
    if not (superlink or out) and ((folder or Path()) / SITE_FILE).exists():
        raise SettingsError("a site leaves a run by `fedekd approve --revoke`, or by ending its start.sh or service")
    found = {str(run): (run, run.look()) for run in _find(folder, out, superlink)}
    going = [run for run, now in found.values() if now.state == "running"]
    if len(going) > 1:
        for name, (_, now) in found.items():
            _show(f"{name}: {now.state}", now.lines)
        raise SettingsError(f"{len(going)} runs are under way: name one with --out")
    if not going:
        typer.echo("nothing is running")
    for run in going:
        run.stop()
    for run, _ in found.values():
        _follow(run, wait=False)


def _coordinator(folder: Path | None, superlink: str | None) -> Path | None:
    return (folder or Path()) if not superlink and ((folder or Path()) / COORDINATOR_FILE).exists() else None


def _find(folder: Path | None, out: Path | None, superlink: str | None) -> list[Run]:
    if hub := _coordinator(folder, superlink):
        from fedekd_app.deploy.coordinator import control_environment

        return [*runs.deployed_runs(CONNECTION, control_environment(hub), out)]
    if folder and out:
        raise SettingsError(f"--out chooses among a coordinator's runs, and {folder} has no {COORDINATOR_FILE}")
    if superlink:
        return [*runs.deployed_runs(superlink, quiet_environment(), folder or out)]
    if run := runs.run_in(named := folder or out or Path()):
        return [run]
    if folder or out:
        raise FedeKDError(f"{named} holds no run, and is not a coordinator's folder or a site's")
    if not (found := runs.started_here()):
        elsewhere = ", ".join(map(str, simulations()))
        raise FedeKDError(
            "no simulation was started from this folder: give a run's folder, a coordinator's or a site's"
            + (elsewhere and f". These are running: {elsewhere}")
        )
    return found


def _follow(run: Run, *, wait: bool) -> str:
    shown: Standing | None = None
    while True:
        if (now := run.look()) != shown:
            _show(f"{run}: {now.state}", (shown := now).lines)
        if not wait or now.state != "running":
            return now.state
        time.sleep(run.poll_seconds)


def _show(heading: str, lines: list[str]) -> None:
    typer.echo("\n  ".join([heading, *lines]))
