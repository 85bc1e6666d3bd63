"""`fedekd report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.config.study import MANIFEST
from fedekd_app.errors import FedeKDError
from fedekd_app.reporting import ownership
from fedekd_app.reporting.folder import RunFolder


def report(
    folder: Annotated[Path, typer.Argument(help="A run's, a study's, a site's or an evaluation's folder.")],
) -> None:
    """Rebuild report.html, and a study's tables, without training."""
    from fedekd_app.reporting.pages.run_report import write_run_report
    from fedekd_app.reporting.pages.site_report import write_site_report
    from fedekd_app.reporting.pages.study_report import write_study_report

    if ownership.ours(folder, ownership.EVALUATED, empty=False):
        from fedekd_app.reporting.pages.evaluation_report import write_evaluation_report

        ownership.refuse_obstacles(folder, ownership.SITE_REPORT)
        write_evaluation_report(folder)
        typer.echo(f"wrote {folder / 'report.html'}")
        return
    if RunFolder(folder).overwrite_was_cut_short:
        with RunFolder(folder).claimed():
            typer.echo("finished putting an --overwrite in the old result's place")
    study = ownership.ours(folder, ownership.MANIFEST)
    result = RunFolder(folder).result() if not study and (folder / "result.json").exists() else None
    homes = [home for name in (result["sites"] if result else ()) if _has_verdict(home := folder / "sites" / name)]
    if not (study or result):
        ownership.refuse_obstacles(folder, {**ownership.MANIFEST, **ownership.VERDICT})
        if not _has_verdict(folder):
            raise FedeKDError(f"{folder} has no result.json, {MANIFEST} or verdict.json")
        homes = [folder]
    for home in homes:
        ownership.refuse_obstacles(home, {**ownership.VERDICT, **ownership.SITE_REPORT})
    if study:
        ownership.refuse_obstacles(folder, ownership.STUDY)
        typer.echo(write_study_report(folder))
    elif result:
        ownership.refuse_obstacles(folder, ownership.run_report_layout(list(result["sites"])))
        write_run_report(folder)
    for home in homes:
        write_site_report(home)
    typer.echo(f"wrote {folder / 'report.html'}")


def _has_verdict(home: Path) -> bool:
    return (home / "verdict.json").exists()
