"""Processes that each run whole cells on a grid of their own, so that none waits for another's slowest site."""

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
def worker_pool(count: int, log: Path) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")  # a fork could not use CUDA
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, _start, (context.Value("i"), log))
    try:
        yield pool
    except BrokenProcessPool as error:
        raise FederationError(
            "a worker died, as it does when memory runs out or a model crashes Python. Run the study again to go on; "
            "--set settings.runtime.workers=1 takes the least memory"
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - others:  # a cell goes on from its checkpoint
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _start(started: "Synchronized[int]", log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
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
