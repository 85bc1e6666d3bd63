"""A site's rows for the analyses, and the snapshot that spares later messages from reading its file again."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import SET_ASIDE, SPLITS, Selection
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.storage import tensorfile
from fedekd_app.tasks.task import Task


def save_cohort(path: Path, settings: Settings, task: Task, selections: Mapping[str, Selection]) -> None:
    """`task` is the site's, whose own columns stay out. So do test rows that all sites share."""
    own = [selections[split] for split in SPLITS if split != "test" or selections[split][2] is None]
    pool, rows = own[0][0], np.concatenate([some for _, some, _ in own])
    inputs = pool.inputs[rows][:, [task.columns.index(name) for name in settings.task.columns]].astype(np.float64)
    inputs[:, np.isin(settings.task.columns, settings.at_home)] = np.nan
    arrays = {
        "inputs": inputs,
        "targets": pool.targets[rows],
        "splits": np.repeat(np.arange(len(own)), [len(some) for _, some, _ in own]),
        "patients": np.unique(rows if pool.patients is None else pool.patients[rows], return_inverse=True)[1],
    }
    left_out = {} if settings.partitioned else {**pool.left_out, SET_ASIDE: len(pool) - len(rows)}
    tensorfile.save(path, {key: torch.from_numpy(array) for key, array in arrays.items()}, {"left_out": left_out})


def load_cohort(path: Path, settings: Settings, name: str, site: Site) -> Cohort:
    rows, note = tensorfile.load(path)
    return Cohort(
        name,
        numeric=len(settings.task.numeric),
        lacks=tuple(dict.fromkeys([*site.lacks, *settings.at_home])),
        left_out=note["left_out"],
        smallest_cell=site.smallest_cell,
        exposed=settings.exposes_updates,
        **rows,
    )
