"""The `fedekd` command."""

import atexit
import gc
import sys
from inspect import unwrap
from typing import Annotated, Any, get_type_hints

import typer

from fedekd_app import __version__
from fedekd_app.cli import audit, experiments, follow_up, init, offline, reports, services, status
from fedekd_app.deploy.processes import exit_on_signals
from fedekd_app.errors import FedeKDError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS_BY_USER = {
    "For whoever runs the study": (
        init.init, offline.check, experiments.run, status.status, status.stop, experiments.study, reports.report
    ),
    "For whoever uses a site's model": (
        follow_up.threshold, offline.predict, follow_up.evaluate, offline.export, follow_up.adopt
    ),
    "For the coordinator's engineer": (services.provision, services.coordinator),
    "For a site's engineer": (services.keygen, audit.approve, services.site, audit.ledger),
}  # fmt: skip
for user, commands in _COMMANDS_BY_USER.items():
    for command in commands:
        app.command(rich_help_panel=user)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedekd {__version__}")
        raise typer.Exit


@app.callback()
def fedekd(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Federated distillation on Flower, where every site can see whether joining helped."""


def _with_argument_help() -> Any:
    """Click 8.5 drops the help that Flower's Typer gives an argument."""
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        hints = get_type_hints(unwrap(command.callback), include_extras=True)
        for parameter in command.params:
            for declared in getattr(hints[parameter.name], "__metadata__", ()):
                parameter.help = declared.help
    return group


def main() -> None:
    # pandas and torch bring a million objects, which the collector would search again and again, and once more at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    exit_on_signals()
    try:
        _with_argument_help()()
    except (FedeKDError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
