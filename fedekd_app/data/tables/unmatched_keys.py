"""Entries in a site's keys that match nothing in its labelled data, and so may be mistakes."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from fedekd_app.config.site import Site
from fedekd_app.data.tables.categories import ask_of_merged_codes
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import column_key, split_list
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

log = logging.getLogger("fedekd.site")


def check_names(sheet: Sheet, task: Task) -> None:
    """Each key that goes by column must name one."""
    site = sheet.site
    named: dict[str, Iterable[str]] = {
        "missing": site.missing if isinstance(site.missing, dict) else (),
        "values": [name for name in site.values if column_key(name) != column_key(task.target_name)],
        "units": site.units,
        "lists": site.lists,
        "parts": site.parts,
        "fill-down": site.fill_down,
    }
    for key, names in named.items():
        for name in names:
            if not sheet.places(name) and name not in site.lacks:
                raise sheet.lacks(repr(name), f"correct the site's {key}")
    headings = {column_key(name) for cells in map(sheet.source, range(len(sheet.header))) for name in cells.header}
    for own, shared in site.rename.items():
        if column_key(own) not in headings | set(map(column_key, sheet.header)):
            instead = f", so its column {shared!r} is read as it is" if sheet.places(shared) else ""
            log.warning("%s has no column %r, which the site's rename gives%s", sheet.path, own, instead)


def check_columnless(path: Path, task: Task, site: Site) -> None:
    """Class folders have only their names to map, and an npz has nothing."""
    for name in site.values:
        if not path.is_dir() or column_key(name) != column_key(task.target_name):
            folders = f": class folders' names go in values.{task.target_name}" if path.is_dir() else ""
            raise DataError(f"{path} has no columns, so the site's values.{name} cannot apply{folders}")


def check_entries(sheet: Sheet, numeric: Collection[int], others: Collection[int]) -> None:
    """`others` are the columns in use that are not read as numbers."""
    for column in others:
        if sheet.conversions(column):
            raise DataError(f"the site's units name {sheet.name(column)!r}, which the task does not take as a number")
    for column in (*numeric, *others):
        if not (recoding := sheet.recoding(column)) or (column in sheet.outcome and len(sheet.outcome) > 1):
            continue
        entry, missing = sheet.entry_for(column), sheet.missing(column)
        cells = sheet.stored(column)
        entries = {text: entry(text) for text in cells.unique().tolist()}
        for key in recoding.entries if column in others and not sheet.value_labels(column) else ():
            texts = [text for text, own in entries.items() if own == key]
            ask_of_merged_codes(sheet, column, cells, texts, f"made {recoding.entries[key]!r}", "the site's values")
        used = {*entries.values(), *(recoding.key(item) for text in entries for item in split_list(text))}
        # Where every cell has an entry, one more can do no harm.
        passed = [text for text, key in entries.items() if key is None and not missing.matches(text)]
        if passed and (idle := [key for key in recoding.entries if key not in used]):
            log.warning(
                "%s, column %r has no cell %s, which the site's values give. Cells such as %r are read as they are",
                *(sheet.path, sheet.header[column], " or ".join(map(repr, idle[:5])), passed[0][:40]),
            )
    for column, added in enumerate(sheet.added, len(sheet.layout.header)):
        listed = any(
            added.name.startswith(f"{sheet.name(at)}: ") for own in sheet.site.lists for at in sheet.places(own)
        )
        if listed and column in (*numeric, *others) and "1" not in added.texts.categories:
            log.warning(
                "%s never lists %r. If it is spelt otherwise here, the site's values can say so", sheet.path, added.name
            )
