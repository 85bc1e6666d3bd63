"""Diabetic Retinopathy photographs, in the layouts of their public releases. Grades run from 0 to 4."""

import re
from pathlib import Path

import numpy as np

from fedekd_app.config.site import Site
from fedekd_app.data.images.image_files import files_under, read_images
from fedekd_app.data.pool import TRAIN, Pool
from fedekd_app.data.splits.declared import split_named
from fedekd_app.data.tables.sheets import read_sheet
from fedekd_app.data.text import column_key
from fedekd_app.datasets.copies import near_copies
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

_GRADE_FOLDERS = ("no dr", "mild", "moderate", "severe", "proliferate dr")
_IMAGE, _GRADE = ("image", "id_code", "Image name"), ("level", "diagnosis", "Retinopathy grade")
_LABEL_FILE = re.compile(r"(trainlabels|train|.*training labels)\.csv", re.IGNORECASE)
_ONE_EYE = re.compile(r"_(left|right)$", re.IGNORECASE)
_SUFFIXES = (".jpeg", ".jpg", ".png", ".tif", ".tiff")
_DEPTH = 6
_COPIES = 0.9  # below this correlation, the optic disc makes different eyes look alike


def read_retinopathy(folder: Path, task: Task, cache: Path) -> Pool:
    """Only a release's training images are read: the others' labels are not all public."""
    assert task.image
    root = folder / "diabetic-retinopathy" if (folder / "diabetic-retinopathy").is_dir() else folder
    nearby = [
        path
        for depth in range(_DEPTH)
        for path in sorted(root.glob("*/" * depth + "*"))
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    ]
    by_grade = [path.parent for path in nearby if column_key(path.name) == _GRADE_FOLDERS[0] and path.is_dir()]
    if by_grade:
        graded = _by_folder(min(by_grade, key=lambda parent: split_named(parent.name) not in (TRAIN, None)))
    elif labels := next((path for path in nearby if _LABEL_FILE.fullmatch(path.name) and path.is_file()), None):
        graded = _by_label_file(root, labels)
    else:
        raise DataError(
            "Diabetic Retinopathy cannot be downloaded for you. Unpack Kaggle's 2015 release (trainLabels.csv), "
            f"APTOS 2019 (train.csv), IDRiD, or folders named by grade into {folder / 'diabetic-retinopathy'}, "
            "or name its folder in data.dir"
        )
    files = [file for file, _ in graded]
    pixels = read_images(root, files, task.image, Site(), cache).pixels
    by_eye = any(_ONE_EYE.search(file.stem) for file in files)
    patients = np.array([_ONE_EYE.sub("", file.stem) for file in files]) if by_eye else near_copies(pixels, _COPIES)
    return Pool(pixels, np.array([grade for _, grade in graded], np.float64), [file.name for file in files], patients)


def _images(root: Path) -> list[Path]:
    return [file for file in files_under(root, Site()) if file.suffix.lower() in _SUFFIXES]


def _by_folder(root: Path) -> list[tuple[Path, float]]:
    folders = {file: file.relative_to(root).parts[0] for file in _images(root) if file.parent != root}
    if unknown := [name for name in folders.values() if column_key(name) not in _GRADE_FOLDERS]:
        raise DataError(
            f"{root / unknown[0]} is not a grade: expected No_DR, Mild, Moderate, Severe and Proliferate_DR"
        )
    return [(file, _GRADE_FOLDERS.index(column_key(name))) for file, name in folders.items()]


def _by_label_file(root: Path, labels: Path) -> list[tuple[Path, float]]:
    sheet = read_sheet(labels, Site(), [_IMAGE, _GRADE])
    image, grade = sheet.find(*_IMAGE), sheet.find(*_GRADE)
    if image is None or grade is None:
        raise sheet.lacks(" or ".join(map(repr, _IMAGE if image is None else _GRADE)), "use the release's own file")
    grades = sheet.codes(grade, list("01234"))
    if np.isnan(grades).any():
        raise sheet.error(grade, int(np.isnan(grades).argmax()), "is a missing grade")

    def closeness(file: Path) -> tuple[bool, int]:
        """IDRiD's test images and those of its other two parts reuse the training images' names."""
        folders = file.relative_to(root).parts[:-1]
        return "train" in "/".join(folders).lower(), sum(parent in labels.parents for parent in file.parents)

    by_name = {file.stem: file for file in sorted(_images(root), key=closeness)}

    def find(name: str) -> Path:
        if name.strip() not in by_name:
            raise ValueError(f"is not among the images under {root}")
        return by_name[name.strip()]

    return list(zip(sheet.convert(image, find, object), grades, strict=True))
