"""Where a simulation's sites run: on the direct engine, in this process or its workers, or on Ray."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from fedekd_app.config import catalogue
from fedekd_app.config.sections import Runtime
from fedekd_app.config.settings import Settings
from fedekd_app.deploy import launch
from fedekd_app.errors import FedeKDError, FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.internals import check_launchable
from fedekd_app.federation.job import Job
from fedekd_app.federation.notices import Event, Hear
from fedekd_app.federation.startup import quick_imports

_RAY = 20.0  # seconds to start and end Flower, Ray and its workers
# Seconds on one core, from a profile of the stroke example: for a site to answer a message, and for its consensus fits.
_MESSAGE, _CONSENSUS = 0.03, 0.045
# For a training step of all a site's models, if they are perceptrons and if they are anything else on images.
_LIGHT_STEP, _HEAVY_STEP = 0.004, 0.1
_WORKER = 10.0  # seconds that a study's workers must save, since each imports torch
_FORK = 1.0  # and that a run's must save


def _has_perceptrons(settings: Settings) -> bool:
    return {settings.model.proxy, *map(settings.private_model, settings.site_names)} <= set(catalogue.TABLE_MODELS)


def seconds_of(settings: Settings, samples: int) -> float:
    """An estimate of a run's work, from how many training samples its sites have in all."""
    sites, train = len(settings.site_names), settings.train
    steps = train.epochs * min(samples / train.batch_size, sites * (train.batches or samples))
    step = _LIGHT_STEP if settings.task.columns or _has_perceptrons(settings) else _HEAVY_STEP
    fits = settings.folds + 1 if settings.cross_validation else 1
    return (sites * (_MESSAGE + _CONSENSUS * settings.plus.consensus) + steps * step) * (settings.rounds + 1) * fits


def cells_at_once(runtime: Runtime, nodes: int, seconds: Sequence[float]) -> int:
    """How many processes share a study's cells on the direct engine, or 1 where they would not earn their start."""
    workers = launch.resources(runtime, len(seconds))[0]
    ray = runtime.engine == "auto" and ("RAY_ADDRESS" in os.environ or launch.resources(runtime, nodes)[0] > workers)
    return workers if runtime.engine != "ray" and not ray and sum(seconds) * (1 - 1 / workers) > _WORKER else 1


def sites_at_once(settings: Settings, seconds: float) -> int:
    """How many forks share a run's sites on the direct engine. A fork is safe only for what is known to bear one."""
    runtime, workers = settings.runtime, min(settings.runtime.workers or launch.cores(), len(settings.site_names))
    ray = runtime.engine == "ray" or (runtime.engine == "auto" and "RAY_ADDRESS" in os.environ)
    ours = settings.method in catalogue.FEDEKD and _has_perceptrons(settings)
    if ray or not ours or sys.platform != "linux" or runtime.threads > 1 or seconds * (1 - 1 / workers) < _FORK:
        return 1
    with quick_imports():
        import torch

    return 1 if torch.cuda.is_available() else workers


def choose_engine(runtime: Runtime, nodes: int, seconds: Iterable[float]) -> str:
    """`auto` is Ray where there is a cluster, or where its workers would save more time than it takes to start them."""
    if runtime.engine != "auto":
        return runtime.engine
    workers = launch.resources(runtime, nodes)[0]
    return "ray" if "RAY_ADDRESS" in os.environ or sum(seconds) * (1 - 1 / workers) > _RAY else "direct"


def simulate_here(job: Job, log: Path, hear: Hear) -> None:
    """Run the job through the same server and client as on Ray, with the same log, threads and errors."""
    check_launchable()
    with quick_imports():
        import scipy.linalg  # noqa: F401 (it has a BLAS of its own, which can be limited only once it is loaded)
        import torch
        from threadpoolctl import threadpool_limits

        import fedekd_app.federation.client.handlers  # noqa: F401 (once, for all forks)
        from fedekd_app.federation.direct import simulated_grid
        from fedekd_app.federation.server.jobs import carry_out
        from fedekd_app.federation.workers import worker_pool

        grid = simulated_grid(job.nodes)

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(1, "blas"))
        if deployed := os.environ.pop("FEDEKD_SITE", None):
            stack.callback(os.environ.__setitem__, "FEDEKD_SITE", deployed)
        file = stack.enter_context(log.open("a", encoding="utf-8", errors="backslashreplace", buffering=1))
        flower = stack.enter_context(_relayed(file, hear))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, kind, *_: flower.warning("%s: %s", kind.__name__, message)
        try:
            with worker_pool(job.forks, log, forked=True) if job.forks > 1 else nullcontext() as grid.pool:
                carry_out(grid, job, job.workers or 1)
        except (FedeKDError, OSError) as error:
            notices.fail(str(error))
            raise FederationError(str(error)) from None
        except Exception as error:
            flower.exception("the run ended in an error")
            notices.fail(text := f"{type(error).__name__}: {error}; {log} has more")
            raise FederationError(text) from error
        notices.say(Event("completed"))


class _Relay(logging.StreamHandler[TextIO]):
    def __init__(self, file: TextIO, hear: Hear) -> None:
        super().__init__(file)
        self.hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        for event in notices.read(record.getMessage()) if record.levelno < logging.ERROR else ():
            self.hear(event)

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802 (logging's name)
        """On a full disk the run's own error is the one to tell."""


@contextmanager
def _relayed(file: TextIO, hear: Hear) -> Iterator[logging.Logger]:
    """Flower's logger writes to the file, and our notices among its lines are shown."""
    flower, relay = logging.getLogger("flwr"), _Relay(file, hear)
    before = flower.handlers, flower.propagate
    relay.setLevel(logging.INFO)
    flower.handlers, flower.propagate = [relay], False
    try:
        yield flower
    finally:
        flower.handlers, flower.propagate = before
