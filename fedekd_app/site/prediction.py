"""Using an exported model, with no Flower running."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data.imagefiles import decode, fit_array, warn_of_blanks, warn_of_skipped
from fedekd_app.data.npz import channels_last
from fedekd_app.data.pictures import Shape, blank
from fedekd_app.data.scaling import encode_rows, target_scale
from fedekd_app.data.spelling import id_key
from fedekd_app.errors import DataError
from fedekd_app.evaluation.metrics import chances
from fedekd_app.evaluation.scores import named
from fedekd_app.files import write_csv
from fedekd_app.models.encoders import Encoded
from fedekd_app.site.export import Exported
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs

_VALUES_AT_ONCE = 2**20  # of input; a model's activations take hundreds of times as much memory

#: Some inputs' ids, and those inputs as they are stored for training.
Batch = tuple[list[str], np.ndarray]


@dataclass(frozen=True)
class Predictions:
    """One entry for each input, in the inputs' order."""

    #: A file's name, or a row's number counted from 0 below the header, empty rows included.
    ids: list[str]
    #: Class names; or the labels that are called, joined by `|`; or values in the target's units.
    predictions: list[Any]
    classes: tuple[str, ...] = ()
    #: Inputs × classes, or None for regression.
    probabilities: np.ndarray | None = None
    #: Whether each input lies outside what the model was trained on.
    outside: np.ndarray | None = None

    def to_csv(self, path: str | Path) -> None:
        shares = [[]] * len(self.ids) if self.probabilities is None else self.probabilities.tolist()
        rows = ([name, value, *row] for name, value, row in zip(self.ids, self.predictions, shares, strict=True))
        write_csv(Path(path), itertools.chain([["id", "prediction", *(f"p_{name}" for name in self.classes)]], rows))


def holds_predictions(path: Path) -> bool:
    """Whether this is exactly what `to_csv` writes for classes: every digit kept, and nothing added or corrected."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = file.readline(2**20)
        if not re.fullmatch(r'id,prediction(,p_[^,"]*|,"p_.*"){2,}\r\n', header):
            return False
        classes = [name.removeprefix("p_") for name in next(csv.reader([header]))[2:]]
        try:
            return all(
                [repr(float(text)) for text in shares] == shares
                and dict(zip(classes, map(float, shares), strict=True))[call] == max(map(float, shares))
                for _, call, *shares in csv.reader(file)
            )
        except (ValueError, KeyError, csv.Error):
            return False


def predict(
    model_dir: str | Path,
    inputs: str | Path | np.ndarray,
    *,
    code_dir: str | Path | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    image_dir: str | Path | None = None,
    window: tuple[float, float] | None = None,
) -> Predictions:
    """Predict with a site's exported model, in float32 on the CPU.

    Parameters
    ----------
    model_dir : str or Path
        The site's `model` folder.
    inputs : str, Path or numpy.ndarray
        An image, a folder of images, a table that lists images, a table, or uint8 images
        (N×H×W or N×H×W×C) as an array or an `.npy` file.
    code_dir : str or Path, optional
        Where a `module:factory` model's code is, if it has moved.
    decimal, encoding, sheet, image_dir, window : optional
        As the site's keys of these names, for files that are saved differently from its training data.
    """
    exported = Exported.open(Path(model_dir))
    task = exported.task
    network = exported.blend(code_dir=Path(code_dir).absolute() if code_dir else None)
    given: dict[str, Any] = {"decimal": decimal, "encoding": encoding, "sheet": sheet, "window": window}
    given["image-dir"] = image_dir and Path(image_dir).absolute()
    reading = validate(Site, exported.reading.model_dump() | {key: value for key, value in given.items() if value})
    source = inputs if isinstance(inputs, np.ndarray) else Path(inputs)
    ids, outputs, outside = outputs_of(exported, network, _batches(exported, reading, source))
    if not ids:
        raise DataError(f"{'the array' if isinstance(inputs, np.ndarray) else inputs} holds no images")
    called = named(task, exported.point.calls(task.kind, outputs))
    return Predictions(ids, called, task.classes, None if task.regression else chances(task.kind, outputs), outside)


def outputs_of(
    exported: Exported, network: torch.nn.Module, batches: Iterable[Batch]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The ids, the logits or values in the target's units, and whether each input is unlike the training samples."""
    task, model, ranges = exported.task, Engine().frozen(network), exported.ranges
    ids, parts, measured, blanks = [], [], [], []
    features: list[torch.Tensor] = []
    if isinstance(network, Encoded):
        network.encoder.register_forward_hook(lambda _, inputs, outputs: features.append(outputs))
    for names, batch in batches:
        ids += names
        parts.append(model(to_inputs(torch.tensor(batch))))
        encoded = ranges.measure_features(torch.cat(features).numpy()) if features else {}
        measured.append(ranges.measure(task, exported.scaling, batch) | encoded)
        features.clear()
        blanks += [name for name, image in zip(names, batch, strict=True) if blank(image)] if task.image else []
    if not ids:
        return [], np.zeros(0), np.zeros(0, bool)
    warn_of_blanks(blanks, len(ids))
    centre, scale = target_scale(task, exported.scaling) if task.regression else (0.0, 1.0)
    return ids, torch.cat(parts).double().numpy() * scale + centre, ranges.outside(task, ids, measured)


def stored_batches(exported: Exported, ids: list[str], inputs: np.ndarray) -> Iterator[Batch]:
    """Of decoded images, or of a table's rows as they were read."""
    task, size = exported.task, _batch_size(exported.task)
    if exported.reader_version == 1 and not task.image:
        _merge_categories(task, inputs := inputs.copy())
    for rows in np.split(np.arange(len(ids)), range(size, len(ids), size)):
        yield (
            [ids[row] for row in rows],
            inputs[rows] if task.image else encode_rows(task, exported.scaling, inputs, rows),
        )


def _batch_size(task: Task) -> int:
    return max(1, _VALUES_AT_ONCE // math.prod(task.input_shape))


def _batches(exported: Exported, reading: Site, source: Path | np.ndarray) -> Iterator[Batch]:
    from fedekd_app.data import sources  # which brings pandas, and importing `predict` should not

    task, size = exported.task, _batch_size(exported.task)
    if isinstance(source, Path) and not source.exists():
        raise DataError(f"{source} does not exist")
    if not task.image:
        if isinstance(source, np.ndarray):
            raise DataError("this model takes a table: pass the path of a CSV file")
        yield from stored_batches(exported, *sources.read_table(source, task, reading, exported.scaling))
    elif isinstance(source, np.ndarray) or source.suffix.lower() == ".npy":
        images = channels_last(source, "the array") if isinstance(source, np.ndarray) else sources.open_npy(source)
        for start in range(0, len(images), size):
            batch = fit_array(images[start : start + size], task.image)
            yield list(map(str, range(start, start + len(batch)))), batch
    else:
        pictures = _pictures(*sources.list_images(source, reading), task.image, reading, exported.reader_version)
        while some := list(itertools.islice(pictures, size)):
            yield [name for name, _ in some], np.array([pixels for _, pixels in some])


def _pictures(
    names: list[str], files: list[Path], shape: Shape, reading: Site, version: int
) -> Iterator[tuple[str, np.ndarray]]:
    skipped = []
    for name, picture in zip(names, decode(files, shape, reading, version), strict=True):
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
