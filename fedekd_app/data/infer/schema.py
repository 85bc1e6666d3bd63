"""From the sites' files to the task that they have in common, or from one site's to its mapping onto a given task."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.harmonization.alignment import align
from fedekd_app.data.infer.harmonization.conversions import (
    infer_header_units,
    infer_unit_columns,
    unit_in,
    with_factors,
)
from fedekd_app.data.infer.inputs import infer_inputs, infer_lacks, infer_own_columns, map_inputs
from fedekd_app.data.infer.profiles import Profile, lists_in
from fedekd_app.data.infer.row_groups import infer_patient, infer_patient_pattern
from fedekd_app.data.infer.source import Source
from fedekd_app.data.infer.survey import image_shape
from fedekd_app.data.infer.target import infer_kind, label_columns, map_classes, named_target
from fedekd_app.data.infer.time_to_event import follow_up, infer_survival, propose_horizons, take_time
from fedekd_app.data.infer.trial import Trial
from fedekd_app.data.text import column_key
from fedekd_app.data.validation.analytes import measured_in, stated_unit
from fedekd_app.data.validation.outliers import Distribution
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

_LISTS = "each item of these lists becomes a column"


def infer_task(
    sources: Sequence[Source], target: str | None, cache: Path, *, time: str | None = None, encoded: bool = False
) -> Trial:
    """Also gives each source the site keys that this task needs. With `encoded`, large images stay large."""
    task = Draft({"target": target} if target else {})
    if len({bool(source.images) for source in sources}) > 1:
        table = next(source for source in sources if not source.images).draft.values["data"]
        raise DataError(f"{table} names no images that can be found, and other sites have images: set its image-dir")
    if sources[0].images:
        _infer_image_labels(task, sources, follow_up(task, sources, target, time) or target)
    else:
        _infer_columns(task, sources, target, time)
    take_time(task.values.get("time"), sources)
    infer_survival(task, sources) if "time" in task.values else infer_kind(task, sources)
    for source in sources:
        _find_patients(source)
    if sources[0].images:
        shape = image_shape([image for source in sources for image in source.images], encoded=encoded)
        task.guess("image", shape, "channels, height and width; images are resized to this")
    else:
        infer_inputs(task, sources)
    return Trial(task, sources, cache, fixed=False)


def map_onto(task: Task, source: Source, cache: Path) -> Trial:
    if bool(task.image) != bool(source.images):
        raise DataError(f"the task is for {'images' if task.image else 'a table'}, and {source.site.data} is not")
    if source.sheet:
        _map_columns(task, source)
    map_classes(task, source)
    _find_patients(source)
    return Trial(Draft(task.model_dump()), [source], cache, fixed=True)


def _map_columns(task: Task, source: Source) -> None:
    by_class = [place for name in task.classes if (place := source.place_of(name)) is not None]
    single = not by_class or source.place_of(task.target_name) is not None
    lacking = {name.partition(": ")[0] for name in task.columns if source.place_of(name) is None}
    lists = [name for name in lists_in(task) if name in lacking]
    inputs = [name for name in task.columns if name.partition(": ")[0] not in lists]
    outcome = list(dict.fromkeys([*task.measures, task.target_name]))
    names = [*inputs, *lists, *outcome * single]
    align(source, [Profile.in_task(task, name) for name in names], outcome)
    source.reread()
    if held := [name for name in lists if source.place_of(name) is not None]:
        source.extend({"lists": held}, _LISTS)
    source.reread()
    spare = [
        own.name for own in source.profiles() if column_key(own.name) not in map(column_key, [*names, *task.classes])
    ]
    _take_proposals(source, set(map(column_key, [*inputs, *task.measures, *spare * bool(task.columns)])))
    assert source.sheet
    remedy = f"if this file has another name for it, give that with --set rename.NAME={task.target_name!r}"
    source.targets = [source.sheet.require(task.target_name, remedy)] if single else by_class
    source.taken += source.targets
    take_time(outcome[0] if outcome[1:] else None, [source])
    infer_unit_columns(source)
    infer_header_units(source, {name: task.units.get(name) or stated_unit(name) for name in names})
    map_inputs(task, source)
    source.taken += [place for name in (*task.columns, *lists) if (place := source.place_of(name)) is not None]
    if task.columns:
        infer_lacks(source, task.columns)
        infer_own_columns(source, source.free)
    if source.site.lacks:
        source.draft.remarks.append("Send lacks to the coordinator: the experiment must give this site the same.")


def _infer_image_labels(task: Draft, sources: Sequence[Source], target: str | None) -> None:
    for source in sources:
        source.targets = label_columns(task, source, target) if source.sheet else []
        source.taken += source.targets
    named = [(source, source.columns[source.targets[0]].name) for source in sources if len(source.targets) == 1]
    if named:
        shared = target or Counter(name for _, name in named).most_common(1)[0][0]
        task.guess("target", shared, "the column to predict; --target names another")
        for source, name in named:
            if column_key(name) != column_key(shared):
                source.extend({"rename": {name: shared}}, "this site's name for the target")


def _infer_columns(task: Draft, sources: Sequence[Source], target: str | None, time: str | None) -> None:
    """The task takes its names from the site whose headers are the most usual."""
    usage = Counter(column_key(profile.name) for source in sources for profile in source.profiles())

    def standing(source: Source) -> tuple[bool, int]:
        shared = sum(usage[column_key(profile.name)] - 1 for profile in source.profiles())
        return named_target(source, target) is not None, shared

    first = max(sources, key=standing)
    name = first.columns[label_columns(task, first, follow_up(task, [first, *sources], target, time) or target)[0]].name
    task.guess("target", name, "the column to predict; --target names another")
    wanted, tables = first.profiles(), list(map(_keys_at, sources))
    for source in sources:
        if source is not first:
            align(source, wanted, [name, task.values.get("time", name)], tables)
            source.reread()
            known = {column_key(own.name) for own in wanted}
            wanted += [own for own in source.profiles() if column_key(own.name) not in known]
    lists = {column_key(own.name) for source in sources for own in source.columns.values() if own.kind == "list"}
    for source in sources:
        held = _keys_at(source)
        listed = [own.name for own in wanted if column_key(own.name) in lists & held and own.name != name]
        if listed:
            source.extend({"lists": listed}, _LISTS)
        _take_proposals(source, held - lists)
        source.targets = label_columns(task, source, name)
        source.taken += source.targets
        infer_unit_columns(source)
        infer_header_units(source, {own.name: unit_in(own.name, own.description) for own in wanted})


def _keys_at(source: Source) -> set[str]:
    return {column_key(own.name) for own in source.profiles()}


def _take_proposals(source: Source, names: set[str]) -> None:
    """Without which the cells of these columns would be refused or misread."""
    for place, column in source.columns.items():
        profile = source.profile(place)
        if column_key(column.name) not in names or (profile.numbers and len(profile.numbers.values) < 3):
            continue  # words among two numbers are categories
        for proposal in column.proposals:
            guess = dict(proposal.guess)
            if "units" in guess:
                guess["units"] = {column.name: with_factors(column)}
            source.propose(proposal.key, proposal.text, guess, open=proposal.open)
    source.reread()


def _find_patients(source: Source) -> None:
    if source.sheet:
        infer_patient(source, source.sheet)
    infer_patient_pattern(source)


def add_dictionary(trial: Trial) -> None:
    """Each number's scale, unit and range. They travel to every site, so they are round figures and no patient's."""
    task, readings = trial.task, list(trial.readings.values())
    if "horizons" in task.values:  # again, now that every site's times are in one unit
        propose_horizons(task, [own.pool.targets[:, 0] for own in readings])
    for name in trial.shared_numbers:
        if not len(column := Distribution.pooled([own.numbers[name] for own in readings])):
            continue
        mean = float(np.average(column.values, weights=column.counts))
        deviation = float(f"{np.average(np.square(column.values - mean), weights=column.counts) ** 0.5:.2g}") or 1.0
        known = measured_in(name, column.median)
        entries = {
            "scale": (round(mean, 1 - int(np.floor(np.log10(deviation)))), deviation),
            "units": known[1] if known else stated_unit(name),
            "range": _plausible(column, known[0].limits(known[1]) if known else None),
        }
        for key, entry in entries.items():
            task.values.setdefault(key, {})[name] = entry
    trial.hold_to_the_task()


def _plausible(column: Distribution, limits: tuple[float, float] | None) -> tuple[float, float]:
    least, most = column.values[[0, -1]].tolist()
    if limits and limits[0] <= least and most <= limits[1]:
        return _rounded(limits[0], -1, 2), _rounded(limits[1], 1, 2)
    width = column.width or abs(most) or 1.0
    skewed = most - column.median > 2 * (column.median - least)
    low = _rounded(least - width, -1, 1)
    return (max(low, 0) if least >= 0 else low), _rounded(most + width * (4 if skewed else 1), 1, 1)


def _rounded(number: float, direction: int, digits: int) -> float:
    """Up or down, to so many significant digits."""
    step = 10 ** (np.floor(np.log10(abs(number) or 1)) + 1 - digits)
    return float(f"{direction * np.ceil(round(direction * number / step, 6)) * step + 0:.12g}")
