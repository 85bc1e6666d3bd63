"""Public image sets that a user downloads by hand, each read as it unpacks."""

from pathlib import Path

import numpy as np

from fedekd_app.config.site import Site
from fedekd_app.data.pool import Pool
from fedekd_app.data.sources import read_labelled
from fedekd_app.datasets.copies import near_copies
from fedekd_app.datasets.retinopathy import read_retinopathy
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

_DEPTH = 3


def read_collection(name: str, folder: Path, task: Task, cache: Path) -> Pool:
    return {"busi": _busi, "oct-dme": _oct, "diabetic-retinopathy": read_retinopathy}[name](folder, task, cache)


def _found(name: str, landmark: str, folder: Path) -> Path:
    paths = (path for depth in range(_DEPTH) for path in sorted(folder.glob("*/" * depth + landmark)))
    if (found := next(paths, None)) is None:
        raise DataError(
            f"{name} cannot be downloaded for you. Unpack its release, which holds {landmark}, under {folder}, "
            "or name its folder in data.dir"
        )
    return found


def _busi(folder: Path, task: Task, cache: Path) -> Pool:
    """It names no patients, and holds many frames of one lesion, so near copies stand in for them."""
    root = _found("busi", "Dataset_BUSI_with_GT", folder)
    pool = read_labelled(root, task, Site(ignore=("*_mask*",), patient=False), cache)
    return Pool(pool.inputs, pool.targets, pool.ids, near_copies(pool.inputs, 0.6))


def _oct(folder: Path, task: Task, cache: Path) -> Pool:
    """An image is named PATIENT_EYE_o_NUMBER. Its release's fundus photographs are left out."""
    labels = _found("oct-dme", "OCT.csv", folder)
    site = Site(image_column="Name", image_dir=labels.with_name("OCT"), patient=False, labels={"0": "no", "1": "yes"})
    pool = read_labelled(labels, task, site, cache)
    assert pool.ids
    return Pool(pool.inputs, pool.targets, pool.ids, np.array([name.partition("_")[0] for name in pool.ids]))
