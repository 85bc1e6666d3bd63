"""One timed run of each contender, on the work in work.toml."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from fedekd_app.deploy.launch import cores
from fedekd_app.deploy.processes import ProcessGroup, quiet_environment
from fedekd_app.reporting.folder import RunFolder

HERE = Path(__file__).absolute().parent
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


@dataclass
class Timing:
    #: The median round, from the end of one to the end of the next. The first warms up, and does not count.
    round: float
    #: From the command to its end.
    whole: float
    #: The share of those rounds in which a worker was neither training nor scoring.
    overhead: float = 0.0
    #: By round: the gigabytes that the process tree held at its end, with shared pages counted once.
    memory: dict[int, float] = field(default_factory=dict)


def ours(*assignments: str, rounds: int, to_the_end: bool = False, weighed: Collection[int] = ()) -> Timing:
    """Unless it runs `to_the_end`, it is stopped after these rounds."""
    memory, said = {}, []
    with tempfile.TemporaryDirectory() as out, ProcessGroup(grace=10) as family:
        planned = f"rounds={rounds if to_the_end else rounds + 1}"
        settings = [word for assignment in (*assignments, planned) for word in ("--set", assignment)]
        started = time.perf_counter()
        run = family.start(["fedekd", "run", HERE / "work.toml", "--out", out, *settings], quiet_environment(), **PIPED)
        for line in run.stdout:
            said.append(line)
            if ended := re.match(r"round (\d+)/", line):
                if (round := int(ended[1])) in weighed:
                    memory[round] = _gigabytes(psutil.Process(run.pid))
                if round == rounds and not to_the_end:
                    run.terminate()
                    break
        else:
            if run.wait():
                sys.exit("".join(said))
        run.wait()
        whole, rows = time.perf_counter() - started, RunFolder(Path(out)).rounds()[:rounds]
    lengths = _lengths([row["finished_at"] for row in rows])
    sites = [site for row in rows[1:] for site in row["sites"].values()]
    busy = sum(site.get(f"{arm}seconds", 0) for site in sites for arm in ("", "alone_", "twin_"))
    return Timing(median(lengths), whole, 1 - busy / min(cores(), len(rows[0]["sites"])) / sum(lengths), memory)


def rival(python: Path, script: str, images: Path, rounds: int, **variables: str) -> Timing:
    """In one process, on all cores."""
    environment = quiet_environment() | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(cores())) | variables
    with tempfile.TemporaryDirectory() as scratch, ProcessGroup() as family:
        started = time.perf_counter()
        run = family.start([python, HERE / script, images, str(rounds)], environment, cwd=scratch, **PIPED)
        said = run.stdout.read()
        if run.wait():
            sys.exit(said)
        whole = time.perf_counter() - started
    return Timing(median(_lengths([float(end) for end in re.findall(r"round ended at ([\d.]+)", said)])), whole)


def _lengths(ends: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(ends)]


def _gigabytes(root: psutil.Process) -> float:
    held = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            held += process.memory_full_info().pss
    return held / 1e9
