"""How one site's files are laid out, and the site keys that say so."""

import copy
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedekd_app.data import patients
from fedekd_app.data.images.image_files import files_under, mask_patterns
from fedekd_app.data.images.image_lists import IMAGE_COLUMNS, IMAGE_NAME, ImageFolder, image_column, listed_images
from fedekd_app.data.images.npz import read_npz
from fedekd_app.data.images.pictures import UnreadableError, blank, open_picture
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.source import Source
from fedekd_app.data.splits.declared import read_splits, split_like, split_named
from fedekd_app.data.tables.formats.delimited import SHEETS
from fedekd_app.data.tables.sheets import Sheet, read_sheet
from fedekd_app.data.text import column_key
from fedekd_app.errors import DataError

LARGEST_SIDE = 64  # for a network that is trained from scratch
ENCODERS_SIDE = 224
_SAMPLED_IMAGES = 12
_LABEL_FILE_DEPTH = 4
_LABEL_FILE = re.compile(r"train|label|truth|meta|entry", re.IGNORECASE)
_TWELVE_BITS = (0, 4095)
_GREY = 2  # how far a grey image's channels differ on average, after lossy compression


def survey(name: str, path: Path, given: Mapping[str, Any]) -> Source:
    """`given` are the site keys that the user has set."""
    if not path.exists():
        raise DataError(f"{path} does not exist")
    source = Source(name, Draft({"data": path, **copy.deepcopy(dict(given))}))
    if path.suffix.lower() == ".npz":
        parts = list(read_npz(path))
        source.images = [image.reshape(*image.shape[:2], -1) for image in parts[0][1][:_SAMPLED_IMAGES]]
        source.labels, source.has_splits = np.concatenate([labels for _, _, labels in parts]), len(parts) > 1
        return source
    if path.is_dir():
        _survey_folder(source, path)
    else:
        source.sheet = source.read(path)
    if source.sheet:
        _survey_sheet(source, source.sheet)
    if source.files:
        _sample_images(source)
    return source


def _survey_folder(source: Source, root: Path) -> None:
    draft, site = source.draft, source.site
    if not (files := list(files_under(root, site))):
        raise DataError(f"{root} holds no images; for tables, name each site's file")
    if masks := sorted(set(mask_patterns(files).values())):
        draft.guess("ignore", masks, "these look like segmentation masks")
        site = source.site
        files = list(files_under(root, site))
    tables = [path for depth in range(_LABEL_FILE_DEPTH) for path in sorted(root.glob("*/" * depth + "[!.~]*"))]
    lists, unread, idle, whole = [], [], [], ImageFolder(site.image_dir or root, site)
    for path in (path for path in tables if path.suffix.lower() in SHEETS and path.is_file()):
        try:
            sheet = read_sheet(path, site.model_copy(update={"join": None}))
            if len(sheet.sample) < 2 or "submission" in path.name.lower():
                continue
            if image_column(sheet, whole) is None:
                idle.append(sheet)
            else:
                lists.append(sheet)
        except DataError as error:
            unread += [] if path.suffix.lower() == ".txt" else [error]
    if lists:
        sheet = max(lists, key=lambda sheet: (bool(_LABEL_FILE.search(sheet.path.name)), len(sheet)))
        for other in (other for other in lists if other is not sheet):
            _join_patients(draft, sheet, other, whole)
        del draft.values["data"]
        draft.guess("data", sheet.path, "it lists the images")
        if sheet.path.parent != root and not _finds_images(sheet):
            draft.guess("image-dir", root, "the images are not beside the label file")
        source.sheet = source.read(sheet.path)
        return
    if (inner := Path(os.path.commonpath([file.parent for file in files]))) != root and any(
        file.parent != inner for file in files
    ):  # an archive often unpacks into a folder of its own
        del draft.values["data"]
        draft.guess("data", root := inner, "all the images are in this folder")
    parts = [file.relative_to(root).parts for file in files]
    source.has_splits = all(split_named(name) is not None for name in {own[0] for own in parts})
    loose = [file for file, own in zip(files, parts, strict=True) if len(own) <= 1 + source.has_splits]
    names = [] if loose else [own[source.has_splits] for own in parts]
    if unread and len(set(names)) < 2:
        raise unread[0]
    if idle and len(set(names)) < 2:
        raise idle[0].lacks("that names the images", "name it with --set image-column=NAME")
    if loose:
        raise DataError(f"{loose[0]} is in no class folder, and no table under {root} lists the images")
    source.files, source.labels = files, np.array(names, object)


def _join_patients(draft: Draft, chosen: Sheet, other: Sheet, folder: ImageFolder) -> None:
    """A release may keep its test split, or its patients, in a second file."""
    ours, theirs = image_column(chosen, folder), image_column(other, folder)
    named = [patients.patient_column(sheet, ()) is not None for sheet in (chosen, other)]
    if named != [False, True] or ours is None or theirs is None or len(other) < len(chosen) or "join" in draft.values:
        remedy = f"If it is a split, add its rows to {chosen.path.name}, with a split column."
        draft.remarks.append(f"{other.path.name} lists images too, and is not read. {remedy}")
        return
    key, own = chosen.header[ours], other.header[theirs]
    keys = {"join": other.path, "join-on": key} | ({"rename": {own: key}} if column_key(own) != column_key(key) else {})
    draft.extend(keys, "this second file names the patients")


def _finds_images(sheet: Sheet) -> bool:
    folder = ImageFolder.beside(sheet)
    column = image_column(sheet, folder)
    return column is not None and any(folder.candidates([name for name in sheet.sample[column] if name]))


def _survey_sheet(source: Source, sheet: Sheet) -> None:
    draft, folder = source.draft, ImageFolder.beside(sheet)
    if sheet.layout.header_line is None:
        draft.remarks.append(f"{sheet.path.name} seems to have no header, so its columns are named by their places.")
    named = sheet.site.image_column or any(all(map(IMAGE_NAME.fullmatch, cells)) for cells in sheet.sample.values())
    # Ids without extensions are sought among the files only where that is not a search of someone's whole home.
    likely = named or "data" in draft.guesses or sheet.site.image_dir or folder.has_images_nearby()
    if likely and (named or _finds_images(sheet)):
        sheet, column, _, source.files = listed_images(_with_missing_images(source, sheet))
        source.sheet, source.taken = sheet, [column]
        if column != sheet.find(*IMAGE_COLUMNS):
            draft.guess("image-column", sheet.header[column], "its cells name the images")
    for column in split_like(sheet, source.taken):
        source.taken.append(column)
        with suppress(DataError):
            source.has_splits = len(set(read_splits(sheet, column))) > 1
            if source.has_splits:
                draft.guess("split-column", sheet.header[column], "it looks like the source's own splits")
                break
    source.reread()
    for proposal in (proposal for column in source.columns.values() for proposal in column.proposals):
        if not proposal.guess.keys().isdisjoint({"fill-down", "parts"}):
            source.propose(proposal.key, proposal.text, proposal.guess, open=proposal.open)
    source.reread()
    names = Counter(column_key(column.name) for column in source.columns.values())
    if doubled := {place: own.name for place, own in source.columns.items() if names[column_key(own.name)] > 1}:
        source.taken += doubled
        draft.remarks.append(
            f"Left out, since several columns have the name: {', '.join(dict.fromkeys(doubled.values()))}"
        )


def _with_missing_images(source: Source, sheet: Sheet) -> Sheet:
    """A release's label file often lists more images than were downloaded."""
    folder = ImageFolder.beside(sheet)
    if (column := image_column(sheet, folder)) is not None:
        found = folder.candidates([name for text in sheet.text(column).unique() if (name := text.strip())])
        if 0 < (lost := sum(not files for files in found)) < len(found):
            source.draft.guess("skip-unreadable", True, f"{lost} of the {len(found)} listed images are not there")
            return read_sheet(sheet.path, source.site)
    return sheet


def _sample_images(source: Source) -> None:
    def sampled(window: tuple[float, float] | None) -> list[np.ndarray]:
        images = []
        for file in source.files[:: max(1, len(source.files) // _SAMPLED_IMAGES)]:
            with suppress(UnreadableError):
                image, patient = open_picture(file, 4 * LARGEST_SIDE, window)
                image, source.tagged = image.convert("RGB"), source.tagged or bool(patient)
                image.thumbnail((ENCODERS_SIDE, ENCODERS_SIDE))
                images.append(np.asarray(image))
        return images

    source.images = sampled(source.site.window)
    if not source.images:
        open_picture(source.files[0], LARGEST_SIDE, None)  # raises the cause
    if all(map(blank, source.images)) and not all(map(blank, sampled(_TWELVE_BITS))):
        source.draft.guess("window", _TWELVE_BITS, "the images look like 12-bit data")


def image_shape(images: list[np.ndarray], *, encoded: bool) -> tuple[int, int, int]:
    """Their own size where they are all alike and small, and otherwise a size that trains quickly on a CPU."""
    channels = 3 if any(np.ptp(image[..., :3], axis=2).mean() > _GREY for image in images) else 1
    longest = max(max(image.shape[:2]) for image in images)
    if encoded and longest >= 2 * LARGEST_SIDE:
        return channels, longest, longest
    (height, width), *others = {image.shape[:2] for image in images}
    if others or max(height, width) > LARGEST_SIDE:
        height = width = min(LARGEST_SIDE, longest)
    return channels, height, width
