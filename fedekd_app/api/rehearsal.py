"""`fedekd_app.run`."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch  # noqa: F401 (once it is here, a run leaves this process's allocator and garbage collector alone)

from fedekd_app.api.outcomes import RunResult
from fedekd_app.api.preparation import prepare_run
from fedekd_app.api.simulation import attend
from fedekd_app.config.defaults import merge
from fedekd_app.config.identity import digest
from fedekd_app.config.loading import expand, validate, written
from fedekd_app.config.retired import without_retired
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.tables.formats.frames import FRAME, csv_of
from fedekd_app.errors import DataError, FedeKDError, SettingsError
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.files import remove, write_text
from fedekd_app.storage.manifest import is_ours, recorded
from fedekd_app.storage.records import Tree

_FRAMES = "frames"
#: A site's keys for how its file was saved, which say nothing of a DataFrame.
_OF_A_FILE = {"sheet": None, "decimal": None, "row-names": None, "encoding": Site().encoding}


def run(
    settings: str | Path | Mapping[str, Any] | Settings | None = None,
    out: str | Path | None = None,
    *,
    sites: Mapping[str, pd.DataFrame | str | Path] | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    rewind: bool = False,
    overwrite: bool = False,
    earlier: str | Path | None = None,
    quiet: bool = False,
) -> RunResult:
    """Simulate one experiment, as `fedekd run` does. Whatever stops it is raised as a `FedeKDError`.

    Parameters
    ----------
    settings : str, Path, dict or Settings, optional
        A settings file, a preset's name, or what such a file would hold. A resume needs none.
    out : str or Path, optional
        Where results go. By default, a new folder under results/.
    sites : dict, optional
        By site, its data: a DataFrame or a path. Any other site of the settings keeps its own.
        A DataFrame is saved under `frames/` in `out`, so that the run can be resumed.
    overrides : dict, optional
        Settings by their dotted keys, as with `--set`.
    resume, rewind, overwrite, earlier : optional
        As `--resume`, `--rewind`, `--overwrite` and `--from`.
    quiet : bool
        Print warnings only, and no progress.
    """
    if resume and (out is None or overwrite):
        raise SettingsError("resume needs out, the interrupted experiment's folder, and excludes overwrite")
    if rewind and not resume:
        raise SettingsError("rewind goes with resume")
    file = settings if isinstance(settings, str | Path) else None
    changes = merge(
        _tree(None if file else settings),
        _tree(overrides),
        _tree(sites and {"sites": {name: {"data": data} for name, data in sites.items()}}),
        _tree(earlier and {"earlier.dir": earlier}),
    )
    frames, folder = _take_frames(changes), Path(out).absolute() if out else None
    try:
        if frames:
            folder = folder or RunFolder.new(validate(Settings, written(file, changes))).path
        with _saved(frames, folder or Path()) as paths:
            changes = merge(changes, {"sites": {name: {"data": path} for name, path in paths.items()}} if paths else {})
            given = None if resume and settings is None else _with_image_dirs(written(file, changes), frames)
            job = prepare_run(given, changes, folder, resume=resume, rewind=rewind, overwrite=overwrite)
        attend(job, _print_warnings if quiet else print)
        in_use = {site.get("data") for site in job.settings["sites"].values()}
        _discard(Path(job.out), lambda path: str(path) not in in_use)
    except OSError as error:
        raise FedeKDError(str(error)) from error
    return RunResult(job.out)


def _tree(given: Any) -> Tree:
    """As a settings file would hold it."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(inner) for key, inner in value.items()}
        if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray | np.ndarray | np.generic):
            return value.tolist()
        return str(value) if isinstance(value, Path) else value

    if isinstance(given, Settings):
        return without_retired(given.model_dump(mode="json", exclude_none=True))
    if not isinstance(given, Mapping | None):
        raise SettingsError(f"settings are a file's path, a dict or Settings, not {type(given).__name__}")
    return expand(plain(given or {}))


def _take_frames(changes: Tree) -> dict[str, pd.DataFrame]:
    frames, sites = {}, changes.get("sites")
    for name, site in sites.items() if isinstance(sites, dict) else ():
        if isinstance(data := site.get("data") if isinstance(site, dict) else None, pd.DataFrame):
            frames[name] = data
            site |= {"data": None} | _OF_A_FILE
        elif not isinstance(data, str | None):
            raise SettingsError(f"sites.{name}.data: should be a DataFrame or a path, not {type(data).__name__}")
    return frames


def _with_image_dirs(given: Tree, framed: Iterable[str]) -> Tree:
    """The images that a DataFrame lists do not lie beside its copy."""
    task = given.get("task")
    if isinstance(task, dict) and (task.get("numeric") or task.get("categorical")):
        return given
    return merge(*({"sites": {name: {"image-dir": str(Path.cwd())}}} for name in framed), given)


@contextmanager
def _saved(frames: Mapping[str, pd.DataFrame], out: Path) -> Iterator[dict[str, str]]:
    """Each is named by its content, so that none replaces what an earlier run here was given."""
    paths: dict[str, str] = {}
    before = set(recorded(out / _FRAMES))
    try:
        for name, frame in frames.items():
            try:
                text = csv_of(frame)
            except DataError as error:
                raise DataError(f"site {name}: {error}") from None
            path = out / _FRAMES / f"{digest(text)}.csv"
            if not is_ours(path):  # or its time would change, and the sites would take it for another
                write_text(path, text)
            paths[name] = str(path)
        yield paths
    except FedeKDError as error:
        if frames:
            _discard(out, lambda path: path not in before)
        for saved in paths.values():  # the header is the file's first line
            text = re.sub(rf"{re.escape(saved)}, line (\d+)", lambda at: f"{FRAME}, row {int(at[1]) - 1}", str(error))
            error.args = (text.replace(saved, str(FRAME)),)
        raise


def _discard(out: Path, unwanted: Callable[[Path], bool]) -> None:
    saved = recorded(out / _FRAMES)
    spent = [path for path in saved[:-1] if unwanted(path)]
    remove(saved if spent == saved[:-1] else spent, out.parent)


def _print_warnings(notice: str) -> None:
    if notice.startswith("warning: "):
        print(notice, file=sys.stderr)
