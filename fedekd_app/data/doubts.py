"""What could make a site's scores mislead, once its samples are split. It is logged at the site, and stays there."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pandas as pd

from fedekd_app.config.sections import Task
from fedekd_app.data.partition import divided_patients
from fedekd_app.data.pool import SPLITS, Pool, Selection, in_chunks

_SHOWN = 5
_LEAST_SHARE = 0.08  # of the samples, in a split that should have a fifth
_GRID = 4
_ALIKE = 0.05  # of an image's own contrast: saving it again or resizing it changes less

log = logging.getLogger("fedekd.site")


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Hold back the site's warnings, for a command to show in its own way."""
    found: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and record.getMessage() not in found:
            found.append(record.getMessage())
        return record.levelno != logging.WARNING

    log.addFilter(collect)
    try:
        yield found
    finally:
        log.removeFilter(collect)


def warn_of_doubts(task: Task, selections: Mapping[str, Selection]) -> None:
    pool, train, _ = selections["train"]
    if len(train):
        for doubt in (*_leaks(selections), *_duplicates(selections), *_gaps(task, pool, train)):
            log.warning("%s", doubt)


def _leaks(selections: Mapping[str, Selection]) -> Iterator[str]:
    pool = selections["train"][0]
    parts = {name: rows for name, (source, rows, _) in selections.items() if source is pool and name in SPLITS}
    rows = np.concatenate(list(parts.values()))
    splits = np.repeat(np.arange(len(parts)), list(map(len, parts.values())))
    for advice, keys in pool.possible_patients.items():
        known = keys[rows] != ""
        if divided := divided_patients(keys[rows][known], splits[known]):
            leak = f"{len(divided)} possible patient(s), such as {divided[0]!r}, span two splits"
            yield f"{leak}, which would flatter the scores: {advice}"
    if pool.patients is not None and pool.splits is None:
        for name, own in parts.items():
            if len(own) < _LEAST_SHARE * len(rows):
                yield f"a few patients have most of the samples, so the {name} split has only {len(own)} of {len(rows)}"


def _fingerprints(pool: Pool, rows: np.ndarray) -> np.ndarray:
    if pool.inputs.ndim == 2:
        return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(pool.inputs, copy=False), index=False).iloc[rows])
    return np.frombuffer(b"".join(hashlib.sha256(image.data).digest()[:8] for image in _images(pool, rows)), np.uint64)


def _images(pool: Pool, rows: np.ndarray) -> Iterator[np.ndarray]:
    return (image for chunk in in_chunks(pool.inputs, rows) for image in chunk)


def _name(selections: Mapping[str, Selection], split: str, row: int) -> str:
    pool = selections[split][0]
    return f"{'row ' if pool.inputs.ndim == 2 else ''}{pool.ids[row] if pool.ids else row} ({split})"


def _duplicates(selections: Mapping[str, Selection]) -> Iterator[str]:
    samples = pd.concat(pd.DataFrame({"split": name, "row": rows}) for name, (_, rows, _) in selections.items())
    samples["print"] = np.uint64(0)
    for pool in {id(pool): pool for pool, _, _ in selections.values()}.values():
        own = samples["split"].isin([name for name, selection in selections.items() if selection[0] is pool])
        samples.loc[own, "print"] = _fingerprints(pool, samples["row"][own].to_numpy())
    copies = samples[samples["print"].duplicated(keep=False)]
    across = copies.groupby("print")["split"].transform("nunique") > 1
    pool = selections["train"][0]
    labelled = copies[copies["split"].isin([name for name in SPLITS if selections[name][0] is pool])]
    kinds = {"across splits, which flatters the scores": copies[across], "within a split": copies[~across]}
    if pool.inputs.ndim > 2 and pool.targets.ndim == 1:
        labels = labelled.assign(label=pool.targets[labelled["row"].to_numpy()]).groupby("print")["label"]
        kinds["whose labels differ"] = labelled[labels.transform("nunique") > 1]
    for where, found in kinds.items():
        if len(found):
            groups = (found[found["print"] == key] for key in found["print"].unique()[:_SHOWN])
            shown = "; ".join(
                " = ".join(_name(selections, split, row) for split, row, _ in group[:3].to_numpy()) for group in groups
            )
            yield f"{found['print'].nunique()} duplicate(s) {where}: {shown}"
    if pool.inputs.ndim > 2 and (pairs := list(_near_duplicates(selections))):
        shown = "; ".join(pairs[:_SHOWN])
        yield f"{len(pairs)} image(s) are near copies of a training image, which flatters the scores: {shown}"


def _near_duplicates(selections: Mapping[str, Selection]) -> Iterator[str]:
    """A copy that was saved again. Thumbnails find each held-out image's one candidate without trying every pair."""
    from scipy.spatial import KDTree

    def thumbnails(pool: Pool, rows: np.ndarray) -> np.ndarray:
        height, width = (np.unique(np.arange(_GRID) * side // _GRID) for side in pool.inputs.shape[1:3])
        sums = (np.add.reduceat(image, height, 0, np.int32).sum(2) for image in _images(pool, rows))
        return np.array([np.add.reduceat(strips, width, 1).ravel() for strips in sums])

    pool, train, _ = selections["train"]
    known, first = np.unique(thumbnails(pool, train), axis=0, return_index=True)
    tree, reach = KDTree(known), 4 * pool.inputs[0].size / _GRID**2
    for split in SPLITS[1:]:
        other, rows, _ = selections[split]
        nearest = tree.query(thumbnails(other, rows), distance_upper_bound=reach)[1] if len(rows) else rows
        for row, match in zip(rows[nearest < len(known)], train[first[nearest[nearest < len(known)]]], strict=True):
            image = other.inputs[row].astype(np.float32)
            if 0 < np.sqrt(np.square(image - pool.inputs[match]).mean()) < _ALIKE * image.std((0, 1)).mean():
                yield f"{_name(selections, split, row)} ≈ {_name(selections, 'train', match)}"


def _gaps(task: Task, pool: Pool, train: np.ndarray) -> Iterator[str]:
    targets = pool.targets[train]
    seen = np.flatnonzero((targets == 1).any(0)) if targets.ndim == 2 else np.unique(targets)
    if lacking := [name for index, name in enumerate(task.classes) if index not in seen]:
        yield f"no training sample of {', '.join(lacking)}"
    if empty := [name for place, name in enumerate(task.columns) if np.isnan(pool.inputs[train, place]).all()]:
        yield f"no training row has a value for {', '.join(empty)}"
