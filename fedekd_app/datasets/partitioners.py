"""Sharing out by a Flower Datasets partitioner, which the user's `module:factory` makes."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import numpy as np

from fedekd_app.errors import DataError, FedeKDError, SettingsError
from fedekd_app.references import resolve

_ROW = "fedekd-row"


def assign_by_partitioner(
    reference: str, folder: Path | None, columns: Mapping[str, np.ndarray], sites: int, seed: int
) -> np.ndarray:
    """Each row's site, or -1 where the partitioner leaves it out."""
    try:
        pyarrow, datasets = import_module("pyarrow"), import_module("datasets")
    except ImportError:
        raise SettingsError(f"data.partition: {reference!r} needs Flower Datasets: install flwr-datasets") from None
    count = len(columns["label"])
    table = pyarrow.table({**columns, _ROW: np.arange(count)})

    def parts() -> list[list[int]]:
        partitioner = resolve(reference, folder)(sites, seed)
        # With no fingerprint given, one is made by pickling the table, which recent pyarrow releases break.
        partitioner.dataset = datasets.Dataset(table, fingerprint="fedekd")
        return [partitioner.load_partition(index)[:][_ROW] for index in range(partitioner.num_partitions)]

    try:
        first, again = parts(), parts()
    except FedeKDError:
        raise
    except Exception as error:  # whatever the user's partitioner raises
        raise DataError(f"data.partition: {reference}(sites, seed) failed: {type(error).__name__}: {error}") from error
    if len(first) != sites:
        raise DataError(f"data.partition: {reference} gives {len(first)} partitions for {sites} sites: set data.sites")
    if list(map(set, first)) != list(map(set, again)):
        raise DataError(f"data.partition: each site runs {reference} itself, and two runs differ: pass it the seed")
    owner = np.full(count, -1)
    for site, rows in enumerate(first):
        if (owner[rows] >= 0).any():
            raise DataError(f"data.partition: {reference} gives one sample to two sites")
        owner[rows] = site
    return owner
