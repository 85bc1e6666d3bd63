"""`fedekd report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.config.study import MANIFEST
from fedekd_app.errors import FedeKDError
from fedekd_app.reporting import layout
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.files import RESULT_VERSION, read_versioned
from fedekd_app.storage.manifest import is_ours, refuse_obstacles


def report(
    folder: Annotated[Path, typer.Argument(help="A run's, a study's, a site's or an evaluation's folder.")],
) -> None:
    """Rebuild report.html, and a study's tables, without training."""
    from fedekd_app.reporting.pages.run_report import write_run_report
    from fedekd_app.reporting.pages.site_report import write_site_report
    from fedekd_app.reporting.pages.study_report import write_study_report

    file = folder / "result.json"
    study = is_ours(folder / MANIFEST) or ((folder / MANIFEST).exists() and not file.exists())
    if not study and file.exists() and "evaluated" in read_versioned(file, RESULT_VERSION):
        from fedekd_app.reporting.pages.evaluation_report import write_evaluation_report

        refuse_obstacles(folder, *layout.SITE_REPORT)
        write_evaluation_report(folder)
        typer.echo(f"wrote {folder / 'report.html'}")
        return
    if RunFolder(folder).overwrite_was_cut_short:
        with RunFolder(folder).claimed():
            typer.echo("finished putting an --overwrite in the old result's place")
    result = RunFolder(folder).result() if not study and file.exists() else None
    homes = [home for name in (result["sites"] if result else ()) if _has_verdict(home := folder / "sites" / name)]
    if not (study or result):
        if not _has_verdict(folder):
            raise FedeKDError(f"{folder} has no result.json, {MANIFEST} or verdict.json")
        homes = [folder]
    for home in homes:
        refuse_obstacles(home, *layout.SITE_REPORT)
    if study:
        refuse_obstacles(folder, *layout.STUDY_REPORT)
        typer.echo(write_study_report(folder))
    elif result:
        refuse_obstacles(folder, *layout.run_report(list(result["sites"])))
        write_run_report(folder)
    for home in homes:
        write_site_report(home)
    typer.echo(f"wrote {folder / 'report.html'}")


def _has_verdict(home: Path) -> bool:
    return (home / "verdict.json").exists()
