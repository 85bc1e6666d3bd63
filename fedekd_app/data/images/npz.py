"""MedMNIST-style npz files: `train_images`, `train_labels`, and the same for `val` and `test`."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedekd_app.errors import DataError

MAX_ARRAY_BYTES = 20 * 2**30  # an npz is compressed, so each array must pass through memory whole
_CHANNELS = (1, 3, 4)
_PREFIXES = {"train": ("train",), "validation": ("val", "valid", "validation"), "test": ("test",)}


def read_npz(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each split's images, and its labels: flat, unless there are several for an image."""
    try:
        with zipfile.ZipFile(path) as archive:
            if max((member.file_size for member in archive.infolist()), default=0) > MAX_ARRAY_BYTES:
                raise DataError(f"{path} holds an array over the limit of {MAX_ARRAY_BYTES >> 30} GiB: use image files")
        with np.load(path, allow_pickle=False) as arrays:
            keys = {key.lower(): key for key in arrays.files}
            if "train_images" not in keys:
                raise DataError(f"{path} has no train_images; it holds {', '.join(arrays.files)}")
            for split, prefixes in _PREFIXES.items():
                for prefix in (prefix for prefix in prefixes if f"{prefix}_images" in keys):
                    if f"{prefix}_labels" not in keys:
                        raise DataError(f"{path} has {prefix}_images but no {prefix}_labels")
                    images = channels_last(arrays[keys[f"{prefix}_images"]], f"{path}: {prefix}_images")
                    labels = arrays[keys[f"{prefix}_labels"]]
                    if labels.ndim not in (1, 2) or len(labels) != len(images):
                        raise DataError(f"{path}: {prefix}_labels has shape {labels.shape} for {len(images)} images")
                    yield split, images, labels.ravel() if labels.shape[1:] == (1,) else labels
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as an npz file: {error}") from error


def channels_last(images: np.ndarray, what: str) -> np.ndarray:
    """N×H×W or N×H×W×C bytes, from those or from PyTorch's N×C×H×W."""
    if images.ndim == 4 and images.shape[3] not in _CHANNELS and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in _CHANNELS)):
        raise DataError(
            f"{what} has shape {images.shape}, not N×H×W, N×H×W×C or N×C×H×W; 3-D volumes are not supported"
        )
    if images.dtype != np.uint8:
        raise DataError(f"{what} holds {images.dtype}, not uint8 pixels from 0 to 255")
    return images
