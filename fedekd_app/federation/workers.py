"""The direct engine's other processes: for a study's cells, or for one run's sites."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from fedekd_app.errors import FederationError
from fedekd_app.federation.startup import quick_imports


@contextmanager
def worker_pool(count: int, log: Path, *, forked: bool = False) -> Iterator[Executor]:
    """A fork need not import torch again, but it cannot use CUDA, and only Linux makes one safely."""
    context = multiprocessing.get_context("fork" if forked else "spawn")
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, _start, (context.Value("i"), log))
    try:
        yield pool
    except BrokenProcessPool as error:
        again, table = ("Add --resume", "runtime") if forked else ("Run the study again", "settings.runtime")
        raise FederationError(
            f"a worker died, as it does when memory runs out or a model crashes Python. {again} to go on; "
            f"--set {table}.workers=1 takes the least memory"
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:  # the work goes on from its checkpoint
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _start(started: "Synchronized[int]", log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # a fork has the command's handlers
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with quick_imports():
        import scipy.linalg  # noqa: F401 (its BLAS can be limited only once it is loaded)
        import torch
        from threadpoolctl import threadpool_limits

        import fedekd_app.federation.client  # noqa: F401

    torch.set_num_threads(1)
    threadpool_limits(1, "blas")
    logging.captureWarnings(True)
    for logger in map(logging.getLogger, ("flwr", "py.warnings")):
        logger.handlers, logger.propagate = [logging.FileHandler(log, encoding="utf-8")], False
        logger.setLevel(logging.WARNING)
    if (gpus := torch.cuda.device_count()) > 1:
        with started.get_lock():
            started.value += 1
            torch.cuda.set_device(started.value % gpus)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
