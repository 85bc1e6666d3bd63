"""Many image files: listing them, and decoding them once into a memory-mapped cache."""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from fedekd_app.config.site import Site
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.pictures import Shape, UnreadableError, fit, read_picture
from fedekd_app.data.pool import mapped
from fedekd_app.errors import DataError

MAX_IMAGES = 2_000_000
_AT_ONCE = 256
_MOST_THREADS = 8  # each may hold a whole photograph in memory
_PROGRESS_SECONDS = 2.0
_SYSTEM_NAMES = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "__pycache__",
    "icon\r",
    "dicomdir",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}
_DOCUMENTS = {
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".toml",
    ".yaml",
    ".yml",
    ".xlsx",
    ".docx",
    ".pdf",
    ".log",
    ".py",
    ".ipynb",
    ".xmp",
}

log = logging.getLogger("fedekd.site")


def entries(folder: Path) -> list[Path]:
    """A folder's content in a fixed order, without what operating systems leave there and without documents."""
    try:
        found = sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from None
    visible = [
        path
        for path in found
        if not path.name.startswith((".", "~$"))
        and not path.name.endswith("Zone.Identifier")
        and path.name.lower() not in _SYSTEM_NAMES
    ]
    documents = {path for path in visible if path.suffix.lower() in _DOCUMENTS and not path.is_dir()}
    if documents:
        log.info(
            "ignoring %d file(s) in %s that are not images, such as %s", len(documents), folder, min(documents).name
        )
    return [path for path in visible if path not in documents]


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise DataError(f"{folder} links back to a folder that contains it")
    for path in entries(folder):
        yield from files_under(path, (*above, folder.resolve())) if path.is_dir() else [path]


def decode(files: Sequence[Path], shape: Shape, site: Site) -> Iterator[np.ndarray | str]:
    """Each file's pixels in order, or why it was skipped."""
    if len(files) > MAX_IMAGES:
        raise DataError(f"{len(files):,} images are over the limit of {MAX_IMAGES:,}")

    def one(file: Path) -> np.ndarray | str:
        try:
            return read_picture(file, shape, site.window)
        except UnreadableError as error:
            if not site.skip_unreadable:
                raise
            return str(error)

    told = time.monotonic()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for start in range(0, len(files), _AT_ONCE):
            for done, result in enumerate(pool.map(one, files[start : start + _AT_ONCE]), start + 1):
                if time.monotonic() - told > _PROGRESS_SECONDS:
                    log.info("decoded %d of %d images", done, len(files))
                    told = time.monotonic()
                yield result


def read_images(
    source: Path, files: Sequence[Path], shape: Shape, site: Site, cache: Path
) -> tuple[np.ndarray, list[int]]:
    """The pixels of the files that could be read, and those files' positions."""
    if not files:
        raise DataError(f"{source} holds no images")

    def fill(entry: Path) -> None:
        skipped = {}
        # Appended rather than mapped, so that a full disk is an error and not a crash.
        with (entry / "pixels.npy").open("wb") as out:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(files), *shape[1:], shape[0])}
            np.lib.format.write_array_header_1_0(out, header)
            for position, result in enumerate(decode(files, shape, site)):
                if isinstance(result, str):
                    skipped[position] = result
                else:
                    out.write(result.tobytes())
            out.truncate(out.tell() + len(skipped) * int(np.prod(shape)))
        (entry / "skipped.json").write_text(json.dumps(skipped))

    entry = cached(cache, [str(source.resolve()), shape, site.window, site.skip_unreadable], stamps(files), fill)
    skipped = json.loads((entry / "skipped.json").read_text())
    kept = [position for position in range(len(files)) if str(position) not in skipped]
    for reason in skipped.values():
        log.warning("skipped: %s", reason)
    if skipped:
        log.warning("%d of %d images are used", len(kept), len(files))
    return mapped(entry / "pixels.npy")[: len(kept)], kept


def fit_array(images: np.ndarray, shape: Shape) -> np.ndarray:
    """N×H×W or N×H×W×C bytes, converted and resized as image files are."""
    images = images.reshape(*images.shape[:3], images.shape[3] if images.ndim == 4 else 1)
    if images.shape[1:] == (*shape[1:], shape[0]):
        return images
    fitted = [fit(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), shape) for image in images]
    return np.array(fitted, dtype=np.uint8).reshape(-1, *shape[1:], shape[0])
