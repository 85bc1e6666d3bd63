"""Diabetic Retinopathy photographs, in the layouts of their public releases. Grades run from 0 to 4."""

import re
from pathlib import Path

import numpy as np

from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data.cells import column_key
from fedekd_app.data.imagefiles import entries, files_under, read_images
from fedekd_app.data.pool import Pool
from fedekd_app.data.sheets import read_sheet
from fedekd_app.errors import DataError

_GRADE_FOLDERS = ("no dr", "mild", "moderate", "severe", "proliferate dr")
_COLUMNS = {"image": ("image", "id_code", "Image name"), "grade": ("level", "diagnosis", "Retinopathy grade")}
_LABEL_FILE = re.compile(r"(trainlabels|train|.*training labels)\.csv", re.IGNORECASE)
_ONE_EYE = re.compile(r"_(left|right)$", re.IGNORECASE)
_SUFFIXES = (".jpeg", ".jpg", ".png", ".tif", ".tiff")
_DEPTH = 3


def read_retinopathy(folder: Path, task: Task, cache: Path) -> Pool:
    """Only a release's training images are read: the others' labels are not all public."""
    assert task.image
    root = folder / "diabetic-retinopathy" if (folder / "diabetic-retinopathy").is_dir() else folder
    nearby = [
        path
        for depth in range(_DEPTH)
        for path in sorted(root.glob("*/" * depth + "*"))
        if not path.name.startswith(".")
    ]
    if by_grade := next((path.parent for path in nearby if column_key(path.name) == _GRADE_FOLDERS[0]), None):
        graded = _by_folder(by_grade)
    elif labels := next((path for path in nearby if _LABEL_FILE.fullmatch(path.name)), None):
        graded = _by_label_file(root, labels)
    else:
        raise DataError(
            "Diabetic Retinopathy cannot be downloaded for you. Unpack Kaggle's 2015 release (trainLabels.csv), "
            f"APTOS 2019 (train.csv), IDRiD, or folders named by grade into {folder / 'diabetic-retinopathy'}, "
            "or name its folder in data.dir"
        )
    files = [file for file, _ in graded]
    pixels, _ = read_images(root, files, task.image, Site(), cache)
    patients = np.array([_ONE_EYE.sub("", file.stem) for file in files])
    return Pool(pixels, np.array([grade for _, grade in graded], np.float64), [file.name for file in files], patients)


def _by_folder(root: Path) -> list[tuple[Path, float]]:
    folders = [path for path in entries(root) if path.is_dir()]
    if unknown := [folder for folder in folders if column_key(folder.name) not in _GRADE_FOLDERS]:
        raise DataError(f"{unknown[0]} is not a grade: expected No_DR, Mild, Moderate, Severe and Proliferate_DR")
    return [(file, _GRADE_FOLDERS.index(column_key(folder.name))) for folder in folders for file in files_under(folder)]


def _by_label_file(root: Path, labels: Path) -> list[tuple[Path, float]]:
    sheet = read_sheet(labels, Site(), _COLUMNS)
    grades = sheet.codes("grade", {str(grade): grade for grade in range(5)}, required=True)
    images = [file for file in files_under(root) if file.suffix.lower() in _SUFFIXES]
    # IDRiD's test images reuse the training images' names.
    by_name = {file.stem: file for file in sorted(images, key=lambda file: "train" in file.parent.name.lower())}
    for name in sheet.columns["image"]:
        if name.strip() not in by_name:
            raise sheet.error("image", name, f"is not among the images under {root}")
    return [(by_name[name.strip()], grade) for name, grade in zip(sheet.columns["image"], grades, strict=True)]
