"""What could make a site's scores mislead, as questions. They are asked at the site, and stay there."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedekd_app.config.site import Site
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import Question, unanswered
from fedekd_app.data.tables.rows import narrowed
from fedekd_app.data.validation.dictionary import outside_the_task
from fedekd_app.data.validation.duplicates import copied_images, repeated_ids, repeated_rows
from fedekd_app.data.validation.leakage import copies_of_the_outcome
from fedekd_app.data.validation.outliers import Distribution, odd_values
from fedekd_app.tasks.task import Task


def distributions(task: Task, pool: Pool) -> dict[str, Distribution]:
    """Of each numeric input, and of a regression's target."""
    numbers = {name: pool.inputs[:, place] for place, name in enumerate(task.numeric)}
    numbers |= dict(zip(task.measures, pool.targets.reshape(len(pool), -1).T, strict=False))
    return {name: Distribution.of(column) for name, column in numbers.items()}


def validate_samples(task: Task, site: Site, pool: Pool, rows: np.ndarray) -> Iterator[Question]:
    """`rows` are the site's share of the pool. A table is judged whole, since that costs little."""
    if site.lacks:
        held = task.without(site.lacks)
        task, pool = held, replace(pool, inputs=narrowed(task, held, pool.inputs))
    for name, column in distributions(task, pool).items():
        odd = list(odd_values(name, column))
        if name not in (*task.numeric, *task.coarse.measures):  # early events and late censorings are two clusters
            odd = [question for question in odd if "units" not in question.guess and "outliers" not in question.key]
        yield from unanswered(odd, site) or _outside_too(task, name, column, odd)
    yield from repeated_ids(pool)
    if task.image:
        yield from copied_images(site, pool, rows)
    else:
        yield from repeated_rows(task, site, pool)
        yield from copies_of_the_outcome(task.coarse, pool.inputs, task.coarsened(pool.targets))


def _outside_too(task: Task, name: str, column: Distribution, confirmed: list[Question]) -> Iterator[Question]:
    """Values that the site has said are real are not asked about a second time."""
    if not any("units" in question.guess for question in confirmed):
        real = [float(text) for question in confirmed for text in question.guess["missing"][name]]
        yield from outside_the_task(task, name, column[~np.isin(column.values, real)] if real else column)
