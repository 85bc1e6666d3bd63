"""Using an exported model, with no Flower running."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.site import Site
from fedekd_app.data.imagefiles import decode, fit_array
from fedekd_app.data.npz import check_images
from fedekd_app.data.scaling import encode_rows
from fedekd_app.data.sources import list_images, open_npy, read_table
from fedekd_app.errors import DataError
from fedekd_app.evaluation.metrics import probabilities
from fedekd_app.files import write_csv
from fedekd_app.site.export import Exported
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs

_AT_ONCE = 256


@dataclass(frozen=True)
class Predictions:
    """One entry for each input, in the inputs' order."""

    #: A file's name, or a row's number counted from 0.
    ids: list[str]
    #: Class names, or values in the target's units.
    predictions: list[Any]
    classes: tuple[str, ...] = ()
    #: Inputs × classes, or None for regression.
    probabilities: np.ndarray | None = None

    def to_csv(self, path: str | Path) -> None:
        chances = [[]] * len(self.ids) if self.probabilities is None else self.probabilities.tolist()
        rows = ([name, value, *row] for name, value, row in zip(self.ids, self.predictions, chances, strict=True))
        write_csv(Path(path), itertools.chain([["id", "prediction", *(f"p_{name}" for name in self.classes)]], rows))


def predict(
    model_dir: str | Path,
    inputs: str | Path | np.ndarray,
    *,
    code_dir: str | Path | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Predictions:
    """Predict with a site's exported model, in float32 on the CPU.

    Parameters
    ----------
    model_dir : str or Path
        The site's `model` folder.
    inputs : str, Path or numpy.ndarray
        An image, a folder of images, a CSV that lists images, a table, or uint8 images
        (N×H×W or N×H×W×C) as an array or an `.npy` file.
    code_dir : str or Path, optional
        Where a `module:factory` model's code is, if it has moved.
    decimal, encoding : str, optional
        For a table that is saved differently from the site's training data.
    """
    exported = Exported.open(Path(model_dir))
    model = Engine().frozen(exported.model(code_dir=Path(code_dir).absolute() if code_dir else None))
    given = {key: value for key, value in (("decimal", decimal), ("encoding", encoding)) if value}
    ids, chunks = _read(exported, validate(Site, exported.reading.model_dump() | given), inputs)
    if not ids:
        raise DataError(f"{'the array' if isinstance(inputs, np.ndarray) else inputs} holds no images")
    outputs = torch.cat([model(to_inputs(torch.tensor(chunk))) for chunk in chunks]).numpy()
    if exported.task.regression:
        return Predictions(ids, outputs[:, 0].tolist())
    classes = exported.task.classes
    return Predictions(ids, [classes[index] for index in outputs.argmax(1)], classes, probabilities(outputs))


def _read(exported: Exported, reading: Site, source: str | Path | np.ndarray) -> tuple[list[str], Iterator[np.ndarray]]:
    task, shape = exported.task, exported.task.image
    if not isinstance(source, np.ndarray):
        path = Path(source)
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if shape and path.suffix.lower() != ".npy":
            names, files = list_images(path, reading)
            pictures = decode(files, shape, reading)
            return names, (np.array(list(itertools.islice(pictures, _AT_ONCE))) for _ in files[::_AT_ONCE])
        source = open_npy(path) if shape else read_table(path, task, reading)
    elif shape:
        check_images(source, "the array")
    else:
        raise DataError("this model takes a table: pass the path of a CSV file")
    parts = (source[start : start + _AT_ONCE] for start in range(0, len(source), _AT_ONCE))
    chunks = (fit_array(part, shape) if shape else encode_rows(task, exported.scaling, part) for part in parts)
    return list(map(str, range(len(source)))), chunks
