"""What a deployment costs in CPU time, with real processes over TLS on loopback: python benchmarks/deployment.py"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE

import psutil
import torch

from fedekd_app.config.loading import data_dir, load_settings, load_site, parse_overrides
from fedekd_app.config.policy import Policy
from fedekd_app.config.settings import Settings
from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment
from fedekd_app.federation.server.experiment import initial_weights
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.site.governance.consent import Consent

WORK = Path(__file__).with_name("work.toml")


def cpu_seconds(roots: list[subprocess.Popen[str]]) -> float:
    """Of these processes and all below them, whether running or ended."""
    total = 0.0
    for root in map(psutil.Process, (process.pid for process in roots)):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def federation(sites: int, policy: str = "") -> Iterator[tuple[ProcessGroup, Path, list[subprocess.Popen[str]]]]:
    """Yields the coordinator's process first."""
    with tempfile.TemporaryDirectory() as scratch, ProcessGroup() as family:
        folder, names = Path(scratch), [f"site-{number}" for number in range(sites)]
        options = ["--out", scratch, "--control-port", str(free_port()), "--no-require-approval"]
        subprocess.run(
            ["fedekd", "provision", f"127.0.0.1:{free_port()}", *names, *options], check=True, stdout=DEVNULL
        )
        hub = family.start([folder / "coordinator/start.sh"], quiet_environment(), stdout=PIPE, stderr=DEVNULL)
        next(line for line in hub.stdout if line.startswith("ready"))
        processes = [hub]
        for name in names:
            file = folder / "sites" / name / "site.toml"
            file.write_text(file.read_text().replace('data = "data"', f'data = "{data_dir()}"') + policy)
            processes.append(
                family.start([file.with_name("start.sh")], quiet_environment(), stdout=DEVNULL, stderr=DEVNULL)
            )
        yield family, folder, processes


def submit(family: ProcessGroup, folder: Path, out: str, config: str | Path, *settings: str) -> Iterator[str]:
    command = [folder / "coordinator/run.sh", config, "--out", folder / out, *(f"--set={text}" for text in settings)]
    process = family.start(command, quiet_environment(), stdout=PIPE)
    yield from process.stdout
    assert process.wait() == 0


def approve(folder: Path, settings: Settings) -> None:
    for file in folder.glob("sites/*/site.toml"):
        Consent(load_site(file)).approve(settings, "the benchmark")


def site_seconds(policy: str) -> float:
    """From the site's start to the end of the README's run."""
    with federation(2, policy) as (family, folder, processes):
        list(submit(family, folder, "out", "digits", "method=fedekd", "data.sites=2"))
        return cpu_seconds(processes[1:]) / 2


def masking_at_ten_sites() -> None:
    """Training is the same either way but its speed drifts, so it is the time outside training that is compared."""
    outside, training = {False: [], True: []}, []
    settings = ["method=fedekd", "data.sites=10", "data.samples=34140", "rounds=3"]
    with federation(10) as (family, folder, processes):
        for secure in outside:
            plan = [*settings, f"privacy.secure-sum={str(secure).lower()}"]
            approve(folder, load_settings(WORK, parse_overrides(plan)))
            lines = submit(family, folder, str(secure), WORK, *plan)
            marks = [cpu_seconds(processes) for line in lines if line.startswith("round ")]
            rounds = json.loads((folder / str(secure) / "result.json").read_text())["rounds"]
            for row, before, after in zip(rounds[1:], marks, marks[1:], strict=False):
                training.append(sum(site["cpu_seconds"] for site in row["sites"].values()))
                outside[secure].append(after - before - training[-1])
    plain, added = median(training) + median(outside[False]), median(outside[True]) - median(outside[False])
    print(
        f"| Masking's CPU time in a deployed round of 10 sites | +{added / plain:.1%} | {added:.1f} s / {plain:.1f} s |"
    )


def masking_alone(count: int) -> float:
    """One site's offer, checks, masks and files, and its share of the server's sum, with no transport."""
    settings, names = load_settings(WORK, {"method": "fedekd"}), [f"site-{number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        update, keyrings = initial_weights(settings, Path(scratch)), {n: Keyring.simulated(n, names) for n in names}
        sites = {name: Releases(Path(scratch, name), name, "", settings, Policy()) for name in names}
        for site in sites.values():
            site.begin(update)
        started = time.process_time()
        offers = {
            name: site.offer(site.admit(1, 0, update, 1.0), update, 1, keyrings[name]) for name, site in sites.items()
        }
        fixedpoint.total(site.masked(1, offers, keyrings[name]) for name, site in sites.items())
        return (time.process_time() - started) / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    print("| Measure | Result | From |\n|---|--:|--:|")
    resident, submitted = site_seconds(""), site_seconds("submitted-code = true\n")
    sides = f"{resident:.0f} s / {submitted:.0f} s"
    print(f"| A site's CPU time, resident / submitted code | {resident / submitted:.2f}× | {sides} |")
    masking_at_ten_sites()
    for count in (10, 30, 100):
        print(f"| A site's own masking, among {count} | {1000 * masking_alone(count):.0f} ms | |")
