"""Which column, or which part of the images' paths, says whose samples they are."""

import os
import re

import numpy as np
import pandas as pd

from fedekd_app.data import patients
from fedekd_app.data.infer.source import Source
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.validation.analytes import quantity_named, stated_unit

_USUAL_VISITS = 8
_OTHERWISE = "If not, set the site's patient to the right column, or to false."


def infer_patient(source: Source, sheet: Sheet) -> None:
    """After the labels are taken, and before the inputs are."""
    patient = named = patients.patient_column(sheet, source.taken)
    if patient is None and source.site.patient is None:
        repeated = patients.repeated_ids(sheet, patients.id_like(sheet, source.taken))
        repeated = repeated or patients.repeated_numbers(sheet, source.free)
        repeated = {name: keys for name, keys in repeated.items() if source.files or _are_people(source, name, keys)}
        repeated = repeated or _repeated_keys(source, sheet)
        patient = sheet.header.index(min(repeated, key=lambda name: len(set(repeated[name])))) if repeated else None
    if patient is None:
        return
    source.taken.append(patient)
    if "" in (ids := set(patients.ids_in(sheet, patient))) or len(ids) < patients.FEWEST:
        return
    source.named_patients, name = len(ids), sheet.header[patient]
    source.draft.guess("patient", name, "rows that share this id stay in one split")
    if named is None:
        seen = f"Column {name!r} has {len(ids)} values in {len(sheet)} rows, and repeats like an id."
        guess = "The guess is yes, so rows that share one stay in one split, and it is no input."
        source.draft.ask("patient", f"{seen} Does it mark a patient? {guess} {_OTHERWISE}")


def _are_people(source: Source, name: str, keys: np.ndarray) -> bool:
    """Wards and diagnoses repeat too, but more often, and with no measurement that stays the same within each."""
    diagnoses = {key[0] for key in set(keys) if re.fullmatch(r"[a-z]\d{2,3}", key)}
    if len(keys) <= _USUAL_VISITS * len(set(keys)) and len(diagnoses) < 4:
        return True
    return any(_constant_within(keys, numbers) for numbers in _measurements(source, name))


def _measurements(source: Source, apart_from: str = "") -> list[np.ndarray]:
    columns = (source.columns[place] for place in source.free)
    return [own.numbers for own in columns if own.numbers is not None and own.name != apart_from][:20]


def _repeated_keys(source: Source, sheet: Sheet) -> dict[str, np.ndarray]:
    """Under any name: running numbers, or texts such as names, within each of which some measurement stays the same."""
    found = []
    for place in source.free:
        column, profile = source.columns[place], source.profile(place)
        if column.numbers is not None:
            if _runs_on(column.numbers, source, place) and not (
                quantity_named(column.name) or stated_unit(column.name)
            ):
                found.append(place)
        elif column.kind in ("category", "code") and len(sheet) / 20 < len(profile.counts) < 0.8 * len(sheet):
            keys = np.asarray(sheet.text(place).codes)
            if any(_constant_within(keys, own) for own in _measurements(source)):
                found.append(place)
    return patients.repeated_ids(sheet, found)


def _runs_on(numbers: np.ndarray, source: Source, place: int) -> bool:
    """1, 1, 2, 2, 2, 3 and so on, or each number equally often."""
    own = source.profile(place).numbers
    if not own or len(own.values) < max(20, len(numbers) / 20) or (own.values % 1).any():
        return False
    counted = own.values[0] <= 1 or own.values[0] > 100
    in_runs = np.count_nonzero(np.diff(numbers)) < len(own.values)
    return bool(counted and own.width < 1.2 * len(own.values) and (in_runs or not np.ptp(own.counts)))


def _constant_within(keys: np.ndarray, numbers: np.ndarray) -> bool:
    rows = pd.DataFrame({"key": keys, "number": numbers}).dropna()
    repeats = int(rows["key"].duplicated().sum())
    varied = rows["number"].value_counts(normalize=True).max() < 0.7
    return bool(repeats >= 15 and varied and rows.duplicated().sum() >= 0.95 * repeats)


def infer_patient_pattern(source: Source) -> None:
    """Where nothing else joins a patient's images, and the source's own splits could not contradict it."""
    site, sheet = source.site, source.sheet
    joined = source.patients < len(source) or site.patient_pattern or site.patient is not None
    if joined or source.tagged or source.has_splits or not source.files:
        return
    rows = list({file: row for row, file in enumerate(source.files)}.values())
    root = os.path.commonpath([file.parent for file in source.files])
    paths = [source.files[row].relative_to(root).as_posix() for row in rows]
    labels = np.column_stack([sheet.text(at).codes for at in source.targets]).squeeze() if sheet else source.labels
    assert labels is not None
    if len(rows) > 1 and (found := patients.likely_pattern(paths, labels[rows], None if sheet else 1)):
        pattern, keys = found
        source.named_patients = len(set(keys))
        seen = f"{keys[0]!r} in {paths[0]!r} repeats like a patient's id"
        source.draft.guess("patient-pattern", pattern, seen)
        source.draft.ask(
            "patient",
            f"{seen}: {len(paths)} images have {len(set(keys))} of them. Do images that share one belong together, as "
            "a patient's eyes, slices or frames do? The guess is yes, so they stay in one split. If not, correct the "
            "site's patient-pattern, or put patient = false in its place.",
        )
