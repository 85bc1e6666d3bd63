"""Using an exported model, with no Flower running."""

import itertools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from fedekd_app.config.loading import site_keys_of, validate
from fedekd_app.config.site import Site
from fedekd_app.data import identifiers, unused
from fedekd_app.data.images.image_files import decode, fit_array, warn_of_blanks, warn_of_skipped
from fedekd_app.data.images.npz import channels_last
from fedekd_app.data.images.pictures import Shape, blank
from fedekd_app.data.scaling import encode_rows, target_scale
from fedekd_app.data.text import id_key
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.inference.export import Exported
from fedekd_app.models.encoders import Encoded
from fedekd_app.storage.files import replacing, write_csv
from fedekd_app.tasks.task import Task
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs

if TYPE_CHECKING:
    import pandas as pd

    from fedekd_app.data.tables.sheets import Sheet

_READ_OTHERWISE = (
    "this model is from release 0.1, which ignored a DICOM file's padding, lookup tables, curved windows, enhanced "
    "frames and inverse presentation, and the transparent colour of a 2-, 4- or 16-bit PNG. Such images now reach it "
    "with other pixels than it learned from, so train it again if you have any. Other images are read as they were"
)
_VALUES_AT_ONCE = 2**20  # of input; a model's activations take hundreds of times as much memory

#: Some inputs' ids, and those inputs as they are stored for training.
Batch = tuple[list[str], np.ndarray]
Table: TypeAlias = "Path | pd.DataFrame"
Inputs: TypeAlias = "str | Path | pd.DataFrame | np.ndarray"

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Predictions:
    """One entry for each input, in the inputs' order."""

    #: A file's name, or a row's number counted from 0 below the header, empty rows included.
    ids: list[str]
    #: What the task predicts, by the name of its column in the file.
    columns: dict[str, list[Any]]
    classes: tuple[str, ...] = ()
    #: Whether each input lies outside what the model was trained on.
    outside: np.ndarray | None = None
    #: Where it does: the columns, or an image's properties, joined by `|`. It is "" for an input that does not.
    outside_in: list[str] | None = None
    #: Each input's patient, if the input names them as the model's site did.
    patients: list[str] | None = None
    #: Where the input was a DataFrame, each one's label in it.
    index: "pd.Index | None" = None

    @property
    def predictions(self) -> list[Any]:
        """Class names; or the labels that are called, joined by `|`; or numbers."""
        return next(iter(self.columns.values()))

    @property
    def probabilities(self) -> np.ndarray | None:
        """Inputs × the columns that hold a probability, or None where there is none."""
        chances = [own for name, own in self.columns.items() if name.startswith("p_")]
        return np.array(chances, float).T if chances else None

    @property
    def _table(self) -> dict[str, list[Any]]:
        notes = (("patient", self.patients), ("outside", self.outside_in))
        return {"id": self.ids, **self.columns} | {name: own for name, own in notes if own}

    def to_csv(self, path: str | Path) -> None:
        columns = self._table
        write_csv(Path(path), itertools.chain([columns], zip(*columns.values(), strict=True)), replacing)

    def to_frame(self) -> "pd.DataFrame":
        """The CSV's columns. For a DataFrame's rows it has their index, so that the two can be joined."""
        import pandas as pd

        return pd.DataFrame(self._table, self.index)

    def _repr_html_(self) -> str:
        return str(self.to_frame()._repr_html_())


def predict(
    model_dir: str | Path,
    inputs: Inputs,
    *,
    code_dir: str | Path | None = None,
    trust_code: bool = False,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    image_dir: str | Path | None = None,
    window: tuple[float, float] | None = None,
    site_keys: Mapping[str, Any] | None = None,
) -> Predictions:
    """Predict with a site's exported model, in float32 on the CPU.

    Parameters
    ----------
    model_dir : str or Path
        The site's `model` folder.
    inputs : str, Path, pandas.DataFrame or numpy.ndarray
        An image, a folder of images, a table that lists images, a table, or uint8 images
        (N×H×W or N×H×W×C) as an array or an `.npy` file.
    code_dir, trust_code : optional
        As for `load_model`. A `module:factory` model needs one of them.
    decimal, encoding, sheet, image_dir, window : optional
        As the site's keys of these names, for files that are saved differently from its training data.
    site_keys : dict, optional
        Any other of a site's keys, such as `rename`, `values` or `units`. Each replaces the model's own.
    """
    exported = Exported.open(Path(model_dir))
    network = exported.blend(None, Path(code_dir) if code_dir else None, trust_code)
    given: dict[str, Any] = {"decimal": decimal, "encoding": encoding, "sheet": sheet, "window": window}
    given["image-dir"] = image_dir and Path(image_dir).absolute()
    given = {key: value for key, value in given.items() if value} | site_keys_of(site_keys)
    return predict_with(exported, network, inputs, given)


def source_of(inputs: Inputs) -> "Table | np.ndarray":
    import pandas as pd

    if not isinstance(inputs, str | os.PathLike | pd.DataFrame | np.ndarray):
        raise DataError(f"the input should be a DataFrame, an array of images or a path, not {type(inputs).__name__}")
    return Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs


def predict_with(exported: Exported, network: torch.nn.Module, inputs: Inputs, keys: Mapping[str, Any]) -> Predictions:
    task, source, reading = exported.task, source_of(inputs), reading_of(exported, keys)
    warn_of_origin(exported, reading)
    batches, patients = _read(exported, reading, source)
    ids, outputs, outside = outputs_of(exported, network, batches)
    if not ids:
        raise DataError(f"{source if isinstance(source, Path) else 'the input'} holds no images")
    return Predictions(
        ids,
        task.output_columns(outputs, exported.point),
        task.classes,
        np.array([bool(names) for names in outside]),
        ["|".join(names) for names in outside],
        [patients[name] for name in ids] if any(patients.values()) else None,
        None if isinstance(source, Path | np.ndarray) or task.image else source.index[list(map(int, ids))],
    )


def warn_of_origin(exported: Exported, reading: Site) -> None:
    for caution in exported.cautions:
        log.warning(caution)
    # Another hospital's file may well be in other units, and nothing in it would say so.
    if columns := [name for name, own in exported.reading.units.items() if reading.units.get(name) == own]:
        log.warning(
            "%s is taken to be in the units of the site %s, and is converted as that site's was. If it is not, "
            "give this data's own units with --set",
            *(", ".join(columns), exported.card["site"]),
        )


def outputs_of(
    exported: Exported, network: torch.nn.Module, batches: Iterable[Batch]
) -> tuple[list[str], np.ndarray, list[list[str]]]:
    """The ids, the logits or values in the target's units, and how each input is unlike the training samples."""
    task, model, ranges = exported.task, Engine().frozen(network), exported.ranges
    if task.image and exported.reader_version == 1:
        log.warning(_READ_OTHERWISE)
    ids, parts, measured, blanks = [], [], [], []
    features: list[torch.Tensor] = []
    encoder = network.encoder if isinstance(network, Encoded) else None
    with encoder.register_forward_hook(lambda _, __, found: features.append(found)) if encoder else nullcontext():
        for names, batch in batches:
            ids += names
            parts.append(model(to_inputs(torch.tensor(batch))))
            encoded = ranges.measure_features(torch.cat(features).numpy()) if features else {}
            measured.append(ranges.measure(task, exported.scaling, batch) | encoded)
            features.clear()
            blanks += [name for name, image in zip(names, batch, strict=True) if blank(image)] if task.image else []
    if not ids:
        return [], np.zeros(0), []
    warn_of_blanks(blanks, len(ids))
    centre, scale = target_scale(task, exported.scaling)
    return ids, torch.cat(parts).double().numpy() * scale + centre, ranges.outside(task, ids, measured)


def stored_batches(exported: Exported, ids: list[str], inputs: np.ndarray) -> Iterator[Batch]:
    """Of decoded images, or of a table's rows as they were read."""
    task, size = exported.task, _batch_size(exported.task)
    if exported.reader_version == 1 and not task.image:
        _merge_categories(task, inputs := inputs.copy())
    for rows in np.split(np.arange(len(ids)), range(size, len(ids), size)):
        batch = inputs[rows] if task.image else encode_rows(task, exported.scaling, inputs, rows)
        yield [ids[row] for row in rows], unused.blanked(task, exported.unused, batch)


def reading_of(exported: Exported, given: Mapping[str, Any]) -> Site:
    """The keys of the model's site, with these in their place. Any input may lack what the model does not use."""
    reading = validate(Site, exported.reading.model_dump() | dict(given))
    try:
        exported.task.check_site(Site(lacks=reading.lacks))
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return reading.model_copy(update={"lacks": tuple(dict.fromkeys([*exported.unused, *reading.lacks]))})


def open_table(exported: Exported, reading: Site, source: Table) -> "Sheet":
    from fedekd_app.data.tables.sheets import read_sheet

    return read_sheet(source, reading, [[name] for name in exported.task.without(reading.lacks).columns])


def _batch_size(task: Task) -> int:
    return max(1, _VALUES_AT_ONCE // math.prod(task.input_shape))


def _read(exported: Exported, reading: Site, source: "Table | np.ndarray") -> tuple[Iterator[Batch], dict[str, str]]:
    """The inputs, and the patient of each id where there are any."""
    from fedekd_app.data import sources  # which brings pandas, and importing `predict` should not

    task, size = exported.task, _batch_size(exported.task)
    if isinstance(source, Path) and not source.exists():
        raise DataError(f"{source} does not exist")
    if not task.image:
        if isinstance(source, np.ndarray):
            raise DataError("this model takes a table: pass a DataFrame, or the path of a CSV file")
        sheet, rows = sources.read_table(source, task, reading)
        return stored_batches(exported, sheet.ids, rows), dict(zip(sheet.ids, _patients_in(sheet, task), strict=False))
    if isinstance(source, np.ndarray) or (isinstance(source, Path) and source.suffix.lower() == ".npy"):
        images = channels_last(source, "the array") if isinstance(source, np.ndarray) else sources.open_npy(source)
        shape, ids = task.image, list(map(str, range(len(images))))
        starts = range(0, len(images), size)
        return ((ids[at : at + size], fit_array(images[at : at + size], shape)) for at in starts), {}
    names, files = sources.list_images(source, reading)
    pictures = _pictures(names, files, task.image, reading)
    groups = iter(lambda: list(itertools.islice(pictures, size)), [])
    batches = (([name for name, _ in some], np.array([pixels for _, pixels in some])) for some in groups)
    return batches, _patients_of_images(exported, source, reading, names)


def _patients_in(sheet: "Sheet", task: Task) -> list[str]:
    """From the column that the model's site named or would have found. New inputs need not have it."""
    from fedekd_app.data.patients import patient_column

    site = sheet.site
    if site.patient:
        columns = [sheet.find(name) for name in ([site.patient] if isinstance(site.patient, str) else site.patient)]
    else:
        columns = [patient_column(sheet, [at for name in task.columns if (at := sheet.find(name)) is not None])]
    cells = [sheet.text(column).tolist() for column in columns if column is not None]
    return identifiers.written(site.patient_pattern, *cells) if len(cells) == len(columns) else []


def _patients_of_images(exported: Exported, source: Table, reading: Site, names: list[str]) -> dict[str, str]:
    from fedekd_app.data.images.image_lists import listed_images
    from fedekd_app.data.sources import is_table

    if is_table(source) and reading.patient is not False:
        sheet = open_table(exported, reading, source)
        if _patients_in(sheet, exported.task):
            if reading.image_column and sheet.find(reading.image_column) is None:
                sheet = replace(sheet, site=reading.model_copy(update={"image_column": None}))
            return dict(zip(names, _patients_in(listed_images(sheet)[0], exported.task), strict=True))
    if not reading.patient_pattern or reading.patient:
        return {}
    found = identifiers.matched(reading.patient_pattern, names, [name.rpartition("/")[2] for name in names])
    return dict(zip(names, found, strict=True))


def _pictures(names: list[str], files: list[Path], shape: Shape, reading: Site) -> Iterator[tuple[str, np.ndarray]]:
    skipped = []
    for name, picture in zip(names, decode(files, shape, reading), strict=True):
        if isinstance(picture, str):
            skipped.append(picture)
        else:
            yield name, picture.pixels
    warn_of_skipped(skipped, len(files))


def _merge_categories(task: Task, table: np.ndarray) -> None:
    """Version 1 of the reader took categories such as 250 and 250.0 for the later of the two, so its models do."""
    for codes, names in zip(table.T[len(task.numeric) :], task.categorical.values(), strict=True):
        last = {id_key(name): code for code, name in enumerate(names)}
        known = ~np.isnan(codes)
        codes[known] = np.array([last[id_key(name)] for name in names])[codes[known].astype(int)]
