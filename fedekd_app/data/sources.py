"""A site's own files as a pool: class folders, a label file that lists images, an npz, or a table."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedekd_app.config.groups import levels_of
from fedekd_app.config.site import Site
from fedekd_app.data import patients
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.images.image_files import files_under, fit_array, read_images, warn_of_blanks
from fedekd_app.data.images.image_lists import IMAGE_COLUMNS, ImageFolder, listed_images, one_row_an_image
from fedekd_app.data.images.npz import channels_last, read_npz
from fedekd_app.data.images.pictures import Shape, blank
from fedekd_app.data.labels import LabelColumns, folder_target, target_names
from fedekd_app.data.pool import NO_OUTCOME, NO_PARTNER, SPLITS, Pool, mapped
from fedekd_app.data.splits.declared import numbered_folds, read_splits, split_column, split_named
from fedekd_app.data.tables import joins, unmatched_keys
from fedekd_app.data.tables.formats.delimited import SHEETS
from fedekd_app.data.tables.rows import input_columns, read_rows, widened
from fedekd_app.data.tables.sheets import Sheet, read_sheet
from fedekd_app.data.text import Vocabulary, folded
from fedekd_app.errors import DataError
from fedekd_app.evaluation.subgroups import bands
from fedekd_app.tasks.task import Task

_COLUMN_KEYS = ("patient", "split_column", "image_column", "groups", "join", "units")
_UNGROUPED = "%s has no column %r of the task's groups, so its patients are in none of them. %s"

log = logging.getLogger("fedekd.site")


def is_table(source: Path | pd.DataFrame) -> bool:
    return isinstance(source, pd.DataFrame) or (source.suffix.lower() in SHEETS and source.is_file())


def read_labelled(path: Path | pd.DataFrame, task: Task, site: Site, cache: Path) -> Pool:
    check_kind(path, task)
    if not task.image:
        pool = _labelled_sheet(path, held := task.without(site.lacks), site, cache)
        own = tuple(place for place, name in enumerate(task.columns) if name in site.own_columns)
        return replace(pool, inputs=widened(task, held, pool.inputs), own=own)
    if isinstance(path, pd.DataFrame) or not (path.is_dir() or path.suffix.lower() == ".npz"):
        return _labelled_sheet(path, task, site, cache)
    if task.measures and task.target_shape:
        raise DataError(
            f"{path} has no columns, and a {task.kind} task's outcome takes several: list the images in a CSV"
        )
    for key in (*_COLUMN_KEYS, *([] if path.is_dir() else ["patient_pattern"])):
        if getattr(site, key):
            raise DataError(
                f"{path} has no columns, so the site's {key.replace('_', '-')} setting cannot apply: "
                "list the images in a CSV"
            )
    unmatched_keys.check_columnless(path, task, site)
    for name in task.groups:
        log.warning(_UNGROUPED, path, name, "A CSV that lists the images can give it")
    return _class_folders(path, task, task.image, site, cache) if path.is_dir() else _npz(path, task, task.image, cache)


def read_unlabelled(path: Path, task: Task, site: Site, cache: Path) -> Pool:
    """A table, an .npy of images, or any source that `list_images` takes."""
    check_kind(path, task)
    ids = None
    if not task.image:
        sheet, inputs = read_table(path, task, site)
        ids = sheet.ids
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
        decoded = read_images(path / "unlabelled", files, task.image, site, cache)
        ids, inputs = [names[position] for position in decoded.kept], decoded.pixels
    return Pool(inputs, np.zeros((len(inputs), *task.target_shape), task.target_type), ids)


def read_table(path: Path | pd.DataFrame, task: Task, site: Site) -> tuple[Sheet, np.ndarray]:
    """A table's samples and their inputs."""
    check_kind(path, task)
    held = task.without(site.lacks)
    sheet, inputs = read_rows(read_sheet(path, _alone(site), [[name] for name in held.columns]), held)
    return sheet, widened(task, held, inputs)


def list_images(path: Path | pd.DataFrame, site: Site) -> tuple[list[str], list[Path]]:
    """The names and files of a folder's images, of those that a table lists, or of one image."""
    if isinstance(path, Path) and path.is_dir():
        files = list(files_under(path, site))
        return [file.relative_to(path).as_posix() for file in files], files
    if isinstance(path, Path) and path.suffix.lower() not in SHEETS:
        return [path.name], [path]
    sheet = read_sheet(path, _alone(site), [_image_names(site)])
    if site.image_column and sheet.find(site.image_column) is None:  # that is the labelled file's name for it
        sheet = replace(sheet, site=site.model_copy(update={"image_column": None}))
    return listed_images(sheet)[2:]


def open_npy(path: Path) -> np.ndarray:
    try:
        images = mapped(path)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"cannot read {path} as an .npy file: {error}") from None
    return channels_last(images, str(path))


def check_kind(path: Path | pd.DataFrame, task: Task) -> None:
    if isinstance(path, pd.DataFrame):
        return
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if not task.image and (path.is_dir() or path.suffix.lower() in (".npz", ".npy", ".png", ".jpg", ".jpeg")):
        raise DataError(f"{path} is not a table, and the task has columns rather than images: name the table's file")


def _alone(site: Site) -> Site:
    """Inputs are read without the second file, which holds only labels."""
    return site.model_copy(update={"join": None})


def _image_names(site: Site) -> Sequence[str]:
    return [site.image_column] if site.image_column else IMAGE_COLUMNS


def _labelled_sheet(path: Path | pd.DataFrame, task: Task, site: Site, cache: Path) -> Pool:
    inputs = [_image_names(site)] if task.image else [[name] for name in task.columns]
    sheet = read_sheet(path, site, [*inputs, target_names(task)])
    taken = input_columns(sheet, task)
    labels = LabelColumns.of(sheet, task)
    sheet = labels.marked(sheet)
    numeric, taken = taken[: len(task.numeric)], [*taken, *labels.columns]
    groups = _group_columns(sheet, task, site)
    unmatched_keys.check_names(sheet, task)
    declared, ids = split_column(sheet, taken), patients.id_like(sheet, taken)
    sheet.preload([*taken[len(numeric) :], *groups.values(), *ids, *([] if declared is None else [declared])], numeric)
    patient = patients.patient_column(sheet, taken)
    others = [*labels.columns, *groups.values(), *(column for column in (declared, patient) if column is not None)]
    sheet = joins.settled(sheet, taken[: len(task.columns)], others)
    measured = [*numeric, *([] if labels.measured is None else [labels.measured])]
    unmatched_keys.check_entries(sheet, measured, [column for column in taken if column not in measured])
    unlabelled = labels.unlabelled(sheet)
    left_out = {NO_PARTNER: len(sheet.layout.lines) - len(sheet), NO_OUTCOME: int(unlabelled.sum())}
    sheet = sheet.keep(~unlabelled)

    def finished(pool: Pool, sheet: Sheet) -> Pool:
        splits = None if declared is None else read_splits(sheet, declared)
        named = {name: _groups(sheet, column, task.groups.get(name, ())) for name, column in groups.items()}
        others = [column for column in ids if column != declared]
        numbered = declared is not None and bool(numbered_folds(sheet, declared))
        pool = replace(pool, splits=splits, groups=named, numbered_folds=numbered, left_out=left_out)
        return patients.with_column(pool, sheet, patient, others)

    if not task.image:
        if site.patient_pattern and patient is None:
            raise DataError(
                f"{sheet.path} lists no images, so patient-pattern needs the site's patient to name a column"
            )
        sheet, rows = read_rows(sheet, task, labels.measured)
        targets: np.ndarray = labels.read(sheet, rows[:, -1] if task.measures else None).astype(task.target_type)
        return finished(Pool(rows[:, : len(task.columns)], targets, sheet.ids), sheet)

    sheet, column, names, files = listed_images(sheet, taken)
    targets = labels.read(sheet).astype(task.target_type)
    splits = None if declared is None else read_splits(sheet, declared)
    first, targets = one_row_an_image(sheet, column, files, targets, splits, merges=task.has_classes)
    decoded = read_images(sheet.path, [files[row] for row in first], task.image, site, cache)
    rows = first[decoded.kept]
    pool = finished(Pool(decoded.pixels, targets[decoded.kept], [names[row] for row in rows]), sheet.keep(rows))
    root = ImageFolder.beside(sheet).root
    paths = [
        (files[row].relative_to(root) if files[row].is_relative_to(root) else files[row]).as_posix() for row in rows
    ]
    return patients.with_images(pool, site, paths, decoded.patients)


def _group_columns(sheet: Sheet, task: Task, site: Site) -> dict[str, int]:
    """The task's, and then any others of the site's own."""
    shared = {name: column for name in task.groups if (column := sheet.find(name)) is not None}
    for name in (name for name in task.groups if name not in shared):
        log.warning(_UNGROUPED, sheet.path, name, "If it has another name here, the site's rename can say so")
    own = {name: sheet.require(name, "correct the site's groups") for name in site.groups}
    return shared | {name: column for name, column in own.items() if column not in shared.values()}


def _groups(sheet: Sheet, column: int, declared: Sequence[str | float]) -> np.ndarray:
    if declared and isinstance(declared[0], str):
        codes = sheet.codes(column, levels := levels_of(declared))
        return np.asarray(np.array([*levels, ""], object)[np.nan_to_num(codes, nan=-1).astype(int)])
    if declared:
        return bands(sheet.numbers([column])[:, 0], declared)
    missing, spellings = sheet.missing(column), dict[str, str]()
    return sheet.convert(
        column, lambda text: "" if missing.matches(text) else spellings.setdefault(folded(text), text.strip()), object
    )


def _class_folders(root: Path, task: Task, shape: Shape, site: Site, cache: Path) -> Pool:
    """`class/…`, or `split/class/…`. For regression, a folder's name is its images' target."""
    if task.target_shape:
        raise DataError(f"{root} is a folder, which gives an image one class: for multi-label, name a label file")
    classes, files = Vocabulary(task.classes), list(files_under(root, site))
    parts = [file.relative_to(root).parts for file in files]
    splits = {name: split_named(name) for name in {own[0] for own in parts}}
    by_split = all(split is not None and classes.find(name) is None for name, split in splits.items())
    depth, labels = 1 + by_split, dict[str, float]()
    for file, own in zip(files, parts, strict=True):
        if len(own) <= depth:
            raise DataError(
                f"{file} is in no class folder; use one folder a class, or give a label file as the site's data"
            )
        if (name := own[depth - 1]) not in labels:
            if (label := folder_target(name, classes, task, site)) is None:
                expected = "a number" if task.measures else f"one of the task's classes: {', '.join(task.classes)}"
                raise DataError(
                    f"the name of the folder {root.joinpath(*own[:depth])} is not {expected}. "
                    "The site's values.label can say what it means, and its ignore can leave it out"
                )
            labels[name] = label
    decoded = read_images(root, files, shape, site, cache)
    parts = [parts[position] for position in decoded.kept]
    targets: np.ndarray = np.array([labels[own[depth - 1]] for own in parts], task.target_type)
    ids = ["/".join(own) for own in parts]
    pool = Pool(decoded.pixels, targets, ids, splits=np.array([splits[own[0]] for own in parts]) if by_split else None)
    return patients.with_images(pool, site, ids, decoded.patients, depth)


def _npz(path: Path, task: Task, shape: Shape, cache: Path) -> Pool:
    def fill(entry: Path) -> None:
        parts = [
            (fit_array(images, shape), labels, np.full(len(labels), SPLITS.index(split)))
            for split, images, labels in read_npz(path)
        ]
        if len({labels.shape[1:] for _, labels, _ in parts}) > 1:
            raise DataError(f"{path}: the splits have different numbers of labels for an image")
        for name, arrays in zip(("pixels", "labels", "splits"), zip(*parts, strict=True), strict=True):
            np.save(entry / f"{name}.npy", np.concatenate(arrays))

    entry = cached(cache, [str(path.resolve()), shape], stamps([path]), fill)
    pixels, splits = mapped(entry / "pixels.npy"), np.load(entry / "splits.npy")
    targets = _npz_targets(path, task, np.load(entry / "labels.npy"))
    starts = {split: int(np.argmax(splits == split)) for split in range(len(SPLITS))}
    ids = [f"{SPLITS[split]}/{row - starts[split]}" for row, split in enumerate(splits)]
    warn_of_blanks([name for name, image in zip(ids, pixels, strict=True) if blank(image)], len(ids))
    return Pool(pixels, targets.astype(task.target_type), ids, None, splits)


def _npz_targets(path: Path, task: Task, labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "biuf" or not (task.target_shape or np.isfinite(labels).all()):
        raise DataError(f"{path}: labels must be finite numbers, not {labels.dtype} or missing values")
    binary = labels.shape[1:] == (task.outputs,) and (np.isin(labels, (0, 1, -1)) | np.isnan(labels)).all()
    if task.target_shape:
        if not binary:
            raise DataError(f"{path}: each image needs {task.outputs} labels, each 1, 0, or -1 or NaN for unknown")
        return np.where(labels == -1, np.nan, labels)
    if labels.ndim == 2:
        if not binary or ((labels != 0).sum(1) != 1).any() or (labels < 0).any():
            raise DataError(f'{path} has {labels.shape[1]} labels for an image: set task.kind = "multi-label"')
        labels = labels.argmax(1)
    if task.has_classes and (wrong := np.setdiff1d(labels, np.arange(task.outputs))).size:
        raise DataError(f"{path}: label {wrong[0]} is not an index into the task's {task.outputs} classes")
    return labels
