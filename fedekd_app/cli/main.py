"""The `fedekd` command."""

import sys

import typer

from fedekd_app.cli import running
from fedekd_app.cli.processes import exit_on_signals
from fedekd_app.errors import FedeKDError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (running.run, running.study):
    app.command()(command)


def main() -> None:
    exit_on_signals()
    try:
        app()
    except (FedeKDError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
