"""Running a study's cells on one set of workers, which start once."""

import functools
import time
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from flwr.serverapp import Grid

from fedekd_app.config.study import Cell, alone_arms, read_manifest
from fedekd_app.errors import DamagedStateError, FederationError, StateError
from fedekd_app.federation import notices
from fedekd_app.federation.direct import DirectGrid, simulated_grid
from fedekd_app.federation.notices import Event
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.federation.workers import worker_pool
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import remove, set_aside

# On Ray, a cell's workers idle while its largest site finishes, so other cells fill the gaps.
_CELLS_AT_ONCE = 3
_ARM = f"{'[0-9a-f]' * 16}.safetensors"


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
    for path in twins.rglob(_ARM):
        try:
            tensorfile.load(path)
        except DamagedStateError as error:
            notices.warn(f"{error}, so that twin is trained again; it is kept as {set_aside(path).name}")


@contextmanager
def _sharing_alone_arms(cells: list[Cell], twins: Path) -> Iterator[None]:
    """They are large, so they are kept only where another cell needs them, and only until the study has run."""
    wanted = Counter(alone_arms(twins, cell.settings) for cell in cells)
    folders = [folder for folder, count in wanted.items() if folder and count > 1]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    yield
    for folder in filter(None, wanted):
        remove(list(folder.glob(_ARM)), twins)


def _lends_twins(cell: Cell) -> bool:
    """A cell whose sites receive nothing goes first: its models are every other cell's twins."""
    try:
        return method_for(cell.settings).payload().down == "nothing"
    except Exception:  # the cell meets the same error when it runs, and fails alone
        return False


class _Ending(NamedTuple):
    error: str | None
    warnings: list[str]


def _run(cell: Cell, grid: Grid | None, home: Path, workers: int | None, cache: Path) -> _Ending:
    """A worker has no grid but the one that it makes. Of all that a cell says, only its warnings are kept."""
    folder, said = RunFolder(home / cell.key), list[str]()
    experiment = Experiment(cell.settings, folder, workers, cache, twins=home / "twins", say=said.append)
    fault = None
    try:
        experiment.run(grid or simulated_grid(len(cell.settings.site_names)), resume=folder.holds_work, overwrite=True)
    except Exception as error:  # one cell's failure must not cost the rest
        if not (folder.path / "result.json").exists():
            with suppress(StateError):  # the disk may be full
                experiment.record_failure(error)
        damaged = isinstance(error, DamagedStateError) or "--rewind" in str(error)
        fault = f"{error}. In a study, delete {folder.path} to run this cell again" if damaged else str(error)
    else:
        folder.discard([path for path in folder.files() if path == folder.proxy or path.parent != folder.path])
    return _Ending(fault, [str(line) for line in said if isinstance(line, Event) and line.kind == "warning"])


def _endings(
    cells: list[Cell], grid: Grid, study: Path, home: Path, workers: int | None, cache: Path
) -> Generator[tuple[Cell, _Ending], None, None]:
    batches = [[cell for cell in cells if _lends_twins(cell) == first] for first in (True, False)]
    direct = isinstance(grid, DirectGrid)
    if direct and workers == 1:  # its sites share this process's random state, and Ctrl-C must reach them
        yield from ((cell, _run(cell, grid, home, 1, cache)) for batch in batches for cell in batch)
        return
    shared = (None, home, 1, cache) if direct else (grid, home, workers, cache)
    with worker_pool(workers or 1, study / "flower.log") if direct else ThreadPoolExecutor(_CELLS_AT_ONCE) as pool:
        for batch in batches:
            running = {pool.submit(_run, cell, *shared): cell for cell in batch}
            yield from ((running[future], future.result()) for future in as_completed(running))


def run_cells(grid: Grid, study: Path, workers: int | None, cache: Path) -> None:
    """`workers` is how many sites run at once on Ray, and how many cells on the direct engine."""
    manifest = read_manifest(study)
    home = manifest.cells_dir(study)
    cells = {cell.key: cell for cell in manifest.cells}
    todo = [cell for cell in cells.values() if not RunFolder(home / cell.key).completed]
    notices.say(f"{len(cells)} cells, of which {len(cells) - len(todo)} are already finished")
    _set_damaged_twins_aside(home / "twins")
    hardware = _Hardware()
    for cell in cells.values():
        hardware.note(cell, RunFolder(home / cell.key))

    started, failed, warn_once = time.monotonic(), 0, functools.cache(notices.warn)
    endings = _endings(todo, grid, study, home, workers, cache)
    with _sharing_alone_arms(todo, home / "twins"), closing(endings):
        for done, (cell, (error, warnings)) in enumerate(endings, 1):
            for warning in warnings:
                warn_once(warning)
            failed += error is not None
            minutes = (time.monotonic() - started) / done * (len(todo) - done) / 60
            outcome = f"FAILED, {error}" if error else "done"
            text = f"cell {done}/{len(todo)}  {cell.label}: {outcome}; about {minutes:.0f} min left"
            notices.say(Event("step", text, (done, len(todo))))
            if not error:
                hardware.note(cell, RunFolder(home / cell.key))
    if failed:
        raise FederationError(f"{failed} of {len(cells)} cells failed; running the study again retries only those")
