"""A site's samples, with every question and warning about them. This needs no torch, so a command is quick with it."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedekd_app.config.notation import printable
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import SPLITS, Selection
from fedekd_app.data.questions import Question, collected_questions, collected_warnings, refuse, unanswered
from fedekd_app.data.splits.splitters import folded_rows
from fedekd_app.datasets import selection
from fedekd_app.errors import DataError
from fedekd_app.evaluation.intervals import FEWEST_FOR_INTERVAL
from fedekd_app.tasks.task import MAX_ALL_CATEGORIES, MAX_CATEGORIES, Columns

_LEAST_SHARE = 0.08  # of the samples, in a split that should have a fifth

log = logging.getLogger("fedekd.site")


def read_samples(
    settings: Settings, name: str, site: Site, cache: Path, *, strict: bool = True, own: Columns | None = None
) -> tuple[dict[str, Selection], int]:
    """With `strict`, a question that the site's settings do not answer is a refusal. Otherwise it is a warning.

    The samples have the site's own columns: as in `own`, where those are known already.
    """
    settings = settings.with_columns(own_columns_of(settings, site) if own is None else own)
    if strict:
        _check_width(settings.task.categorical)
    with collected_questions() as questions:
        selections, moved = selection.select(settings, name, site, cache)
    if not settings.data.name:  # a benchmark's user can change nothing about it
        from fedekd_app.data.validation import validate_samples

        reading, pool = settings.source or site, selections["train"][0]
        rows = np.sort(np.concatenate([selections[split][1] for split in SPLITS if split in selections]))
        questions += validate_samples(settings.task, reading, pool, rows)
        if strict:
            refuse(unanswered(questions, reading))
        for question in unanswered(questions, reading):
            log.warning("%s", printable(question.text))
    for gap in _gaps(settings, site, selections):
        log.warning("%s", gap)
    pool, tested, _ = selections["test"]
    tested = folded_rows(selections) if settings.cross_validation else tested
    if len(tested if pool.patients is None else set(pool.patients[tested])) < FEWEST_FOR_INTERVAL:
        log.warning("with fewer than %d test samples or patients, this site's Δ gets no interval", FEWEST_FOR_INTERVAL)
    return selections, moved


def _check_width(categorical: Mapping[str, Sequence[str]]) -> None:
    sizes = Counter({column: len(categories) for column, categories in categorical.items()})
    for column, size in sizes.most_common(1):
        if size > MAX_CATEGORIES:
            raise DataError(
                f"column {column!r} has {size:,} categories, over the limit of {MAX_CATEGORIES}: "
                "group them with the site's values, or take the column out of the task"
            )
    if sizes.total() > MAX_ALL_CATEGORIES:
        most = ", ".join(f"{column!r} ({size})" for column, size in sizes.most_common(3))
        raise DataError(
            f"the columns have {sizes.total():,} categories in all, over the limit of {MAX_ALL_CATEGORIES:,}, and "
            f"{most} have the most: group categories with the site's values, or take columns out of the task"
        )


def own_columns_of(settings: Settings, site: Site, fixed: Columns | None = None) -> Columns:
    if not (site.own_columns and site.data):
        return {}
    from fedekd_app.data.sources import check_kind
    from fedekd_app.data.tables.own_columns import own_columns

    check_kind(site.data, settings.task)
    return own_columns(settings.task, site, fixed)


def compare_sites(settings: Settings, cache: Path) -> None:
    """Only a simulation sees every site's file. Across machines, the task's units and ranges stand in for this."""
    from fedekd_app.data.sources import read_labelled
    from fedekd_app.data.validation import distributions
    from fedekd_app.data.validation.dictionary import between_sites

    task, files = settings.task, {name: site.data for name, site in settings.sites.items() if site.data}
    if len(files) < 2 or not (task.numeric or task.measures):
        return
    with collected_warnings():  # they have been shown
        numbers = {
            name: distributions(task, read_labelled(file, task, settings.sites[name], cache))
            for name, file in files.items()
        }
    found: dict[str, list[Question]] = {}
    for column in next(iter(numbers.values())):
        for name, question in between_sites(column, {name: own[column] for name, own in numbers.items()}):
            found.setdefault(name, []).append(question)
    for name, questions in found.items():
        refuse(unanswered(questions, settings.sites[name]), f"site {name}: ")


def _gaps(settings: Settings, site: Site, selections: Mapping[str, Selection]) -> Iterator[str]:
    """What makes a result weaker, and its interval wider, but not wrong."""
    task, (pool, train, _) = settings.task, selections["train"]
    sizes = {split: len(rows) for split, (_, rows, _) in selections.items() if split in SPLITS}
    if pool.patients is not None and pool.splits is None and not settings.shared_test_set:
        for split in (split for split, size in sizes.items() if size < _LEAST_SHARE * sum(sizes.values())):
            share = f"{sizes[split]} of {sum(sizes.values())}"
            yield f"a few patients have most of the samples, so the {split} split has only {share}"
    if not len(train):
        return
    yield from task.gaps(pool.targets[train])
    empty = [name for place, name in enumerate(task.columns) if np.isnan(pool.inputs[train, place]).all()]
    if empty := [name for name in empty if name not in site.lacks]:
        remedy = ". A column of the task that the site never records goes in its lacks" * bool(site.data)
        yield f"no training row has a value for {', '.join(empty)}{remedy}"
