"""From a label file's ids to image files, and from several rows for an image to one sample."""

import filecmp
import itertools
import logging
import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.images.image_files import files_under, ignored
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import folded, id_key, words
from fedekd_app.errors import DataError

IMAGE_COLUMNS = ("image", "file", "filename", "file name", "path", "filepath", "file path", "image path")
IMAGE_NAME = re.compile(r".*\.(png|jpe?g|tiff?|bmp|dcm|dicom|webp|gif)", re.IGNORECASE)
_IMAGE_WORDS = re.compile(r"\b(image|img|file|path|dicom|scan|photo|picture|instance)")
_ID_WORDS = re.compile(r"id\b|\b(no|nr|num|number|name|index|code|case|patient|subject|study|sample|column 1)\b")
_SMALL_NUMBER = re.compile(r"0|[1-9]\d{0,3}")
_TRIED = 20
_NEARBY = 4  # levels of folders
_MOST_GLANCED = 10_000

log = logging.getLogger("fedekd.site")


def _parts(name: str) -> list[str]:
    return [id_key(part) for part in re.split(r"[/\\]", name) if part.strip() not in ("", ".")]


class ImageFolder:
    """Finds files by the ids in a label file, which may lack their extension or folders, or have folders too many."""

    def __init__(self, root: Path, site: Site) -> None:
        self.root, self.site = root, site

    @classmethod
    def beside(cls, sheet: Sheet) -> "ImageFolder":
        root = sheet.path.parent / (sheet.site.image_dir or "")
        if not root.is_dir():
            raise DataError(f"image-dir: {root} is not a folder")
        return cls(root, sheet.site)

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """Each file under every ending of its path, with and without its extension."""
        index: dict[str, list[Path]] = {}
        for file in files_under(self.root, self.site):
            *folders, name = map(folded, file.parts[len(self.root.parts) :])
            for last in {name, name.rpartition(".")[0] or name}:
                for start in range(len(folders) + 1):
                    index.setdefault("/".join([*folders[start:], last]), []).append(file)
        if not self.site.image_column:  # or any column of small numbers would seem to name images
            return index
        unpadded: dict[str, list[Path]] = {}  # a spreadsheet turns the id 0042 into 42
        for ending, files in index.items():
            if ending.isdecimal():
                unpadded.setdefault(ending.lstrip("0") or "0", []).extend(files)
        return unpadded | index

    def has_images_nearby(self) -> bool:
        nearby = (path for depth in range(_NEARBY) for path in self.root.glob("*/" * depth + "*"))
        return any(IMAGE_NAME.fullmatch(path.name) for path in itertools.islice(nearby, _MOST_GLANCED))

    def candidates(self, names: Sequence[str]) -> list[list[Path]]:
        """One rule serves all the names, so that a missing file is never stood in for by a namesake elsewhere."""
        written = [self.root / name.replace("\\", "/") for name in names]
        found = [[path] if os.path.isfile(path) else [] for path in written]  # noqa: PTH113 (never raises)
        if all(found):
            return found
        parts = [_parts(name) for name in names]
        if any(found):
            depth = len(self.root.parts)
            return [
                files
                or [file for file in self._by_ending.get("/".join(own), []) if len(file.parts) == depth + len(own)]
                for files, own in zip(found, parts, strict=True)
            ]
        for surplus in range(max(map(len, parts))):
            found = [self._by_ending.get("/".join(own[surplus:]), []) for own in parts]
            if any(found):
                break
        return found


def image_column(sheet: Sheet, folder: ImageFolder, taken: Collection[int] = ()) -> int | None:
    """The column that the site names, else one with a usual name, else the one whose cells name files."""
    if sheet.site.image_column:
        return sheet.require(sheet.site.image_column, "correct the site's image-column")
    if (usual := sheet.find(*IMAGE_COLUMNS)) is not None:
        return usual
    naming = []
    for column, cells in sheet.sample.items():
        names = list(dict.fromkeys(filter(None, cells)))[:_TRIED]
        heading = words(sheet.header[column])
        id_like = _IMAGE_WORDS.search(heading) or _ID_WORDS.search(heading)
        if not id_like and all(_SMALL_NUMBER.fullmatch(id_key(name)) for name in names):
            continue  # an age of 40 is not 40.png
        if names and column not in taken and 2 * sum(map(bool, folder.candidates(names))) > len(names):
            naming.append(column)
    if len(naming) > 1:  # small numbers such as a grade also name 0.png and 1.png
        most = max(len(set(sheet.sample[column])) for column in naming)
        naming = [column for column in naming if 2 * len(set(sheet.sample[column])) > most]
    likely = [column for column in naming if _IMAGE_WORDS.search(words(sheet.header[column]))]
    if len(naming) > 1 and len(likely) != 1:
        names = [repr(sheet.header[column]) for column in naming]
        raise DataError(f"{sheet.path}: columns {' and '.join(names)} all name images; set the site's image-column")
    return next(iter(likely or naming), None)


def listed_images(sheet: Sheet, taken: Collection[int] = ()) -> tuple[Sheet, int, list[str], list[Path]]:
    """The rows that the site does not ignore, the image column, and each row's id and file."""
    folder, site = ImageFolder.beside(sheet), sheet.site
    column = image_column(sheet, folder, taken)
    if column is None:
        raise sheet.lacks(f"that names images under {folder.root}", "set the site's image-column and image-dir")
    heading = sheet.header[column]
    if re.search(r"[\d.]", heading) and folder.candidates([heading])[0]:
        raise DataError(
            f"{sheet.path}, line {sheet.layout.header_line} names the image {heading!r} where a header should be: "
            "add a line of column names above it"
        )
    if site.ignore and (unwanted := sheet.convert(column, lambda name: ignored(name.strip(), site), bool)).any():
        log.info("%s: ignoring %d of %d rows", sheet.path, unwanted.sum(), len(sheet))
        if not len(sheet := sheet.keep(~unwanted)):
            raise DataError(f"{sheet.path}: the site's ignore leaves no image")
    names = [name.strip() for name in sheet.text(column).tolist()]
    if "" in names:
        raise sheet.error(column, names.index(""), "names no file")
    distinct = list(dict.fromkeys(names))
    candidates = dict(zip(distinct, folder.candidates(distinct), strict=True))
    lost = [name for name, files in candidates.items() if not files]
    if lost and (not site.skip_unreadable or len(lost) == len(distinct)):
        raise sheet.error(
            column,
            names.index(lost[0]),
            f"is not among the files under {folder.root} ({len(lost)} of {len(distinct)} are not): "
            "set the site's image-dir, or skip-unreadable = true to go on without them",
        )
    owners: dict[Path, str] = {}
    for name, files in candidates.items():
        if other := next((file for file in files[1:] if not filecmp.cmp(files[0], file, shallow=False)), None):
            problem = f"could be {files[0]} or {other}: set the site's image-dir or ignore"
            raise sheet.error(column, names.index(name), problem)
        earlier = owners.setdefault(files[0], name) if files else name
        if earlier != name and _parts(earlier)[:-1] != _parts(name)[:-1] and not (folder.root / name).is_file():
            problem = f"and {earlier!r} both lead to {files[0]}: set the site's image-dir"
            raise sheet.error(column, names.index(name), problem)
    return sheet, column, names, [next(iter(candidates[name]), folder.root / name) for name in names]


def one_row_an_image(
    sheet: Sheet, column: int, files: Sequence[Path], targets: np.ndarray, splits: np.ndarray | None, *, merges: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's first row and its target. Under multi-label, an image has every finding of any of its rows."""
    image, distinct = pd.factorize(np.array([os.path.normpath(file) for file in files], object))
    first = np.unique(image, return_index=True)[1]
    if len(distinct) == len(files):
        return first, targets
    log.info("%s: %d rows name %d images, each of which is one sample", sheet.path, len(files), len(distinct))
    if splits is not None and (moved := splits != splits[first][image]).any():
        row = int(moved.argmax())
        raise sheet.error(column, row, f"is in another split on line {sheet.line(first[image[row]])}: keep one")
    if merges and targets.ndim == 2:
        return first, pd.DataFrame(targets).groupby(image).max().to_numpy(copy=True)
    differs = (targets != targets[first][image]).reshape(len(targets), -1).any(1)
    disputed = np.unique(image[differs])
    if len(disputed):
        row = int(differs.argmax())
        problem = f"has another label on line {sheet.line(first[image[row]])} ({len(disputed)} image(s) conflict)"
        if not sheet.site.skip_unlabelled:
            remedy = 'set the site\'s skip-unlabelled = true to leave them out, or task.kind = "multi-label"'
            raise sheet.error(column, row, f"{problem}: {remedy}")
        log.warning("%s; they are left out", sheet.error(column, row, problem))
    first = np.delete(first, disputed)
    return first, targets[first]
