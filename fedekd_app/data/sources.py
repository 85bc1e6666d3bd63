"""A site's own files as a pool: class folders, a CSV that lists images, an npz, or a table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.cells import MISSING, column_key, folded, readings, value_key
from fedekd_app.data.imagefiles import entries, files_under, fit_array, read_images
from fedekd_app.data.npz import check_images, read_splits
from fedekd_app.data.pictures import Shape
from fedekd_app.data.pool import SPLITS, Pool, mapped
from fedekd_app.data.sheets import Sheet, Wanted, read_sheet
from fedekd_app.errors import DataError

SHEETS = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
_SPLIT_NAMES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
_IMAGE_COLUMN = {"image": ("image", "file", "filename", "file name", "path", "filepath", "file path", "image path")}
_PATIENT_COLUMNS = ("patient", "patient id", "patientid", "subject", "subject id")
# These two keys cannot be the names of a task's own columns.
_PATIENT, _SPLIT = "the patient", "the split"


def read_labelled(path: Path, task: Task, site: Site, cache: Path) -> Pool:
    _check_kind(path, task)
    if task.image and path.is_dir():
        pool = _class_folders(path, task, task.image, site, cache)
    elif task.image and path.suffix.lower() == ".npz":
        pool = _npz(path, task, task.image, cache)
    else:
        pool = _labelled_sheet(path, task, site, cache)
    if site.patient and pool.patients is None:
        raise DataError(f"{path} has no columns, so the site's patient setting cannot apply: list the images in a CSV")
    return pool


def read_unlabelled(path: Path, task: Task, site: Site, cache: Path) -> Pool:
    """A table, an .npy of images, or any source that `list_images` takes."""
    _check_kind(path, task)
    ids = None
    if not task.image:
        inputs = read_table(path, task, site)
    elif path.suffix.lower() == ".npy":
        shape = task.image
        entry = cached(
            cache,
            [str(path.resolve()), shape],
            stamps([path]),
            lambda to: np.save(to / "pixels.npy", fit_array(open_npy(path), shape)),
        )
        inputs = mapped(entry / "pixels.npy")
    else:
        names, files = list_images(path, site)
        inputs, kept = read_images(path / "unlabelled", files, task.image, site, cache)
        ids = [names[position] for position in kept]
    return Pool(inputs, np.zeros(len(inputs), np.float64 if task.regression else np.int64), ids)


def read_table(path: Path, task: Task, site: Site) -> np.ndarray:
    """A table's inputs alone."""
    _check_kind(path, task)
    return _table_rows(read_sheet(path, site, {column: [column] for column in task.columns}), task, site)[0]


def list_images(path: Path, site: Site) -> tuple[list[str], list[Path]]:
    """The names and files of a folder's images, of those that a CSV lists, or of one image."""
    if path.is_dir():
        files = list(files_under(path))
        return [file.relative_to(path).as_posix() for file in files], files
    if path.suffix.lower() in SHEETS:
        return _listed(read_sheet(path, site, _IMAGE_COLUMN))
    return [path.name], [path]


def open_npy(path: Path) -> np.ndarray:
    try:
        images = mapped(path)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"cannot read {path} as an .npy file: {error}") from None
    check_images(images, str(path))
    return images


def _check_kind(path: Path, task: Task) -> None:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if not task.image and (path.is_dir() or path.suffix.lower() in (".npz", ".npy", ".png", ".jpg", ".jpeg")):
        raise DataError(f"{path} is not a table, and the task has columns rather than images")


def _listed(sheet: Sheet) -> tuple[list[str], list[Path]]:
    names = [name.strip() for name in sheet.columns["image"]]
    if "" in names:
        raise sheet.error("image", sheet.columns["image"][names.index("")], "names no file")
    return names, [sheet.path.parent / name.replace("\\", "/") for name in names]


def _indices(names: tuple[str, ...]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _table_rows(
    sheet: Sheet, task: Task, site: Site, target: str | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs, and the regression target if one is named."""
    numbers = sheet.numbers([*task.numeric, *filter(None, [target])], site.decimal, required=target)
    codes = [sheet.codes(column, _indices(names)) for column, names in task.categorical.items()]
    columns = [*(numbers[column] for column in task.numeric), *codes]
    return np.stack(columns, axis=1) if columns else np.empty((len(sheet), 0)), numbers.get(target or "")


def _labelled_sheet(path: Path, task: Task, site: Site, cache: Path) -> Pool:
    target = task.target_name
    needed: dict[str, tuple[str, ...]] = (
        dict(_IMAGE_COLUMN) if task.image else {column: (column,) for column in task.columns}
    )
    needed[target] = (task.target,) if task.target else ("label", "class", "target")
    taken = {column_key(name) for names in needed.values() for name in names}
    if site.patient and column_key(site.patient) in taken:
        raise DataError(f"the patient column {site.patient!r} cannot also be an input or the target")
    optional: Wanted = {
        key: [name for name in names if name not in taken]
        for key, names in ((_PATIENT, _PATIENT_COLUMNS), (_SPLIT, ("split",)))
    }
    if site.patient:
        needed[_PATIENT], optional = (site.patient,), {_SPLIT: optional[_SPLIT]}
    sheet = read_sheet(path, site, needed, optional)

    inputs, targets = _table_rows(sheet, task, site, target if task.regression else None)
    if targets is None:
        targets = sheet.codes(target, _indices(task.classes), required=True).astype(np.int64)
    splits = sheet.codes(_SPLIT, _SPLIT_NAMES, required=True).astype(np.int64) if _SPLIT in sheet.columns else None
    patients = _patients(sheet) if _PATIENT in sheet.columns else None
    if not task.image:
        return Pool(inputs, targets, None, patients, splits)
    names, files = _listed(sheet)
    pixels, kept = read_images(path, files, task.image, site, cache)
    return Pool(pixels, targets, names, patients, splits).aligned(kept)


def _patients(sheet: Sheet) -> np.ndarray:
    keys = {text: value_key(text) for text in sheet.columns[_PATIENT]}
    for text in keys:
        if folded(text) in MISSING:
            raise sheet.error(_PATIENT, text, "is missing, so this row's split cannot be chosen safely")
    return np.array([keys[text] for text in sheet.columns[_PATIENT]], dtype=object)


def _class_folders(root: Path, task: Task, shape: Shape, site: Site, cache: Path) -> Pool:
    """`class/…`, or `split/class/…`. For regression, a folder's name is its images' target."""
    classes = {value_key(name): index for name, index in _indices(task.classes).items()}

    def subfolders(folder: Path) -> list[Path]:
        found = entries(folder)
        if loose := [path for path in found if not path.is_dir()]:
            raise DataError(
                f"{loose[0]} is in no class folder; use one folder a class, or a CSV that lists images and labels"
            )
        return found

    def labelled(folders: list[Path]) -> Iterator[tuple[Path, float]]:
        for folder in folders:
            label = readings(folder.name).get(".") if task.regression else classes.get(value_key(folder.name))
            if label is None:
                expected = "a number" if task.regression else f"one of the task's classes: {', '.join(task.classes)}"
                raise DataError(f"the name of the folder {folder} is not {expected}")
            yield from ((file, label) for file in files_under(folder))

    top = subfolders(root)
    by_split = bool(top) and all(folded(f.name) in _SPLIT_NAMES and value_key(f.name) not in classes for f in top)
    groups = [(_SPLIT_NAMES[folded(folder.name)], subfolders(folder)) for folder in top] if by_split else [(0, top)]
    found = [(file, label, split) for split, folders in groups for file, label in labelled(folders)]
    files = [file for file, _, _ in found]
    pixels, kept = read_images(root, files, shape, site, cache)
    targets = np.array([label for _, label, _ in found], np.float64 if task.regression else np.int64)
    splits = np.array([split for _, _, split in found]) if by_split else None
    return Pool(pixels, targets, [file.relative_to(root).as_posix() for file in files], None, splits).aligned(kept)


def _npz(path: Path, task: Task, shape: Shape, cache: Path) -> Pool:
    def fill(entry: Path) -> None:
        parts = [
            (fit_array(images, shape), labels, np.full(len(labels), SPLITS.index(split)))
            for split, images, labels in read_splits(path)
        ]
        for name, arrays in zip(("pixels", "labels", "splits"), zip(*parts, strict=True), strict=True):
            np.save(entry / f"{name}.npy", np.concatenate(arrays))

    entry = cached(cache, [str(path.resolve()), shape], stamps([path]), fill)
    labels, splits = np.load(entry / "labels.npy"), np.load(entry / "splits.npy")
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
        raise DataError(f"{path}: labels must be finite numbers, not {labels.dtype} or missing values")
    if not task.regression and (wrong := np.setdiff1d(labels, np.arange(task.outputs))).size:
        raise DataError(f"{path}: label {wrong[0]} is not an index into the task's {task.outputs} classes")
    starts = {split: int(np.argmax(splits == split)) for split in range(len(SPLITS))}
    ids = [f"{SPLITS[split]}/{row - starts[split]}" for row, split in enumerate(splits)]
    return Pool(
        mapped(entry / "pixels.npy"), labels.astype(np.float64 if task.regression else np.int64), ids, None, splits
    )
