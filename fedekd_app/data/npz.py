"""MedMNIST-style npz files: `train_images`, `train_labels`, and the same for `val` and `test`."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedekd_app.errors import DataError

MAX_ARRAY_BYTES = 20 * 2**30  # an npz is compressed, so each array must pass through memory whole
_PREFIXES = {"train": ("train",), "validation": ("val", "valid", "validation"), "test": ("test",)}


def read_splits(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each split's images and flat labels."""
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
                    images, labels = arrays[keys[f"{prefix}_images"]], arrays[keys[f"{prefix}_labels"]]
                    check_images(images, f"{path}: {prefix}_images")
                    if labels.shape not in ((len(images),), (len(images), 1)):
                        raise DataError(
                            f"{path}: {prefix}_labels has shape {labels.shape} for {len(images)} images; "
                            "each image needs exactly one label, and multi-label data is not supported"
                        )
                    yield split, images, labels.ravel()
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as an npz file: {error}") from error


def check_images(images: np.ndarray, what: str) -> None:
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3, 4))):
        raise DataError(f"{what} has shape {images.shape}, not N×H×W or N×H×W×C; 3-D volumes are not supported")
    if images.dtype != np.uint8:
        raise DataError(f"{what} holds {images.dtype}, not uint8 pixels from 0 to 255")
