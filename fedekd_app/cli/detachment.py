"""Leaving a simulation to a process that is detached from the terminal."""

import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from fedekd_app.api.simulation import attend
from fedekd_app.cli.runs import SimulatedRun
from fedekd_app.deploy.launch import LOG, simulations
from fedekd_app.deploy.processes import exit_on_signals, quiet_environment
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation.job import Job


def detach(job: Job) -> None:
    """Returns as soon as `status` and `stop` can find the run."""
    out = Path(job.out)
    with (out / LOG).open("a") as log:
        attendant = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=quiet_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        )
    assert attendant.stdin
    with attendant.stdin as pipe:
        pipe.write(json.dumps(asdict(job)).encode())
    while out.resolve() not in simulations() and attendant.poll() is None:
        time.sleep(0.1)
    if attendant.returncode:
        raise FederationError("\n".join(SimulatedRun(out).look().lines))


if __name__ == "__main__":
    exit_on_signals()
    try:
        attend(Job(**json.load(sys.stdin)), print)
    except (FedeKDError, OSError, KeyboardInterrupt):  # it is in the log
        sys.exit(1)
