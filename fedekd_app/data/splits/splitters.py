"""How a site's rows are dealt into splits or folds, with each patient whole."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from fedekd_app.config.settings import Settings
from fedekd_app.data.pool import SPLITS, TEST, TRAIN, VALIDATION, Pool, Selection
from fedekd_app.data.splits import partition
from fedekd_app.seeds import derive
from fedekd_app.tasks.task import Task

SIXTY_TWENTY_TWENTY = [TRAIN, TEST, TRAIN, VALIDATION, TRAIN]
#: From a pool, some of its rows and a pattern of splits, to each of those rows' split.
Splitter = Callable[[Pool, np.ndarray, list[int]], np.ndarray]


def splitter(settings: Settings, site: str, purpose: str, rng: np.random.Generator | None = None) -> Splitter:
    seed = derive(settings.seed, site, purpose)
    return (
        partial(_by_hash, itertools.count(seed))
        if settings.privacy.epsilon
        else partial(_stratified, settings.task, rng or np.random.default_rng(seed))
    )


def folded_rows(selections: Mapping[str, Selection]) -> np.ndarray:
    """The rows that folds divide: all but those that the source itself marks for testing."""
    declared = selections["train"][0].splits
    rows = np.sort(np.concatenate([selections[split][1] for split in SPLITS]))
    return rows if declared is None else rows[declared[rows] != TEST]


def _stratified(task: Task, rng: np.random.Generator, pool: Pool, rows: np.ndarray, pattern: list[int]) -> np.ndarray:
    targets = task.coarsened(pool.targets[rows])
    patients = None if pool.patients is None else pool.patients[rows]
    return partition.assign_splits(partition.label_strata(targets, targets), patients, pattern, rng)


def _by_hash(keys: Iterator[int], pool: Pool, rows: np.ndarray, pattern: list[int]) -> np.ndarray:
    """Under ε, one patient's presence must not move any other. A sample with no patient goes by its content."""
    key, seen = next(keys).to_bytes(8), Counter[bytes]()
    ids = pool.patients if pool.patient_ids is None else pool.patient_ids

    def place(row: int) -> int:
        if ids is None or not (own := str(ids[row]).encode()):
            content = hashlib.blake2b(
                np.delete(pool.inputs[row], list(pool.own)).tobytes() + pool.targets[row].tobytes()
            ).digest()
            seen[content] += 1  # equal rows are dealt apart, and it is all one which of them is absent
            own = content + seen[content].to_bytes(8)
        return int.from_bytes(hashlib.blake2b(own, digest_size=8, key=key).digest()) % len(pattern)

    return np.array([pattern[place(row)] for row in rows], np.int64)
