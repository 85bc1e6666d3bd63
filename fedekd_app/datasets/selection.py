"""From settings to one site's data: its share of a partitioned data set, or its own files."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedekd_app.config.sections import Data
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import SPLITS, TEST, TRAIN, VALIDATION, Pool, Selection
from fedekd_app.data.splits import partition
from fedekd_app.data.splits.splitters import SIXTY_TWENTY_TWENTY, Splitter, splitter
from fedekd_app.datasets.shares import SPARE, TESTED, share_out
from fedekd_app.datasets.stress import stressed
from fedekd_app.errors import DataError
from fedekd_app.seeds import derive

if TYPE_CHECKING:
    from fedekd_app.data.site_data import SiteData

_MOST_SPARE_FOR_TUNING = 3000
#: Under ε: a training row that stays out of the noisy sum.
_UNSUMMED = len(SPLITS)

log = logging.getLogger("fedekd.site")


def prepare(settings: Settings, name: str, site: Site, cache: Path) -> "SiteData":
    from fedekd_app.data.site_data import SiteData  # which brings torch, and `select` needs none

    return SiteData.assemble(name, settings.task, *select(settings, name, site, cache))


def select(settings: Settings, name: str, site: Site, cache: Path) -> tuple[dict[str, Selection], int]:
    """The site's rows by split, and how many samples were moved between a partition's sites."""
    rng = np.random.default_rng(derive(settings.seed, name, "splits"))
    assign = splitter(settings, name, "splits", rng)
    if settings.partitioned:
        selections, moved = _share(settings, name, cache, assign, rng)
    else:
        selections, moved = _own_data(settings, name, site, cache, assign), 0
    return stressed(selections, settings, name, cache, rng), moved


def _select(pool: Pool, rows: np.ndarray, splits: np.ndarray, data: Data, assign: Splitter) -> dict[str, Selection]:
    """A training row's weight, where there are any, is 1 if it is in the noisy sum and otherwise 0."""
    if data.test == "validation" and (splits >= TEST).any():
        # Tuning: set the test samples aside unseen, and split the rest afresh.
        rows = rows[splits < TEST]
        splits = assign(pool, rows, SIXTY_TWENTY_TWENTY)
    selections: dict[str, Selection] = {name: (pool, rows[splits == index], None) for index, name in enumerate(SPLITS)}
    if _UNSUMMED in splits:
        training = np.isin(splits, (TRAIN, _UNSUMMED))
        selections["train"] = (pool, rows[training], (splits[training] == TRAIN).astype(float))
    return selections


def _own_data(settings: Settings, name: str, site: Site, cache: Path, assign: Splitter) -> dict[str, Selection]:
    from fedekd_app.data.sources import read_labelled, read_unlabelled

    if site.data is None:
        raise DataError(f"sites.{name}.data: say where this site's files are")
    pool = read_labelled(site.data, settings.task, site, cache)
    if pool.patients is not None:
        log.info(
            "%s has %d samples of %d patients, by %s", name, len(pool), len(set(pool.patients)), pool.patients_from
        )
    rows = np.arange(len(pool))
    selections = _select(pool, rows, _splits(settings, pool, rows, SIXTY_TWENTY_TWENTY, assign), settings.data, assign)
    if site.unlabelled:
        extra = read_unlabelled(site.unlabelled, settings.task, site, cache)
        selections["unlabelled"] = (extra, np.arange(len(extra)), None)
    return selections


def _splits(settings: Settings, pool: Pool, rows: np.ndarray, pattern: list[int], assign: Splitter) -> np.ndarray:
    """Keep the source's own splits, and take any that these rows lack from their training samples."""
    if pool.splits is None:
        return assign(pool, rows, pattern)
    if divided := partition.divided_patients(pool.patients, pool.splits):
        raise DataError(
            f"{len(divided)} patient(s) appear in more than one split, such as {', '.join(divided[:5])}, going by "
            f"{pool.patients_from}. Correct the splits; or, if these are no patients, set the site's patient = false"
        )
    splits: np.ndarray = pool.splits[rows]
    lacking = [split for split in (VALIDATION, TEST) if split in pattern and split not in splits]
    training = np.flatnonzero(splits == TRAIN)
    if settings.privacy.epsilon and TEST in pattern:
        if pool.numbered_folds:
            raise DataError(
                "under privacy.epsilon the split column must say train, validation or test: with numbered folds, "
                "one patient's number could decide which fold is the last"
            )
        # One patient can be the source's whole test split. So the fifth that would stand in for it is never summed.
        second, third = VALIDATION if VALIDATION in lacking else TRAIN, TEST if TEST in lacking else _UNSUMMED
        splits[training] = assign(pool, rows[training], [TRAIN, second, third, TRAIN, TRAIN])
    elif lacking and len(training):
        splits[training] = assign(pool, rows[training], [TRAIN, *lacking, TRAIN, TRAIN])
    return splits


def _share(
    settings: Settings, name: str, cache: Path, assign: Splitter, rng: np.random.Generator
) -> tuple[dict[str, Selection], int]:
    data, names = settings.data, settings.site_names
    partitioned = share_out(settings, cache)
    pool, index = partitioned.pools["train"], names.index(name)
    rows = np.flatnonzero(partitioned.owner == index)
    left_out = np.flatnonzero(partitioned.owner == SPARE)
    spare = np.random.default_rng(derive(settings.seed, "spare")).permutation(left_out)
    mix = np.bincount(
        partitioned.strata["train"][rows], minlength=max(map(np.max, partitioned.strata.values())) + 1
    ) / len(rows)

    def weighted(split: str, candidates: np.ndarray) -> Selection:
        """Samples that all sites share, weighted to this site's mix."""
        strata = partitioned.strata[split][candidates]
        weights = mix[strata] / np.bincount(strata)[strata]
        return partitioned.pools[split], candidates[weights > 0], weights[weights > 0]

    shared: Selection | None = None
    if data.test == "official" and data.name:
        if "test" not in partitioned.pools:
            raise DataError(f'data.test: {data.name} has no official test set; use "split" or "shared"')
        shared = weighted("test", np.arange(len(partitioned.pools["test"])))
    elif data.test in ("official", "shared"):
        shared = weighted("train", np.flatnonzero(partitioned.owner == TESTED))
    elif data.test == "validation" and "validation" in partitioned.pools:
        shared = weighted("validation", np.arange(len(partitioned.pools["validation"])))
    elif data.test == "validation" and "test" in partitioned.pools and len(spare) >= _MOST_SPARE_FOR_TUNING:
        shared, spare = weighted("train", np.sort(spare[-_MOST_SPARE_FOR_TUNING:])), spare[:-_MOST_SPARE_FOR_TUNING]

    pattern = [TRAIN, VALIDATION, TRAIN, TRAIN] if shared else SIXTY_TWENTY_TWENTY
    selections = _select(pool, rows, _splits(settings, pool, rows, pattern, assign), data, assign)
    if shared:
        selections["test"] = shared
    if data.unlabelled:
        own = spare[index :: len(names)]
        likelihood = mix[partitioned.strata["train"][own]]
        if np.count_nonzero(likelihood) < data.unlabelled:
            raise DataError(f"data.unlabelled: too few spare samples for {name}; lower it, or lower data.samples")
        drawn = rng.choice(own, data.unlabelled, replace=False, p=likelihood / likelihood.sum())
        selections["unlabelled"] = (pool, np.sort(drawn), None)
    return selections, partitioned.moved
