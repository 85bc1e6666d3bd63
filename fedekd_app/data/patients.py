"""Which samples are one patient's, and what else looks as if it might say so."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data import identifiers
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import ask
from fedekd_app.data.splits.partition import divided_patients
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import MISSING, folded, id_key, words
from fedekd_app.errors import DataError

_ID = r"(id|ids|uid|no|nr|nbr|num|number|nummer|code|key|identifier)"
#: Matched against a column's name without its spaces. The earlier pattern wins.
_PATIENT_COLUMNS = [
    re.compile(r"(patient|subject)(id)?"),
    re.compile(
        rf"(anon|anonymi[sz]ed|unique|pseudo)?((patient|patienten|paciente|paziente|subject|participant|person){_ID}?"
        rf"|(pat|pt|subj|sub|member|individual|nhs|chi|medicalrecord){_ID}|id(patient|paciente|paziente|subject)"
        r"|mrn|pid|usubjid|pseudonym|patientname)"
    ),
    re.compile(rf"(record|case|lesion){_ID}"),
]
_ID_LIKE = re.compile(
    r"(.* )?(u?id|no|nr|nbr|number|identifier|mrn|accession|name)|id .*|patient|subject|case|study|lesion|index"
    r"|unnamed 0|.*nummer|(study|visit|exam|scan|sample|encounter|admission|stay|slide|series|image|lesion|eye)u?id"
)
_CODED = re.compile(r"[A-Za-z]{1,8}[-_ ]?\d+|[\da-f-]{12,}", re.IGNORECASE)
_IN_PATHS = [
    re.compile(r"(?<![a-z])((?:patient|subject|subj|sub|participant|person|pat|pt|case)[-_ ]?\d+)", re.IGNORECASE),
    re.compile(r"([^/]+)[-_ ](?:left|right|od|os)(?:\.\w+)?$", re.IGNORECASE),
]
#: What might be a patient in an image's path.
_HINTS = (
    r"([^/]+)/[^/]+$",  # its folder
    r"(?i)(?:^|/)(?:left|right|od|os|l|r)[-_ ]([^/]*?\d+)[^/]*$",  # what follows the side
    r"([^/_ -]+)[-_ ][^/]*$",  # its name up to the first separator
    r"(?:^|/)(?![\da-f-]{10,}\.)([^/\d]*\d+)[^/.\d][^/]*$",  # or to the end of its first number, unless it is a hash
    r"([^/]+)[-_ ][^/]*$",  # or to the last separator
    r"^((?:.*/)?(?![\da-f-]{10,}\.)[^/\d]*\d+)[^/]*$",  # an image, with the altered copies beside it
)
_NOT_PATIENTS = re.compile(
    r".*\b(zip|zipcode|postcode|postal|post code|plz|cap|fips|icd\w*|diag\w*|dx|drg|cpt|atc|procedure|drug|medication"
    r"|gene|type|ward|bed|room|department|source|disposition|doctor|physician|surgeon|reader|scanner)\b.*"
)
_EXPONENT = re.compile(r"\s*\d([.,]\d+)?E\+\d+\s*", re.IGNORECASE)
FEWEST = 5  # distinct values; fewer are wards, scanners or readers, and could not fill the splits
_LARGEST_SHARE = 0.25  # of the samples; a value with more is a visit's number or a diagnosis

log = logging.getLogger("fedekd.site")


def patient_column(sheet: Sheet, taken: Collection[int]) -> int | None:
    site = sheet.site
    if isinstance(site.patient, tuple):  # `with_column` reads these, which may be inputs too
        return None
    if site.patient:
        column = sheet.require(site.patient, "correct the site's patient")
        if column in taken:
            raise DataError(f"the patient column {site.patient!r} cannot also be an input or the target")
        return column
    if site.patient is False or site.patient_pattern:
        return None
    names = {column: words(sheet.name(column)) for column in range(len(sheet.header))}
    for pattern in _PATIENT_COLUMNS:
        found = [column for column, name in names.items() if pattern.fullmatch(name.replace(" ", ""))]
        if found := [column for column in found if column not in taken]:
            return min(found, key=lambda column: len(sheet.text(column).unique()))
    return None


def id_like(sheet: Sheet, taken: Collection[int]) -> list[int]:
    return [
        column
        for column, cells in sheet.sample.items()
        if column not in taken
        and (_ID_LIKE.fullmatch(words(sheet.header[column])) or all(map(_CODED.fullmatch, cells)))
    ]


def ids_in(sheet: Sheet, column: int) -> np.ndarray:
    """With "" for a missing id."""
    return sheet.convert(column, lambda text: "" if (key := id_key(text)) in MISSING else key, object)


def _repeats(keys: np.ndarray) -> bool:
    """Whether these could be patients who have several samples."""
    sizes = pd.Series(keys[keys != ""], dtype=object).value_counts().to_numpy()
    many = max(FEWEST, sizes.sum() ** 0.5 / 2) <= len(sizes) < sizes.sum()
    return bool(many and sizes.max() < _LARGEST_SHARE * sizes.sum())


def repeated_ids(sheet: Sheet, columns: Collection[int]) -> dict[str, np.ndarray]:
    columns = [column for column in columns if not _NOT_PATIENTS.fullmatch(words(sheet.header[column]))]
    distinct = {column: len(sheet.text(column).unique()) for column in columns}
    keys = {sheet.header[column]: ids_in(sheet, column) for column in columns if distinct[column] < len(sheet)}
    return {name: ids for name, ids in keys.items() if _repeats(ids)}


def repeated_numbers(sheet: Sheet, columns: Collection[int]) -> dict[str, np.ndarray]:
    """Long numbers under any name, which lie closer together, or repeat more often, than measurements do."""
    found = {}
    for column in columns:
        cells = [cell for cell in sheet.sample[column] if cell]
        long = cells and all(re.fullmatch(r"\d{5,18}", cell, re.ASCII) for cell in cells)
        if not long or _NOT_PATIENTS.fullmatch(words(sheet.header[column])):
            continue
        if all(re.fullmatch(r"(19|20)\d\d[01]\d([0-3]\d)?|\d+0", cell) for cell in cells):  # dates, or rounded
            continue
        numbers, keys = np.array(list(map(int, cells))), ids_in(sheet, column)
        sizes = np.unique(keys[keys != ""], return_counts=True)[1]
        spread = np.ptp(np.quantile(numbers, [0.25, 0.75]))
        by_chance = sizes.sum() ** 2 / 2 / max(2 * spread, 1)
        serial = np.ptp(numbers) < numbers.min() / 100
        if _repeats(keys) and (serial or (sizes * (sizes - 1) / 2).sum() > 5 * by_chance + 5):
            found[sheet.header[column]] = keys
    return found


def with_column(pool: Pool, sheet: Sheet, column: int | None, others: Collection[int]) -> Pool:
    """`others` are the id-like columns."""
    site = sheet.site
    if isinstance(site.patient, tuple):
        columns = [sheet.require(name, "correct the site's patient") for name in site.patient]
        sheet.preload(columns)
        written = identifiers.written(None, *(sheet.text(column).tolist() for column in columns))
        pool = replace(pool, patient_names=np.array(written, object))
        keys = np.array(list(map("|".join, zip(*(ids_in(sheet, column) for column in columns), strict=True))), object)
        return _with_patients(pool, keys, f"columns {', '.join(site.patient)}")
    if site.patient is not False:
        advice = 'column {0!r} repeats like an id. If it marks a patient or a lesion, set the site\'s patient = "{0}"'
        repeated = repeated_ids(sheet, set(others) - {column})
        repeated |= {} if site.patient else repeated_numbers(sheet, sheet.sample.keys() - {column})
        pool = replace(pool, possible_patients={advice.format(name): ids for name, ids in repeated.items()})
    if column is None:
        return pool
    written = identifiers.written(site.patient_pattern, sheet.text(column).tolist())
    pool = replace(pool, patient_names=np.array(written, object))
    name, keys = sheet.header[column], ids_in(sheet, column)
    if rounded := [text for text in sheet.text(column).unique().tolist() if _EXPONENT.fullmatch(text)]:
        ask(
            "rounded ids",
            f"{sheet.cell(column, sheet.text(column).tolist().index(rounded[0]))}: {rounded[0]!r} looks like an id "
            "that a spreadsheet has rounded, so different patients may now share one. Export the column again, as text",
        )
    if site.patient_pattern:
        return _with_patients(pool, _extract(site.patient_pattern, sheet.text(column).tolist()), "patient-pattern")
    if not site.patient and not _PATIENT_COLUMNS[0].fullmatch(words(name).replace(" ", "")):
        return _with_found(pool, keys, f"column {name!r}") or pool
    if (keys == "").any():
        problem = "is missing, so this row's split cannot be chosen safely: fill it in, or set the site's patient"
        raise sheet.error(column, int((keys == "").argmax()), problem)
    return _with_patients(pool, keys, f"column {name!r}")


def with_images(pool: Pool, site: Site, paths: Sequence[str], tagged: Sequence[str], depth: int | None = None) -> Pool:
    """Patients from the images themselves, where no column joined any samples.

    `tagged` are their DICOM PatientIDs. In class folders, `depth` is how many folders name the split and the class.
    """
    if site.patient is False or (pool.patients is not None and (site.patient or len(set(pool.patients)) < len(pool))):
        return pool
    if site.patient_pattern:
        names = [path.rpartition("/")[2] for path in paths]
        written = identifiers.matched(site.patient_pattern, pool.ids or paths, names, paths)
        pool = replace(pool, patient_names=np.array(written, object))
        return _with_patients(pool, _extract(site.patient_pattern, pool.ids or paths, names, paths), "patient-pattern")
    unique = None if pool.patients is None else pool
    for source, keys in _found_in_images(paths, tagged, depth):
        found = _with_found(pool, keys, source)
        if found and len(set(keys) - {""}) < np.count_nonzero(keys != ""):
            return found
        unique = unique or found  # anonymisers may give every file an id of its own, so the search goes on
    if not (hint := _hint(paths, pool.targets)):
        return unique or pool
    pattern, keys = hint
    row = int((keys != "").argmax())
    advice = (
        f"if paths such as {paths[row]!r} show the patient, here {keys[row]!r}, "
        f"set the site's patient-pattern = '{pattern}'"
    )
    return replace(unique or pool, possible_patients={**pool.possible_patients, advice: keys})


def likely_pattern(paths: Sequence[str], targets: np.ndarray, depth: int | None) -> tuple[str, np.ndarray] | None:
    """A `patient-pattern` that fits every path, and what it finds, where no patients would be found without one."""
    if any(len(set(keys)) < len(keys) for _, keys in _found_in_images(paths, (), depth)):
        return None
    return hint if (hint := _hint(paths, targets)) and "" not in hint[1] else None


def _hint(paths: Sequence[str], targets: np.ndarray) -> tuple[str, np.ndarray] | None:
    labels = pd.factorize(targets)[0] if targets.ndim == 1 else np.arange(len(paths))
    partial = None
    for pattern in _HINTS:
        keys = _search(re.compile(pattern), paths)
        if _repeats(keys) and not np.array_equal(pd.factorize(keys)[0], labels):  # which would make them classes
            if "" not in keys:
                return pattern, keys
            partial = partial or (pattern, keys)
    return partial


def _found_in_images(
    paths: Sequence[str], tagged: Sequence[str], depth: int | None
) -> Iterator[tuple[str, np.ndarray]]:
    if any(tagged):
        yield "DICOM's PatientID", np.array(list(map(folded, tagged)), object)
    for pattern in _IN_PATHS:
        keys = _search(pattern, paths)
        if 2 * np.count_nonzero(keys != "") >= len(keys):
            yield f"paths such as {paths[int((keys != '').argmax())]!r}", keys
    folders = [PurePosixPath(path).parts[depth:-1] for path in paths] if depth else []
    for level in range(max(map(len, folders), default=0)):
        keys = np.array([folded(own[level]) if len(own) > level else "" for own in folders], object)
        if len(set(keys) - {""}) >= FEWEST:
            yield f"subfolders such as {next(own[level] for own in folders if len(own) > level)!r}", keys
            return


def _search(pattern: re.Pattern[str], texts: Sequence[str]) -> np.ndarray:
    """A pattern's groups, or its whole match, in each text; "" where it does not match."""
    matches = (pattern.search(text.replace("\\", "/")) for text in texts)
    return np.array([folded(" ".join(match.groups("") or [match[0]])) if match else "" for match in matches], object)


def _extract(pattern: str, *forms: Sequence[str]) -> np.ndarray:
    """From the first form of the samples' names in all of which the pattern finds something."""
    tried = [_search(re.compile(pattern), texts) for texts in forms]
    keys, texts = min(zip(tried, forms, strict=True), key=lambda pair: np.count_nonzero(pair[0] == ""))
    if (keys == "").any():
        raise DataError(f"patient-pattern '{pattern}' finds no patient in {texts[int((keys == '').argmax())]!r}")
    return keys


def _with_patients(pool: Pool, keys: np.ndarray, source: str, ids: np.ndarray | None = None) -> Pool:
    return replace(pool, patients=keys, patients_from=source, patient_ids=ids)


def _with_found(pool: Pool, keys: np.ndarray, source: str) -> Pool | None:
    """Patients that the site did not ask for are taken only where they are enough to fill the splits."""
    blank = keys == ""
    count = len(pd.unique(keys[~blank]))
    if count == len(keys):  # numbered in order, which splits them as if there were no patients
        return _with_patients(pool, np.arange(len(keys)), source, keys)
    if count < FEWEST:
        if count < np.count_nonzero(~blank):
            ask(
                "few patients",
                f"only {count} distinct value(s) are in {source}, so they are not taken for patients, and one may span "
                "splits. Set the site's patient or patient-pattern, or patient = false",
            )
        return None
    if pool.splits is not None and divided_patients(keys[~blank], pool.splits[~blank]):
        advice = f"see {source}. Correct the source's own splits; or, if these are no patients, set patient = false"
        return replace(pool, possible_patients={**pool.possible_patients, advice: keys})
    if blank.any():
        log.warning("%d sample(s) have no patient in %s; each counts as a patient of its own", blank.sum(), source)
        return _with_patients(
            pool, np.where(blank, [f"(sample {row})" for row in range(len(keys))], keys), source, keys
        )
    return _with_patients(pool, keys, source)
