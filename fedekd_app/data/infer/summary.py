"""Each column as it was read, for a person to look over."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedekd_app.data.infer.trial import Reading, Trial
from fedekd_app.tasks.task import Task

_MOST_SHOWN = 8


def summary(trial: Trial) -> Iterator[str]:
    task, width = trial.agreed, max(map(len, trial.readings))
    columns = [(task, name, trial.sources) for name in dict.fromkeys((task.target_name, *task.measures, *task.columns))]
    columns += [(trial.readings[own.name].task, name, [own]) for own in trial.sources for name in own.site.own_columns]
    for task, name, sources in columns:
        yield f"{name}: {_kind(task, name)}" + ", for this site alone" * (name in sources[0].site.own_columns)
        for source in sources:
            if name in source.site.lacks:
                yield f"  {source.name:{width}}  lacks it"
                continue
            place = source.place_of(name)
            own = source.sheet.header[place] if source.sheet and place is not None else name
            remarks = [f"from {own!r}"] * (own != name) + (source.columns[place].remarks if place is not None else [])
            yield f"  {source.name:{width}}  " + "; ".join([*_read(name, trial.readings[source.name]), *remarks])


def _kind(task: Task, name: str) -> str:
    unit = f", in {task.units[name]}" if task.units.get(name) else ""
    if name != task.target_name:
        return "category" if name in task.categorical else f"number{unit}"
    two = task.coarse.exclusive and len(task.classes) == 2
    return f"the outcome, for {task.kind}{unit}" + (f"; the class to find is {task.classes[1]!r}" if two else "")


def _read(name: str, reading: Reading) -> Iterator[str]:
    task, pool = reading.task, reading.pool
    if name in reading.numbers:
        column = reading.numbers[name]
        known = len(column)
        yield f"{column}, median {column.median:.6g}" if known else "no value"
    elif name in task.categorical:
        codes = pool.inputs[:, task.columns.index(name)]
        known = len(codes := codes[~np.isnan(codes)].astype(int))
        yield _counted(task.categorical[name], np.bincount(codes)) or "no value"
    else:
        yield _counted(task.classes, np.array(task.counts(pool.targets)))
        return
    share = 1 - known / len(pool)
    yield f"{'under 1%' if 0 < share < 0.01 else format(share, '.0%')} missing"


def _counted(names: Sequence[str], counts: np.ndarray) -> str:
    found = [f"{name} ({count:,})" for name, count in zip(names, counts.tolist(), strict=False) if count]
    return ", ".join(found[:_MOST_SHOWN]) + f" and {len(found) - _MOST_SHOWN} more" * (len(found) > _MOST_SHOWN)
