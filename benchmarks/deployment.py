"""What a deployment costs, with real processes over TLS on loopback: python benchmarks/deployment.py [SITES]

It needs nginx, and in $FEDEKD_DATA_DIR FashionMNIST and stroke/, which examples/stroke/prepare.py writes.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE, STDOUT

import psutil
import torch
from flwr.app import Context, Message
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from ratios import Row, ratio, show

from fedekd_app.config.loading import data_dir, load_settings
from fedekd_app.deploy.launch import await_port
from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.parcels import in_parcels
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

HERE = Path(__file__).parent
SAMPLES_A_SITE, ROUNDS = 3414, 4
SILENT = {"stdout": DEVNULL, "stderr": DEVNULL}
EMPTY_PROJECT = """
project = { name = "empty", version = "1.0.0" }
tool.flwr.app = { publisher = "fedekd", components = { serverapp = "empty:server", clientapp = "empty:client" } }
"""
EMPTY_APP = f"""
import time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    for _ in range({ROUNDS}):
        while not grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()]):
            time.sleep(0.5)
        print("round ended", flush=True)

@client.query()
def answer(message, context):
    return Message(RecordDict(), reply_to=message)
"""


def cpu_seconds(roots: list[subprocess.Popen[str]]) -> float:
    """Of these processes and all below them, whether running or ended."""
    total = 0.0
    for root in map(psutil.Process, (process.pid for process in roots)):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


def rounds_of(run: subprocess.Popen[str], processes: list[subprocess.Popen[str]]) -> list[float]:
    """The CPU seconds of each round but the first."""
    marks = [cpu_seconds(processes) for line in run.stdout if line.startswith("round ")]
    assert run.wait() == 0 and len(marks) == ROUNDS
    return [after - before for before, after in pairwise(marks)]


def empty_exchange() -> float:
    """The yardstick: Flower's own SuperLink and one of its SuperNodes, without TLS, a database or torch."""
    with tempfile.TemporaryDirectory() as home, ProcessGroup() as family:
        port, environment = free_port(), quiet_environment() | {"FLWR_HOME": home}
        Path(home, "config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true')
        (project := Path(home, "empty")).mkdir()
        (project / "pyproject.toml").write_text(EMPTY_PROJECT)
        (project / "empty.py").write_text(EMPTY_APP)
        local = ["--insecure", "--host=127.0.0.1"]
        link = family.start(["flower-superlink", *local, f"--port={port}"], environment, **SILENT)
        await_port(port, link, "")
        command = ["flower-supernode", *local, f"--port={free_port()}", f"--superlink=127.0.0.1:{port}"]
        node = family.start(command, environment, **SILENT)
        run = family.start(["flwr", "run", project, "own", "--stream"], environment, stdout=PIPE, stderr=STDOUT)
        return median(rounds_of(run, [link, node]))


def outside_training(sites: int) -> float:
    """Of a round with the secure sum, over all the coordinator's and the sites' processes."""
    with tempfile.TemporaryDirectory() as scratch, ProcessGroup() as family:
        folder, names, environment = Path(scratch), [f"site-{number}" for number in range(sites)], quiet_environment()
        options = ["--out", scratch, "--control-port", str(free_port()), "--no-require-approval"]
        subprocess.run(["fedekd", "provision", f"127.0.0.1:{free_port()}", *names, *options], check=True, **SILENT)
        processes = [family.start([folder / "coordinator/start.sh"], environment, stdout=PIPE, stderr=DEVNULL)]
        next(line for line in processes[0].stdout if line.startswith("ready"))
        for file in folder.glob("sites/*/site.toml"):
            file.write_text(file.read_text().replace('data = "data"', f'data = "{data_dir()}"'))
            processes.append(family.start([file.with_name("start.sh")], environment, **SILENT))
        plan = [f"data.sites={sites}", f"data.samples={SAMPLES_A_SITE * sites}", f"rounds={ROUNDS}"]
        command = [folder / "coordinator/run.sh", HERE / "work.toml", "--out", folder / "out"]
        command += [f"--set={text}" for text in (*plan, "privacy.secure-sum=true")]
        whole = rounds_of(family.start(command, environment, stdout=PIPE), processes)
        rounds = json.loads((folder / "out/result.json").read_text())["rounds"][1:]
        training = [sum(site["cpu_seconds"] for site in row["sites"].values()) for row in rounds]
        return median(spent - trained for spent, trained in zip(whole, training, strict=True))


def table_study() -> Counter[str]:
    """What one of the eight stroke hospitals is sent and sends, as Flower's objects, on the in-process grid."""
    counts: Counter[str] = Counter()

    def count(message: Message, way: str) -> Message:
        objects = get_all_nested_objects(message).values()
        counts.update({"objects": len(objects), way: sum(len(one.deflate()) for one in objects)})
        return message

    def handler(message: Message, context: Context) -> Message:
        if context.node_config["partition-id"]:
            return app(message, context)
        counts["exchanges"] += 1
        return count(app(count(message, "down"), context), "up")

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "data").symlink_to(data_dir() / "stroke")
        file = shutil.copy(HERE.parent / "examples/stroke/stroke.toml", scratch)
        settings = load_settings(file, {"folds": 1, "privacy": {"secure-sum": True}})
        grid = in_parcels(DirectGrid.simulating(handler, len(settings.site_names)))
        Experiment(settings, RunFolder(Path(scratch, "out")), workers=1, say=len).run(grid)
    return counts


def rows(sites: int = 10) -> Iterator[Row]:
    before, ours, after = empty_exchange(), outside_training(sites), empty_exchange()
    measure = f"A deployed round's CPU time outside training, {sites} sites with the secure sum"
    yield ratio(f"{measure} / an empty Flower app's exchanges", [ours, ours], [sites * before, sites * after])
    study = table_study()
    yield Row("A table study's exchanges", str(study["exchanges"]), f"{study['objects']} of Flower's objects a site")
    ways = f"{study['up'] / 1e6:.2f} MB up, {study['down'] / 1e6:.2f} MB down"
    yield Row("A table study's bytes, for each site", f"{(study['up'] + study['down']) / 1e6:.2f} MB", ways)


if __name__ == "__main__":
    show(rows(*map(int, sys.argv[1:])))
