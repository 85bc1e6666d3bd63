"""Running a study's cells inside one Flower run, so that Ray starts once."""

import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from flwr.serverapp import Grid

from fedekd_app.config.study import Cell, read_manifest
from fedekd_app.errors import DamagedStateError, FederationError, StateError
from fedekd_app.federation import notices
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.notices import Event
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import set_aside

# A cell's workers idle while its largest site finishes, so other cells fill the gaps.
_CELLS_AT_ONCE = 3


class _Hardware:
    """Warns when `auto` has given one data set's cells different arithmetic, as going on with another CPU can."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, str], set[str]] = {}

    def note(self, cell: Cell, folder: RunFolder) -> None:
        if not folder.completed:
            return
        used = {f"{site['precision']} on {site['device']}" for site in folder.result()["sites"].values()}
        seen = self._seen.setdefault(
            (cell.dataset, cell.settings.runtime.precision, cell.settings.runtime.device), set()
        )
        if seen and used - seen:
            notices.warn(
                f"{cell.label} trained in {', '.join(sorted(used))}, and earlier cells in {', '.join(sorted(seen))}: "
                "to compare like with like, set settings.runtime.precision and settings.runtime.device"
            )
        seen |= used


def _set_damaged_twins_aside(twins: Path) -> None:
    """A cell that finds no twin to borrow trains its own."""
    for path in twins.glob(f"{'[0-9a-f]' * 16}.safetensors"):
        try:
            tensorfile.load(path)
        except DamagedStateError as error:
            notices.warn(f"{error}, so that twin is trained again; it is kept as {set_aside(path).name}")


def _lends_twins(cell: Cell) -> bool:
    """A cell whose sites receive nothing goes first: its models are every other cell's twins."""
    try:
        return method_for(cell.settings).payload().down == "nothing"
    except Exception:  # the cell meets the same error when it runs, and fails alone
        return False


def run_cells(grid: Grid, study: Path, workers: int | None, cache: Path) -> None:
    manifest = read_manifest(study)
    home = manifest.cells_dir(study)
    cells = {cell.key: cell for cell in manifest.cells}
    todo = [cell for cell in cells.values() if not RunFolder(home / cell.key).completed]
    notices.say(f"{len(cells)} cells, of which {len(cells) - len(todo)} are already finished")
    _set_damaged_twins_aside(home / "twins")
    hardware = _Hardware()
    for cell in cells.values():
        hardware.note(cell, RunFolder(home / cell.key))

    @functools.cache
    def warn_once(line: str) -> None:
        """Of all that a cell says, only its warnings are shown."""
        if isinstance(line, Event) and line.kind == "warning":
            notices.say(line)

    def run(cell: Cell) -> str | None:
        folder = RunFolder(home / cell.key)
        experiment = Experiment(cell.settings, folder, workers, cache, twins=home / "twins", say=warn_once)
        try:
            experiment.run(grid, resume=folder.holds_work, overwrite=True)
        except Exception as error:  # one cell's failure must not cost the rest
            if not (folder.path / "result.json").exists():
                with suppress(StateError):  # the disk may be full
                    experiment.record_failure(error)
            damaged = isinstance(error, DamagedStateError) or "--rewind" in str(error)
            return f"{error}. In a study, delete {folder.path} to run this cell again" if damaged else str(error)
        folder.discard([path for path in folder.files() if path == folder.proxy or path.parent != folder.path])
        return None

    def outcomes() -> Iterator[tuple[Cell, str | None]]:
        for first in (True, False):
            batch = [cell for cell in todo if _lends_twins(cell) == first]
            if isinstance(grid, DirectGrid):  # its sites share this process's random state, and Ctrl-C must reach them
                yield from zip(batch, map(run, batch), strict=True)
                continue
            with ThreadPoolExecutor(_CELLS_AT_ONCE) as pool:
                running = {pool.submit(run, cell): cell for cell in batch}
                yield from ((running[future], future.result()) for future in as_completed(running))

    started, failed = time.monotonic(), 0
    for done, (cell, error) in enumerate(outcomes(), 1):
        failed += error is not None
        minutes = (time.monotonic() - started) / done * (len(todo) - done) / 60
        outcome = f"FAILED, {error}" if error else "done"
        text = f"cell {done}/{len(todo)}  {cell.label}: {outcome}; about {minutes:.0f} min left"
        notices.say(Event("step", text, (done, len(todo))))
        if not error:
            hardware.note(cell, RunFolder(home / cell.key))
    if failed:
        raise FederationError(f"{failed} of {len(cells)} cells failed; running the study again retries only those")
