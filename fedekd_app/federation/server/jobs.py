"""What a Flower run has been asked to do: by `fedekd run`, by `fedekd study`, or by a bare `flwr run`."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import cache_dir, expand, normalise, validate, written
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError, FederationError, SettingsError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import CONFIG, METRICS
from fedekd_app.federation.internals import is_simulation
from fedekd_app.federation.job import Job
from fedekd_app.federation.notices import Event
from fedekd_app.federation.parcels import in_parcels
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.federation.server.transport import exchange
from fedekd_app.federation.wire import CENSUS
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import describe_result

_SWITCHES = ("resume", "rewind", "overwrite")
_LAUNCH_KEYS = ("config", "out", "job", *_SWITCHES)


def run_job(grid: Grid, run_config: Mapping[str, Any]) -> None:
    job = Job(**json.loads(run_config["job"])) if run_config.get("job") else _bare_job(run_config)
    if is_simulation(grid):
        carry_out(grid, job, job.workers or os.cpu_count())
    else:
        carry_out(in_parcels(grid), job, None)


def carry_out(grid: Grid, job: Job, workers: int | None) -> None:
    """`workers` is how many simulated sites run at once, or None where the sites are elsewhere."""
    # The server's sums are small, and must not depend on the machine's cores.
    torch.set_num_threads(1)
    cache = Path(job.cache or cache_dir())
    if job.study:
        from fedekd_app.federation.study.runner import run_cells

        run_cells(grid, Path(job.out), workers, cache)
        return
    settings = _settings_of(job)
    if not settings.sized:
        settings = settings.with_sites(_count_nodes(grid, settings.federation.start_timeout))
    folder = RunFolder(Path(job.out).absolute()) if job.out else RunFolder.new(settings)
    notices.say(Event("results", str(folder.path)))
    try:
        experiment = Experiment(settings, folder, workers, cache)
        result = experiment.run(grid, resume=job.resume, rewind=job.rewind, overwrite=job.overwrite)
    except FederationError:
        with suppress(FedeKDError):  # the run's own error is the one to tell
            _report(folder.newest())
        raise
    notices.say(describe_result(result))
    _report(folder)
    paper = ", and paper.html for the paper" * (folder.path / "paper.html").exists()
    notices.say(f"results are in {folder.path}; open report.html{paper}")


def _settings_of(job: Job) -> Settings:
    """Without a settings file, a resume takes the stored settings."""
    if not job.settings:
        stored = RunFolder(Path(job.out)).settings_to_resume()
        return validate(Settings, merge(stored, normalise(job.overrides, Path.cwd())))
    work = RunFolder(Path(job.out)).to_resume() if job.resume else None
    return settings_to_run(job.settings, work.settings() if work and work.has_settings else None)


def _report(folder: RunFolder) -> None:
    from fedekd_app.reporting.pages.run_report import write_run_report

    write_run_report(folder.path)


def _bare_job(run_config: Mapping[str, Any]) -> Job:
    """In pyproject.toml every setting is "", which leaves it to the `config` file and the defaults."""
    overrides = {key: value for key, value in run_config.items() if key not in _LAUNCH_KEYS and value != ""}
    switches = {key: run_config.get(key, False) for key in _SWITCHES}
    for key, value in switches.items():
        if not isinstance(value, bool):
            raise SettingsError(f"{key}: should be true or false, not {value!r}")
    if switches["resume"] and not run_config.get("out"):
        raise SettingsError("resume: name the interrupted experiment's folder in out")
    if switches["resume"] and not run_config.get("config"):
        return Job(run_config["out"], overrides=expand(overrides), **switches)
    given = written(run_config.get("config") or None, expand(overrides))
    return Job(run_config.get("out", ""), settings=given, **switches)


def _count_nodes(grid: Grid, timeout: float) -> int:
    """Nodes appear one by one, so ask the first how many there will be."""
    deadline = time.monotonic() + timeout
    while not (nodes := list(grid.get_node_ids())) and time.monotonic() < deadline:
        time.sleep(0.1)
    question = [
        Message(RecordDict({CONFIG: ConfigRecord({CENSUS: True})}), node, MessageType.QUERY) for node in nodes[:1]
    ]
    for reply in (replies := exchange(grid, question, timeout)):
        if (
            reply.has_content()
            and isinstance(count := reply.content.metric_records[METRICS]["num-nodes"], int)
            and count
        ):
            return count
    raise FederationError(
        f"Ray had not started after {timeout:g} s: federation.start-timeout sets how long to wait"
        if is_simulation(grid) and not replies
        else "no node could say how many sites there are: set data.sites, or add a [sites.NAME] table for each"
    )
