"""`fedekd report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.config.study import MANIFEST
from fedekd_app.errors import FedeKDError


def report(folder: Annotated[Path, typer.Argument(help="A run's, a study's or a site's folder.")]) -> None:
    """Rebuild report.html, and a study's tables, without training."""
    from fedekd_app.reporting.run_report import write_run_report
    from fedekd_app.reporting.site_report import write_site_report
    from fedekd_app.reporting.study_report import write_study_report

    if (folder / MANIFEST).exists():
        typer.echo(write_study_report(folder))
    elif (folder / "result.json").exists():
        write_run_report(folder)
    elif not (folder / "verdict.json").exists():
        raise FedeKDError(f"{folder} has no result.json, {MANIFEST} or verdict.json")
    for verdict in (*folder.glob("verdict.json"), *folder.glob("sites/*/verdict.json")):
        write_site_report(verdict.parent)
    typer.echo(f"wrote {folder / 'report.html'}")
