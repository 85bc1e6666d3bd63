"""The `fedekd` command."""

import sys
from typing import Annotated

import typer

from fedekd_app import __version__
from fedekd_app.cli import consenting, deploying, init, reports, running, using, watching
from fedekd_app.cli.processes import exit_on_signals
from fedekd_app.errors import FedeKDError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (init.init, running.run, watching.status, watching.stop, running.study, reports.report, *using.COMMANDS):
    app.command()(command)
for service in (deploying.provision, deploying.keygen, deploying.coordinator, deploying.site):
    app.command(rich_help_panel="Across machines")(service)
for duty in (consenting.approve, consenting.ledger):
    app.command(rich_help_panel="At a site")(duty)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedekd {__version__}")
        raise typer.Exit


@app.callback()
def fedekd(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Federated distillation on Flower, where every site can see whether joining helped."""


def main() -> None:
    exit_on_signals()
    try:
        app()
    except (FedeKDError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
