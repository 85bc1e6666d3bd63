"""Many image files: listing them, and decoding them once into a memory-mapped cache."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from PIL import Image

from fedekd_app.config.notation import toml_value
from fedekd_app.config.site import Site
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.images.pictures import NoImageError, Picture, Shape, UnreadableError, blank, examine, fit
from fedekd_app.data.pool import READER_VERSION, mapped
from fedekd_app.data.questions import ask
from fedekd_app.errors import DataError

MAX_IMAGES = 2_000_000
_MOST_AT_ONCE = 256
_VALUES_AT_ONCE = 2**24
_MASK = re.compile(
    r"(?<![a-z])(masks?|seg|segm|segmentations?|gt|annotations?|overlay|superpixels)(?![a-z])", re.IGNORECASE
)
_MOST_THREADS = 8  # each may hold a whole photograph in memory
_PROGRESS_SECONDS = 2.0
_CHOICE_OF_PIXELS = {
    "window",
    "skip_unreadable",
    "ignore",
    "image_column",
    "image_dir",
    "sheet",
    "skip_unlabelled",
    "labels",
    "missing",
    "rename",
    "values",
    "join",
    "join_on",
    "join_sheet",
}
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
    ".xlsm",
    ".xls",
    ".ods",
    ".docx",
    ".pdf",
    ".log",
    ".py",
    ".ipynb",
    ".xmp",
}

log = logging.getLogger("fedekd.site")


def ignored(name: str, site: Site) -> bool:
    """Whether one of the site's patterns matches the end of this path, or of a folder on it."""
    path = "/" + name.replace("\\", "/").casefold() + "/"
    return any(fnmatchcase(path, f"*/{pattern.strip('/').casefold()}/*") for pattern in site.ignore)


def entries(folder: Path) -> list[Path]:
    """A folder's content in a fixed order, without what operating systems leave there and without documents."""
    try:
        found = sorted(folder.iterdir(), key=lambda path: (path.name.casefold(), path.name))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [
        path
        for path in found
        if not path.name.startswith((".", "~$"))
        and not path.name.endswith("Zone.Identifier")
        and path.name.lower() not in _SYSTEM_NAMES
        and (path.suffix.lower() not in _DOCUMENTS or path.is_dir())
    ]


def files_under(root: Path, site: Site) -> Iterator[Path]:
    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if folder.resolve() in above:
            raise DataError(f"{folder} links back to a folder that contains it")
        for path in entries(folder):
            if not (site.ignore and ignored(path.relative_to(root).as_posix(), site)):
                yield from walk(path, (*above, folder.resolve())) if path.is_dir() else [path]

    return walk(root, ())


def decode(files: Sequence[Path], shape: Shape, site: Site) -> Iterator[Picture | str]:
    """Each file's picture in order, or why it was skipped."""
    if len(files) > MAX_IMAGES:
        raise DataError(f"{len(files):,} images are over the limit of {MAX_IMAGES:,}")

    def one(file: Path) -> Picture | str:
        try:
            return examine(file, shape, site.window)
        except UnreadableError as error:
            if not site.skip_unreadable and not isinstance(error, NoImageError):
                raise
            return str(error)

    told, threads = time.monotonic(), min(os.cpu_count() or 1, _MOST_THREADS)
    at_once = int(np.clip(_VALUES_AT_ONCE // np.prod(shape), threads, _MOST_AT_ONCE))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(files), at_once):
            for done, result in enumerate(pool.map(one, files[start : start + at_once]), start + 1):
                if time.monotonic() - told > _PROGRESS_SECONDS:
                    log.info("decoded %d of %d images", done, len(files))
                    told = time.monotonic()
                yield result


@dataclass(frozen=True)
class Decoded:
    """The files that could be read."""

    pixels: np.ndarray
    #: Their positions among the files that were asked for.
    kept: list[int]
    patients: list[str]


def read_images(source: Path, files: Sequence[Path], shape: Shape, site: Site, cache: Path) -> Decoded:
    if not files:
        raise DataError(f"{source} holds no images")

    def fill(entry: Path) -> None:
        notes: list[str | tuple[bool, bool, str]] = []
        # Appended rather than mapped, so that a full disk is an error and not a crash.
        with (entry / "pixels.npy").open("wb") as out:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(files), *shape[1:], shape[0])}
            np.lib.format.write_array_header_1_0(out, header)
            size = out.tell() + len(files) * int(np.prod(shape))
            for result in decode(files, shape, site):
                if isinstance(result, str):
                    notes.append(result)
                else:
                    out.write(result.pixels.tobytes())
                    notes.append((blank(result.pixels), result.two_valued, result.patient))
            out.truncate(size)
        (entry / "notes.json").write_text(json.dumps(notes))

    # Two sites may take different files from one source, and must not evict each other.
    reading = site.model_dump(mode="json", include=_CHOICE_OF_PIXELS)
    entry = cached(cache, [str(source.resolve()), shape, reading, READER_VERSION], stamps(files), fill)
    notes = json.loads((entry / "notes.json").read_text())
    kept = [position for position, note in enumerate(notes) if not isinstance(note, str)]
    warn_of_skipped([note for note in notes if isinstance(note, str)], len(files))
    if not kept:
        raise DataError(f"{source} holds no images that can be read")
    blanks, two_valued, patients = zip(*(notes[position] for position in kept), strict=True)
    used = [files[position] for position in kept]
    warn_of_blanks([str(file) for file, flagged in zip(used, blanks, strict=True) if flagged], len(used))
    _warn_of_masks(used, two_valued)
    return Decoded(mapped(entry / "pixels.npy")[: len(kept)], kept, list(patients))


def warn_of_skipped(reasons: Sequence[str], total: int) -> None:
    for reason in reasons:
        log.warning("skipped: %s", reason)
    if reasons:
        log.warning("%d of %d images are used", total - len(reasons), total)


def warn_of_blanks(names: Sequence[str], total: int) -> None:
    if names:
        share = "every image is" if len(names) == total else f"{len(names)} of {total} images are"
        shown = ", ".join(names[:3])
        text = f"{share} nearly black or all white, such as {shown}; for 12-bit data, set window = [0, 4095]"
        if 2 * len(names) > total:
            ask("blank images", text)
        else:  # as the first and last slices of a scan are
            log.warning("%s", text)


def mask_patterns(files: Sequence[Path]) -> dict[Path, str]:
    """For each file that is named as a mask while others are not, an `ignore` pattern that leaves it out."""
    shared = len(os.path.commonpath([file.parent.absolute() for file in files]))
    patterns = {}
    for file in files:
        if found := _MASK.search(path := file.absolute().as_posix()[shared:]):
            before = path[found.start() - 1]
            patterns[file] = f"{found[0]}*" if before == "/" else f"*{before}{found[0]}*"
    return patterns if len(patterns) < len(files) else {}


def _warn_of_masks(files: Sequence[Path], two_valued: Sequence[bool]) -> None:
    named = mask_patterns(files)
    masks = [file for file, flagged in zip(files, two_valued, strict=True) if flagged or file in named]
    if named or 0 < len(masks) < len(files):
        patterns = sorted(set(named.values()))[:3] or [masks[0].name]
        ask(
            "masks",
            f"{len(masks)} of {len(files)} images look like masks by their names or their two colours, such as "
            f"{masks[0]}. To leave them out, set the site's ignore = {toml_value(patterns)}",
        )


def fit_array(images: np.ndarray, shape: Shape) -> np.ndarray:
    """N×H×W or N×H×W×C bytes, converted and resized as image files are."""
    images = images.reshape(*images.shape[:3], images.shape[3] if images.ndim == 4 else 1)
    if images.shape[1:] == (*shape[1:], shape[0]):
        return images
    fitted = [fit(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), shape) for image in images]
    return np.array(fitted, dtype=np.uint8).reshape(-1, *shape[1:], shape[0])
