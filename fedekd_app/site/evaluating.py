"""An exported model's outputs on any labelled data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedekd_app.config.loading import cache_dir, validate
from fedekd_app.config.site import Site
from fedekd_app.data.delimited import SHEETS
from fedekd_app.data.pool import READER_VERSION, Pool
from fedekd_app.data.register import Register
from fedekd_app.data.sheets import read_sheet
from fedekd_app.data.sources import read_labelled
from fedekd_app.errors import DataError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.scored import Scored
from fedekd_app.site.export import Exported
from fedekd_app.site.prediction import outputs_of, stored_batches

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Evaluated:
    name: str
    model: Exported
    scored: Scored
    #: Whether each sample lies outside what the model was trained on.
    outside: np.ndarray


def evaluate(folder: Path, source: Path, given: Mapping[str, Any], code_dir: Path | None = None) -> Evaluated:
    """`given` are a site's keys, for data that is saved otherwise than the model's own."""
    model = Exported.open(folder)
    task, network = model.task, model.blend(code_dir=code_dir)
    pool = _read(model, source, given)
    if not len(pool):
        raise DataError(f"{source} holds no labelled sample")
    if task.image and model.reader_version != READER_VERSION:
        log.warning(
            "this model is from release 0.1, which read some kinds of image differently than they are read here"
        )
    ids, outputs, outside = outputs_of(model, network, stored_batches(model, pool.ids or [], pool.inputs))
    _warn_of_known_samples(model, pool)
    patients = None if pool.patients is None else np.unique(pool.patients, return_inverse=True)[1]
    groups = {name: values.tolist() for name, values in pool.groups.items()}
    labels = Labels(task.kind, pool.targets, None, patients)
    return Evaluated(
        source.name, model, Scored(labels, {"final": outputs}, np.zeros(len(ids), int), ids, groups), outside
    )


def _read(model: Exported, source: Path, given: Mapping[str, Any]) -> Pool:
    reading, pattern = _reading(model, source, given), model.reading.patient_pattern
    if not pattern or given.keys() & {"patient", "patient-pattern"}:
        return read_labelled(source, model.task, reading, cache_dir())
    try:
        return read_labelled(source, model.task, reading.model_copy(update={"patient_pattern": pattern}), cache_dir())
    except DataError as error:  # another hospital names its files its own way
        pool = read_labelled(source, model.task, reading, cache_dir())
        log.warning("the patient-pattern of the model's site does not fit, so give this data's own: %s", error)
        return pool


def _reading(model: Exported, source: Path, given: Mapping[str, Any]) -> Site:
    """The model's site's own keys, less those that name columns which this file lacks."""
    own = model.reading
    no_patients = own.patient is False and "patient-pattern" not in given
    unset = {"groups": (), "patient": False if no_patients else None, "patient-pattern": None}
    reading = validate(Site, own.model_dump() | unset | dict(given))
    wanted = {key: names for key, names in (("groups", own.groups), ("patient", [own.patient])) if key not in given}
    if not (source.is_file() and source.suffix.lower() in SHEETS and (own.groups or own.patient)):
        return reading
    sheet = read_sheet(source, reading, [[name] for name in model.task.columns])
    found = {key: [name for name in names if name and sheet.find(name) is not None] for key, names in wanted.items()}
    if lacking := [name for key, names in wanted.items() for name in names if name and name not in found[key]]:
        log.warning("%s has no column %s, which the model's site had", source.name, ", ".join(map(repr, lacking)))
    kept = {key: tuple(names) if key == "groups" else names[0] for key, names in found.items() if names}
    return reading.model_copy(update=kept)


def _warn_of_known_samples(model: Exported, pool: Pool) -> None:
    """Only where the model still lies in its site's folder."""
    snapshot = model.folder.resolve().parent / "state" / "data.safetensors"
    rows = np.arange(len(pool))
    if snapshot.exists() and (known := Register.read(snapshot).learned_among(model.task, model.scaling, pool, rows)):
        log.warning(
            "%d of these %d samples are the same as ones that the model learned from, so its scores here may be "
            "too high", known, len(pool),
        )  # fmt: skip
