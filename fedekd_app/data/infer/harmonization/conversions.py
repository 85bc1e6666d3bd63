"""A site's `units`: the factors for units that its cells state, and one conversion on top of another."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedekd_app.data.infer.source import Source
from fedekd_app.data.tables.columns import Column
from fedekd_app.data.tables.quantities import measurement
from fedekd_app.data.text import folded, words
from fedekd_app.data.validation.analytes import Conversion, measured_in, nearest_factor, quantity_named, stated_unit

_SIZES = (
    {
        "y|yrs?|years?": 365.25,
        "m|mos?|mths?|months?": 30.4375,
        "w|wks?|weeks?": 7,
        "d|days?": 1,
        "h|hrs?|hours?": 1 / 24,
        "mins?|minutes?": 1 / 1440,
    },
    {"kgs?": 1, "g": 1e-3, "mg": 1e-6, "mcg|ug": 1e-9, "ng": 1e-12, "pg": 1e-15, "lbs?": 0.45359237},
    {"m": 100, "cm": 1, "mm": 0.1, "in|inch(es)?": 2.54},
    {"l": 1, "dl": 0.1, "ml": 1e-3, "ul": 1e-6},
    {"mol": 1, "mmol": 1e-3, "umol": 1e-6, "nmol": 1e-9, "pmol": 1e-12},
)
_UNIT_COLUMN = re.compile(r"(.*?) ?\b(units?|uom|einheit|unita|unidad)")


def between(name: str, unit: str, to: str) -> Conversion | None:
    """For units as people write them."""
    if direct := _of_one_kind(unit, to):
        return direct
    if quantity := quantity_named(name):  # which knows its molar mass
        ours, theirs = (
            [step.then(quantity.conversion(own)) for own in quantity.units if (step := _of_one_kind(text, own))]
            for text in (unit, to)
        )
        if ours and theirs:
            return ours[0].then(theirs[0].inverse)
    return None


def _of_one_kind(unit: str, to: str) -> Conversion | None:
    """As pounds and kilograms are, or mg/dL and g/L."""
    unit, to = (folded(text).replace("μ", "u").strip("° ") for text in (unit, to))
    if unit == to:
        return Conversion(1)
    if unit.count("/") == to.count("/") == 1:
        amount, per = map(_of_one_kind, unit.split("/"), to.split("/"))
        return amount.then(per.inverse) if amount and per else None
    for family in _SIZES:
        sizes = [size for text in (unit, to) for pattern, size in family.items() if re.fullmatch(pattern, text)]
        if len(sizes) == 2:
            return Conversion(sizes[0] / sizes[1])
    return None


def infer_header_units(source: Source, wanted: Mapping[str, str]) -> None:
    """Where the site's own header, or the line under it, states another unit than the one `wanted` for that column."""
    assert source.sheet
    for name, to in wanted.items():
        if not to or (place := source.place_of(name)) is None or source.sheet.conversions(place):
            continue
        header, column = source.sheet.header[place], source.columns[place]
        unit = unit_in(header, column.description)
        conversion = between(name, unit, to) if column.kind == "number" and name not in source.site.units else None
        if conversion and conversion.setting() != 1:
            source.extend({"units": {name: conversion.setting()}}, "each brings this site's numbers to the task's unit")
            source.draft.remarks.append(f"The file says that {header!r} is in {unit}, so units brings it to {to}.")


def unit_in(header: str, description: str) -> str:
    return stated_unit(header) or stated_unit(description) or description


def with_factors(column: Column) -> list[dict[str, Any]]:
    """Each unit that follows a column's numbers, brought to the commonest."""
    units = Counter[str]()
    for text, count in column.counts.items():
        if (cell := measurement(text)) and cell.unit:
            units[cell.unit] += count
    commonest = max(units, key=units.__getitem__)
    if 2 * units.total() < column.counts.total() and column.numbers is not None:  # most have none
        commonest = known[1] if (known := measured_in(column.name, np.nanmedian(column.numbers))) else commonest
    return [{"unit": unit, **(between(column.name, unit, commonest) or Conversion(1)).steps} for unit in units]


def infer_unit_columns(source: Source) -> None:
    """A column such as `glucose_unit`, which says what each of its neighbour's numbers is in."""
    assert source.sheet
    by_name = {words(source.columns[place].name): place for place in source.free}
    for said, place in by_name.items():
        if not (found := _UNIT_COLUMN.fullmatch(said)) or (measured := by_name.get(found[1])) is None:
            continue
        name, numbers = source.columns[measured].name, source.columns[measured].numbers
        if numbers is None or source.columns[place].kind != "category" or name in source.site.units:
            continue
        source.taken.append(place)
        cells, known = source.sheet.convert(place, folded, object), ~np.isnan(numbers)
        units = sorted(set(cells[known]), key=lambda unit: (-np.count_nonzero(cells == unit), unit))
        medians = np.abs([np.median(numbers[known & (cells == unit)]) for unit in units]) + 1e-12
        entries, column = [], source.columns[place].name
        for unit, median in zip(units, medians, strict=True):
            if not (conversion := Conversion(1) if unit == units[0] else between(name, unit, units[0])):
                ratio = medians[0] / median
                conversion = Conversion(1 if 2 / 3 < ratio < 1.5 else nearest_factor(name, ratio)[0])
                seen = f"Column {column!r} says that some of {name!r} is in {unit!r}, and most in {units[0]!r}."
                source.draft.ask(f"{name}: {unit}", f"{seen} Is {conversion.times:.6g} the factor, as in units?")
            entries.append({"unit": unit, "unit-column": column, **conversion.steps})
        if len(entries) > 1:
            source.extend({"units": {name: entries}}, "each brings this site's numbers to the task's unit")


def composed(source: Source, name: str, later: float | Mapping[str, float]) -> Any:
    """The site's `units` for a column, with a conversion that was found in the numbers as they convert them."""
    if not (earlier := source.site.units.get(name)):
        return later
    step = {"multiply": later} if isinstance(later, int | float) else dict(later)
    entries = [own.model_dump(exclude_defaults=True) for own in earlier]
    if "above" in step or "below" in step:
        return [step, *entries]
    conditions = [{key: own[key] for key in ("unit", "unit-column", "above", "below") if key in own} for own in entries]
    both = [Conversion.of(own).then(Conversion.of(step)).steps for own in entries]
    return [*map(dict.__or__, conditions, both), *([step] if all(conditions) else [])]
