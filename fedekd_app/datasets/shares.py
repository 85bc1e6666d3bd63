"""A benchmark or the user's [source], shared out among simulated sites. Every site works this out alike."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedekd_app.config.loading import data_dir
from fedekd_app.config.settings import Settings
from fedekd_app.data.cache import stamps
from fedekd_app.data.pool import TEST, Pool
from fedekd_app.data.scaling import encode_rows, fit_scaling
from fedekd_app.data.splits import partition
from fedekd_app.datasets.benchmarks import load_benchmark
from fedekd_app.datasets.partitioners import assign_by_partitioner
from fedekd_app.errors import DataError
from fedekd_app.seeds import derive
from fedekd_app.tasks.task import Task

SPARE, TESTED = -1, -2
_SHARED_TEST = 0.3
_STYLE_BINS = 10
_COARSE_SIDE = 16
_SHOWN = 8

log = logging.getLogger("fedekd.site")
Pools = dict[str, Pool]


@dataclass(frozen=True)
class Partitioned:
    pools: Pools
    #: For each pool, the kind of each sample, as far as sites differ. Shared test samples are weighted by it.
    strata: dict[str, np.ndarray]
    #: Each training sample's site, or SPARE where it is left out, or TESTED.
    owner: np.ndarray
    moved: int


class Scheme(NamedTuple):
    strata: dict[str, np.ndarray]
    #: From one row of each patient, to each one's site and how many were moved to give every site its minimum.
    assign: Callable[[np.ndarray], tuple[np.ndarray, int]]


def share_out(settings: Settings, cache: Path) -> Partitioned:
    """Remembered, since one process serves many sites, and a study's methods share their partition."""
    decisive = {"seed": True, "task": True, "data": True, "source": True, "sites": True, "model": True}
    files = stamps([settings.source.data]) if settings.source and settings.source.data else None
    # No method changes a partition, and this one refuses no model.
    kept = settings.model_dump(mode="json", include=decisive) | {"method": "local"}
    return _share_out(json.dumps(kept), repr(files), cache)


@lru_cache(maxsize=2)
def _share_out(settings_json: str, _stamps: str, cache: Path) -> Partitioned:
    settings = Settings.model_validate_json(settings_json)
    data, pools = settings.data, _read(settings, cache)
    train, rng = pools["train"], np.random.default_rng(derive(settings.seed, "partition"))
    scheme = _scheme(settings, pools, rng)
    _, first, unit, sizes = np.unique(partition.unit_of(len(train), train.patients), True, True, True)
    chosen, owner = rng.permutation(len(first)), np.full(len(first), SPARE)
    owner[_tested(settings, train, first, chosen)] = TESTED
    chosen = chosen[owner[chosen] != TESTED]
    chosen = chosen[sizes[chosen].cumsum() <= (data.samples or len(train))]
    partition.require_enough(len(chosen), len(settings.site_names), data.min_samples)
    owner[chosen], moved = scheme.assign(first[chosen])
    for index, name in enumerate(settings.site_names):
        if (count := int((owner == index).sum())) < data.min_samples:
            raise DataError(f"data.partition leaves {name} {count} samples (or patients), fewer than data.min-samples")
    if settings.source and data.column not in (*settings.source.groups, *settings.task.groups):
        kept = {name: values for name, values in train.groups.items() if name != data.column}
        pools = {"train": replace(train, groups=kept)}
    return Partitioned(pools, scheme.strata, owner[unit], moved)


def _read(settings: Settings, cache: Path) -> Pools:
    data, source = settings.data, settings.source
    if data.name:
        return load_benchmark(data.name, settings.task, data.dir or data_dir(), cache)
    from fedekd_app.data.sources import read_labelled

    assert source and source.data
    columns = tuple(dict.fromkeys(filter(None, [*source.groups, data.column])))
    return {"train": read_labelled(source.data, settings.task, source.model_copy(update={"groups": columns}), cache)}


def _tested(settings: Settings, train: Pool, first: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """The patients that no site gets, since all are tested on them."""
    declared = np.flatnonzero(train.splits[first] == TEST) if train.splits is not None else shuffled[:0]
    if settings.data.test == "shared":
        if len(declared):
            raise DataError('data.test: the source names its own test samples, so use "official" or "split"')
        return shuffled[: round(_SHARED_TEST * len(shuffled))]
    if settings.data.test == "official" and settings.source and not len(declared):
        raise DataError('data.test: the source names no test samples, so use "shared" or "split"')
    return declared if settings.data.test == "official" else shuffled[:0]


def _scheme(settings: Settings, pools: Pools, rng: np.random.Generator) -> Scheme:
    data, sites, train = settings.data, len(settings.site_names), pools["train"]
    targets = {split: settings.task.coarsened(pool.targets) for split, pool in pools.items()}
    labels = {split: partition.label_strata(own, targets["train"]) for split, own in targets.items()}

    def dirichlet(over: np.ndarray, alpha: float | None) -> Callable[[np.ndarray], tuple[np.ndarray, int]]:
        return lambda rows: partition.assign_sites(over[rows], sites, alpha, data.min_samples, rng)

    def by_partitioner(rows: np.ndarray) -> tuple[np.ndarray, int]:
        columns = {name: values[rows] for name, values in {**train.groups, "label": labels["train"]}.items()}
        seed = derive(settings.seed, "partitioner") % 2**32
        return assign_by_partitioner(data.partition, settings.code_dir, columns, sites, seed), 0

    match data.partition:
        case "label" | "iid":
            return Scheme(labels, dirichlet(labels["train"], data.alpha if data.partition == "label" else None))
        case "quantity":
            return Scheme(labels, dirichlet(np.zeros(len(train)), data.alpha))
        case "covariate":
            inputs = [pool.inputs for pool in pools.values()] if data.name else _vectors(settings.task, pools)
            clusters = partition.cluster_strata(inputs, derive(settings.seed, "clusters"))
            return Scheme(dict(zip(pools, clusters, strict=True)), dirichlet(clusters[0], data.alpha))
        case "inputs":
            return _by_inputs(settings, pools, labels, rng)
        case "column":
            return _by_column(settings, train)
    return Scheme(labels, by_partitioner)


def _vectors(task: Task, pools: Pools) -> list[np.ndarray]:
    """A table's rows as a model gets them, or a coarse grid of each image's pixels."""
    if task.image:
        step = math.ceil(max(task.image[1:]) / _COARSE_SIDE)
        return [np.reshape(pool.inputs[:, ::step, ::step], (len(pool), -1)) for pool in pools.values()]
    train = pools["train"]
    scaling = fit_scaling(task, train.inputs, train.targets, np.arange(len(train)))
    return [encode_rows(task, scaling, pool.inputs, np.arange(len(pool))) for pool in pools.values()]


def _by_inputs(settings: Settings, pools: Pools, labels: dict[str, np.ndarray], rng: np.random.Generator) -> Scheme:
    """Covariate shift alone: sites have the same size and label mix, and α blurs the line between their inputs."""
    scores = partition.style_scores(_vectors(settings.task, pools), labels["train"])
    edges = np.quantile(scores[0], np.linspace(0, 1, _STYLE_BINS + 1)[1:-1])
    strata = {
        split: labels[split] * _STYLE_BINS + np.searchsorted(edges, own)
        for split, own in zip(pools, scores, strict=True)
    }

    def assign(rows: np.ndarray) -> tuple[np.ndarray, int]:
        blurred = scores[0][rows] + settings.data.alpha * rng.standard_normal(len(rows))
        return partition.assign_by_rank(blurred, labels["train"][rows], len(settings.site_names)), 0

    return Scheme(strata, assign)


def _by_column(settings: Settings, train: Pool) -> Scheme:
    """A named site gets the value that is its name. Otherwise each value goes whole to the site that has least."""
    column, names = str(settings.data.column), settings.site_names
    values, strata, counts = np.unique(_patients_values(train, column), return_inverse=True, return_counts=True)
    if "" in values:
        raise DataError(f"data.column: {counts[0]} sample(s) have no {column!r}, so they belong to no site")
    listed = ", ".join(map(repr, values[:_SHOWN].tolist())) + ", …" * (len(values) > _SHOWN)
    site_of = np.full(len(values), SPARE)
    if settings.sites:
        for index, name in enumerate(names):
            if not (own := np.char.lower(values) == name.lower()).any():
                raise DataError(f"sites.{name}: a site is named after its value of {column!r}, which has {listed}")
            site_of[own] = index
        if left := counts[site_of == SPARE].sum():
            log.warning("%d sample(s) are left out, since no site is named after their %r", left, column)
    elif len(values) < len(names):
        raise DataError(f"data.sites is {len(names)}, but {column!r} has only {len(values)} value(s): {listed}")
    else:
        sizes = np.zeros(len(names))
        for value in np.argsort(-counts, kind="stable"):
            site_of[value] = sizes.argmin()
            sizes[site_of[value]] += counts[value]
    return Scheme({"train": strata}, lambda rows: (site_of[strata[rows]], 0))


def _patients_values(train: Pool, column: str) -> np.ndarray:
    """A patient who was seen at two hospitals stays whole, at the first."""
    values = train.groups[column].astype(str)
    if divided := partition.divided_patients(train.patients, values):
        log.warning("%d patient(s) have more than one %r, and each goes by their first row's", len(divided), column)
    _, first, unit = np.unique(partition.unit_of(len(train), train.patients), True, True)
    return np.asarray(values[first][unit])
