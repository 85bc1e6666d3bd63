"""One timed run of each contender. Each is stopped when its last round ends, since closing is not measured."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import tomli_w

from fedekd_app.deploy.launch import await_port, cores
from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment, simulation_environment
from fedekd_app.reporting.folder import RunFolder

HERE = Path(__file__).absolute().parent
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


@dataclass
class Timing:
    start_up: float = 0.0
    #: The second round's seconds. The first warms up.
    round: float = 0.0
    #: The share of that round in which a worker was neither training nor scoring.
    overhead: float = 0.0
    bytes_up: int = 0
    #: By round: the most memory that the process tree has held so far, with shared pages counted once.
    peaks: dict[int, int] = field(default_factory=dict)


def ours(*assignments: str, rounds: int = 2, memory: bool = False) -> Timing:
    timing, peak, over = Timing(), [0], threading.Event()
    with tempfile.TemporaryDirectory() as out, ProcessGroup(grace=10) as family:
        settings = [word for assignment in (*assignments, f"rounds={rounds + 1}") for word in ("--set", assignment)]
        started = time.perf_counter()
        run = family.start(["fedekd", "run", HERE / "work.toml", "--out", out, *settings], quiet_environment(), **PIPED)

        def watch() -> None:
            while not over.wait(0.5):
                with suppress(psutil.Error):
                    tree = [root := psutil.Process(run.pid), *root.children(recursive=True)]
                    peak[0] = max(peak[0], sum(process.memory_full_info().pss for process in tree))

        if memory:
            threading.Thread(target=watch, daemon=True).start()
        for line in run.stdout:
            if line.startswith("starting with"):
                timing.start_up = time.perf_counter() - started
            elif ended := re.match(r"round (\d+)/", line):
                timing.peaks[int(ended[1])] = peak[0]
                if int(ended[1]) == rounds:
                    break
        else:
            sys.exit(f"fedekd run failed: {line}")
        over.set()
        run.terminate()
        run.wait()
        first, second = RunFolder(Path(out)).rounds()[:2]
    # From one round's end to the next, so that the checkpoint between them counts.
    timing.round, timing.bytes_up = second["finished_at"] - first["finished_at"], second["bytes_up"]
    workers = min(cores(), len(second["sites"]))
    timing.overhead = 1 - sum(site["seconds"] for site in second["sites"].values()) / workers / timing.round
    return timing


def _read(process: subprocess.Popen, started: float) -> Timing:
    ends, seen = [], []
    for line in process.stdout:
        seen.append(line)
        if "starting with" in line:
            return Timing(start_up=time.perf_counter() - started)
        if "aggregate_train" in line and "0 failures" not in line:
            break
        ends += map(float, re.findall(r"round ended at ([\d.]+)", line))
    if len(ends) < 2:
        sys.exit("".join(seen))
    return Timing(round=ends[-1] - ends[-2])


def flower_app(name: str, **config: str) -> Timing:
    """Launched as `fedekd run` launches, with one single-threaded worker a core."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, ProcessGroup() as family:
        started, port = time.perf_counter(), free_port()
        environment = simulation_environment(Path(home)) | {"FLWR_HOME": home}
        Path(home, "config.toml").write_text(
            tomli_w.dumps({"superlink": {"own": {"address": f"127.0.0.1:{port}", "insecure": True}}})
        )
        command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
        await_port(port, family.start(command, environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), "")
        sizing = f"num-supernodes=6 client-resources-num-cpus=1 init-args-num-cpus={min(cores(), 6)}"
        overrides = [word for key, value in config.items() for word in ("-c", f"{key}={json.dumps(value)}")]
        command = ["flwr", "run", HERE / name, "own", "--stream", "--federation-config", sizing, *overrides]
        return _read(family.start(command, environment, **PIPED), started)


def fluke(python: Path, images: Path) -> Timing:
    with tempfile.TemporaryDirectory() as scratch, ProcessGroup() as family:
        return _read(
            family.start([python, HERE / "fluke_fedavg.py", images, "2"], quiet_environment(), cwd=scratch, **PIPED), 0
        )
