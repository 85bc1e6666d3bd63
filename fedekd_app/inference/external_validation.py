"""An exported model's outputs on any labelled data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.site import Site
from fedekd_app.data.pool import TEST, Pool
from fedekd_app.data.site_data import patient_ids
from fedekd_app.data.sources import is_table, read_labelled
from fedekd_app.data.splits.register import Register
from fedekd_app.data.tables.formats.frames import FRAME
from fedekd_app.errors import DataError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.operating_point import with_adjusted
from fedekd_app.evaluation.scored import Scored
from fedekd_app.inference.export import Exported
from fedekd_app.inference.prediction import Table, open_table, outputs_of, reading_of, stored_batches, warn_of_origin

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Evaluated:
    name: str
    model: Exported
    scored: Scored
    #: Whether each sample lies outside what the model was trained on.
    outside: np.ndarray


def evaluate(
    folder: Path, source: Table, given: Mapping[str, Any], code_dir: Path | None = None, trust_code: bool = False
) -> Evaluated:
    """`given` are a site's keys, for data that is saved otherwise than the model's own."""
    model = Exported.open(folder)
    task, network = model.task, model.blend(None, code_dir, trust_code)
    pool = _read(model, source, given)
    if not len(pool):
        raise DataError(f"{_name(source)} holds no labelled sample")
    rows = _unlearned(model, pool)
    inputs = pool.inputs if len(rows) == len(pool) else pool.inputs[rows]
    ids, outputs, outside = outputs_of(
        model, network, stored_batches(model, [(pool.ids or [])[row] for row in rows], inputs)
    )
    patients = None if pool.patients is None else np.unique(pool.patients[rows], return_inverse=True)[1]
    groups = {name: values[rows].tolist() for name, values in pool.groups.items()}
    labels = Labels(task, pool.targets[rows], None, patients)
    final = with_adjusted({"final": outputs}, {"final": model.point.adjustment})
    scored = Scored(labels, final, np.zeros(len(ids), int), ids, groups, patient_ids=patient_ids(pool, rows))
    return Evaluated(_name(source), model, scored, np.array([bool(names) for names in outside]))


def _name(source: Table) -> str:
    return (source if isinstance(source, Path) else FRAME).name


def _read(model: Exported, source: Table, given: Mapping[str, Any]) -> Pool:
    reading, pattern = _reading(model, source, given), model.reading.patient_pattern
    warn_of_origin(model, reading)

    def read(site: Site) -> Pool:
        return read_labelled(source, model.task, site, cache_dir())

    if not pattern or given.keys() & {"patient", "patient-pattern"}:
        return read(reading)
    try:
        return read(reading.model_copy(update={"patient_pattern": pattern}))
    except DataError as error:  # another hospital names its files its own way
        pool = read(reading)
        log.warning("the patient-pattern of the model's site does not fit, so give this data's own: %s", error)
        return pool


def _reading(model: Exported, source: Table, given: Mapping[str, Any]) -> Site:
    """The model's site's own keys, less those that name columns which this file lacks."""
    own = model.reading
    no_patients = own.patient is False and "patient-pattern" not in given
    unset = {"groups": (), "patient": False if no_patients else None, "patient-pattern": None}
    reading = reading_of(model, unset | dict(given))
    patient = [own.patient] if isinstance(own.patient, str) else own.patient or ()
    wanted = {key: names for key, names in (("groups", own.groups), ("patient", patient)) if key not in given}
    if not (is_table(source) and (own.groups or own.patient)):
        return reading
    sheet = open_table(model, reading, source)
    found = {key: [name for name in names if sheet.find(name) is not None] for key, names in wanted.items()}
    if lacking := [name for key, names in wanted.items() for name in names if name not in found[key]]:
        log.warning("%s has no column %s, which the model's site had", _name(source), ", ".join(map(repr, lacking)))
    kept: dict[str, Any] = {"groups": tuple(found["groups"])} if found.get("groups") else {}
    kept |= {"patient": own.patient} if patient and found.get("patient") == list(patient) else {}
    return reading.model_copy(update=kept)


def _unlearned(model: Exported, pool: Pool) -> np.ndarray:
    """The rows to score. What the model learned from is known only where it still lies in its site's folder."""
    snapshot, rows = model.folder.resolve().parent / "state" / "data.safetensors", np.arange(len(pool))
    if not snapshot.exists():
        return rows
    learned_among = partial(Register.read(snapshot).learned_among, model.task, model.scaling, pool)
    if (known := learned_among(rows)) and pool.splits is not None and (pool.splits == TEST).any():
        known = learned_among(rows := rows[pool.splits == TEST])
        log.warning(
            "the model learned from this data, so only the %d samples that it marks as test are scored", len(rows)
        )
    if known:
        log.warning(
            "%d of these %d samples are the same as ones that the model learned from, so its scores here may be "
            "too high", known, len(rows),
        )  # fmt: skip
    return rows
