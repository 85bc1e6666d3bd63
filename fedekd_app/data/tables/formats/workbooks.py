"""A table in a workbook. Its rows become lines, so that its layout is found as a text file's is."""

import csv
import io
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook

from fedekd_app.config.site import Site
from fedekd_app.data.tables.cells import MAX_BYTES, Sought, UnclearError, as_text
from fedekd_app.data.tables.formats.delimited import HEADER_WITHIN, Delimited, find_header, read_lines
from fedekd_app.data.text import folded
from fedekd_app.errors import DataError

_MAX_CELLS = 50_000_000


def read_workbook(path: Path, site: Site, sought: Sought) -> Delimited:
    """The sheet that the site names, or else the one that has the columns."""
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as book:
            names = [name for name in book.sheet_names if not site.sheet or folded(name) == folded(site.sheet)]
            if not names:
                raise DataError(f"{path} has no sheet {site.sheet!r}; it has: {', '.join(book.sheet_names)}")
            texts = {name: _as_lines(book.get_sheet_by_name(name)) for name in names}
    except (DataError, OSError):
        raise
    except Exception as error:  # calamine's errors share no narrower class with zipfile's
        raise DataError(f"cannot read {path} as a workbook: {error}") from None
    tops = {name: text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN] for name, text in texts.items() if text.strip()}
    # A sheet of notes has one column.
    found = {name: (find_header(path, top, sought, ",")[0], "," in top[0]) for name, top in tops.items()}
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise UnclearError(
            f"{path} has several sheets that could hold the data ({', '.join(best)}): set the site's sheet",
            {"sheet": max(best, key=lambda name: texts[name].count(","))},
        )
    return replace(read_lines(path, io.StringIO(texts[best[0]] if best else ""), site, sought, ","), typed=True)


def _as_lines(sheet: CalamineSheet) -> str:
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if top >= len(rows) or left >= len(rows[top]):
            continue
        # A cell that spans columns holds for them all only in a row of data: a title is written once.
        across = any(isinstance(cell, int | float) for cell in rows[top])
        columns = range(left, min(right + 1, len(rows[top]))) if across else [left]
        for row in rows[top : bottom + 1]:
            for column in columns:
                row[column] = rows[top][left]
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(
        [" ".join(cell.splitlines()) if isinstance(cell, str) else as_text(cell) for cell in row] for row in rows
    )
    return lines.getvalue()


def _check_size(path: Path) -> None:
    """A small file can unpack into a large one, and one far-off cell makes a sheet as large as its corner."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise DataError(f"{path} unpacks to over the limit of {MAX_BYTES >> 20} MiB for a table")
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            columns = sum(26**place * (letter - 64) for place, letter in enumerate(corner[1][::-1])) if corner else 0
            if corner and columns * int(corner[2]) > _MAX_CELLS:
                raise DataError(
                    f"{path} reaches to cell {(corner[1] + corner[2]).decode()}, over the limit of "
                    f"{_MAX_CELLS:,} cells in a sheet: save the data as CSV"
                )
