"""Submitting a job to Flower and following it to its true outcome: `flwr run` exits 0 even when a run fails."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import tomli_w

import fedekd_app
from fedekd_app.config.sections import Runtime
from fedekd_app.deploy import Show, proxies
from fedekd_app.deploy.processes import ProcessGroup, free_port, listening, quiet_environment, simulation_environment
from fedekd_app.errors import DeviceError, FederationError, SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.internals import RAY_CRASH, check_launchable
from fedekd_app.federation.job import Job
from fedekd_app.federation.notices import Event, Hear

LOG = "flower.log"
#: The id of the process that attends to a simulation, a colon, and its folder.
SIMULATING = "FEDEKD_SIMULATING"
_SUPERLINK_SECONDS = 120


def stage(folder: Path) -> Path:
    """Write a Flower app around a copy of this package, since an installed one has no app folder."""
    app = folder / "fedekd"
    package = Path(fedekd_app.__file__).parent
    shutil.copytree(package, app / package.name, ignore=shutil.ignore_patterns("__pycache__", "presets"))
    components = {"serverapp": "fedekd_app.federation.server:app", "clientapp": "fedekd_app.federation.client:app"}
    project = {"name": "fedekd", "version": fedekd_app.__version__, "description": "FedeKD", "license": "Apache-2.0"}
    flower = {"publisher": "fedekd", "components": components, "config": {"job": ""}}
    (app / "pyproject.toml").write_text(tomli_w.dumps({"project": project, "tool": {"flwr": {"app": flower}}}))
    return app


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _gpus(runtime: Runtime) -> int:
    """Torch takes seconds to import, so it is asked only where a driver's tool shows that a GPU may be there."""
    count = 0
    if runtime.device not in ("cpu", "mps") and shutil.which("nvidia-smi"):
        import torch

        count = torch.cuda.device_count()
    if runtime.device.startswith("cuda") and not count:
        raise DeviceError(f'runtime.device is "{runtime.device}", but PyTorch finds no CUDA device here')
    return count


def resources(runtime: Runtime, nodes: int) -> tuple[int, dict[str, float]]:
    """How many sites run at once, and Flower's simulation settings for that."""
    config: dict[str, float] = {"num-supernodes": nodes, "client-resources-num-cpus": runtime.threads}
    # A shade less: Flower stores the share as a float32, and one just over 1/3 would fit only twice.
    gpu_share = {"client-resources-num-gpus": (1 - 1e-6) / runtime.sites_per_gpu}
    if "RAY_ADDRESS" in os.environ:  # the cluster's own resources decide
        return runtime.workers or nodes, config | (gpu_share if runtime.device == "cuda" else {})
    workers = min(runtime.workers or max(1, cores() // runtime.threads), nodes)
    if (gpus := _gpus(runtime)) and runtime.device.startswith("cuda:"):
        # Ray would show each worker one GPU of its own choosing, as number 0.
        workers = min(workers, runtime.sites_per_gpu)
    elif gpus:
        workers, config = min(workers, gpus * runtime.sites_per_gpu), config | gpu_share
    return workers, config | {"init-args-num-cpus": workers * runtime.threads}


@contextmanager
def findable(out: Path) -> Iterator[None]:
    """Mark this process as attending to `out`, by an idle child: others see only a process's first environment."""
    idle, mark = [sys.executable, "-I", "-S", "-c", "open(0).read()"], {SIMULATING: f"{os.getpid()}:{out.resolve()}"}
    with subprocess.Popen(idle, env=os.environ | mark, stdin=subprocess.PIPE, start_new_session=True) as child:
        try:
            yield
        finally:
            child.kill()


def simulations() -> dict[Path, psutil.Process]:
    """By folder: the process that attends to each of this account's simulations."""
    found, account = {}, psutil.Process().username()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            attendant, _, out = process.environ().get(SIMULATING, "").partition(":")
            if attendant == str(process.ppid()) and process.username() == account:
                found[Path(out)] = psutil.Process(process.ppid())
    return found


def simulate(job: Job, runtime: Runtime, nodes: int, log: Path, hear: Hear) -> None:
    """Run the job on a SuperLink of its own, which ends with it."""
    check_launchable()
    proxies.check_usable()
    workers, config = resources(runtime, nodes)
    job = replace(job, workers=workers)
    if "RAY_ADDRESS" in os.environ and "FLWR_HOME" not in os.environ:
        raise SettingsError("with RAY_ADDRESS, set FLWR_HOME to a folder that every node of the cluster can read")
    # Ray's sockets lie under this folder, and a socket's path may have only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="fk", dir="/tmp" if os.name == "posix" else None) as temporary:
        scratch = Path(temporary)
        shared = Path(os.environ["FLWR_HOME"]) if "RAY_ADDRESS" in os.environ else scratch
        shared.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=shared) as home,
            ProcessGroup() as family,
            log.open("a", encoding="utf-8", buffering=1) as file,
        ):
            for folder in (home, temporary):
                family.if_killed(remove=folder)
            environment = simulation_environment(scratch) | {"FLWR_HOME": home}
            if runtime.device.startswith("cuda:"):  # or Ray would hide every GPU from a worker that asked for none
                environment["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "0"
            port = free_port()
            connection = {"superlink": {"default": "own", "own": {"address": f"127.0.0.1:{port}", "insecure": True}}}
            Path(home, "config.toml").write_text(tomli_w.dumps(connection))
            command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
            superlink = family.start(command, environment, stdout=file, stderr=file, cwd=scratch)
            arguments = _arguments(scratch, job, "own")
            await_port(port, superlink, f"see {log}")
            sizing = " ".join(f"{key}={value}" for key, value in config.items())
            _follow(family, [*arguments, "--federation-config", sizing], environment, "own", hear, file.write)


def submit(job: Job, connection: str, show: Show, *, detach: bool = False) -> bool:
    """Run the job on the SuperLink that Flower's configuration knows by this name. Returns whether it has ended."""

    def hear(event: Event) -> None:
        if text := event.shown():
            show(text)

    check_launchable()
    proxies.check_usable()
    with tempfile.TemporaryDirectory() as scratch, ProcessGroup() as family:
        family.if_killed(remove=scratch)
        command = _arguments(Path(scratch), job, connection)
        return _follow(family, command, quiet_environment(), connection, hear, len, stop=True, detach=detach)


def await_port(port: int, process: "subprocess.Popen[str]", hint: str) -> None:
    deadline = time.monotonic() + _SUPERLINK_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if listening(port):
            return
        time.sleep(0.05)
    raise FederationError(f"Flower's SuperLink did not start; {hint}")


def _arguments(scratch: Path, job: Job, connection: str) -> list[str]:
    """The job is an override, not part of the app, so that sites see the same app from run to run."""
    (scratch / "job.toml").write_text(tomli_w.dumps({"job": json.dumps(asdict(job))}))
    return ["flwr", "run", str(stage(scratch)), connection, "--stream", "--run-config", str(scratch / "job.toml")]


def flwr(arguments: list[str], environment: Mapping[str, str]) -> "subprocess.CompletedProcess[str]":
    check_launchable()
    try:
        return subprocess.run(
            ["flwr", *arguments], env=environment, capture_output=True, encoding="utf-8", timeout=_SUPERLINK_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise FederationError(f"flwr {arguments[0]}: no answer from the SuperLink in {_SUPERLINK_SECONDS} s") from None


def flwr_json(arguments: list[str], environment: Mapping[str, str]) -> dict[str, Any]:
    done = flwr([*arguments, "--format", "json"], environment)
    try:
        answer: dict[str, Any] = json.loads(done.stdout)
    except ValueError:
        answer = {"error-message": done.stdout + done.stderr}
    if not answer.get("success"):
        raise FederationError(f"flwr {arguments[0]}: {' '.join(str(answer.get('error-message')).split())}")
    return answer


def _ray_failure(cause: str) -> str:
    if re.search("timed out|timeout", cause, re.IGNORECASE):
        return (
            "Ray did not start within its own time limit, as happens on a busy machine or a slow disk: "
            f"lower runtime.workers or let the load pass, and --resume. Ray said: {cause}"
        )
    return f"Ray stopped: {cause}; flower.log has more, and --resume goes on from the last round"


def _follow(
    family: ProcessGroup,
    command: list[str],
    environment: Mapping[str, str],
    connection: str,
    hear: Hear,
    keep: Callable[[str], Any],
    *,
    stop: bool = False,
    detach: bool = False,
) -> bool:
    """`stop`: Ctrl-C or a kill stops the run, though a closed terminal does not. `detach`: leave once it is going."""
    stream = family.start(command, environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert stream.stdout
    run_id = None
    others: list[str] = []
    try:
        for raw in stream.stdout:
            keep(line := notices.COLOUR.sub("", raw))
            if not (events := notices.read(line)):
                others = [*others[-5:], line.strip(" \n│╭╮╰╯─")]
                if not run_id and (started := re.search(r"started run (\d+)", line)):
                    run_id = started[1]
                    if stop and not detach:
                        family.if_killed(run=["flwr", "stop", run_id, connection])
                if crash := RAY_CRASH.search(line):
                    raise FederationError(_ray_failure(crash[1].strip()))
            for event in events:
                if event.kind == "failed":
                    raise FederationError(str(event))
                if event.kind == "completed" or (detach and event.kind == "status"):
                    return event.kind == "completed"
                hear(event)
    except (KeyboardInterrupt, SystemExit) as leaving:
        if stop and run_id and (isinstance(leaving, KeyboardInterrupt) or leaving.code == 128 + signal.SIGTERM):
            flwr_json(["stop", run_id, connection], environment)
        raise
    finally:
        stream.stdout.close()
    if run_id is None and re.search("Authentication|flwr login", " ".join(others)):
        raise FederationError(
            "the coordinator takes a run only with its credential: submit with its run.sh, or copy its "
            "state/flwr/credentials.yaml into your FLWR_HOME"
        )
    if run_id is None:
        raise FederationError(f"Flower did not take the run: {' '.join(filter(None, others))}")
    try:
        run = flwr_json(["list", connection, "--run-id", run_id], environment)["runs"][0]
    except FederationError as error:
        raise FederationError(
            f"lost the SuperLink during run {run_id} ({error}); once it is back, --resume goes on"
        ) from None
    if run["status"] != "finished:completed":
        raise FederationError(
            f"Flower run {run_id} is {run['status']} ({run['status-details']}); --resume goes on from the last round"
        )
    return True
