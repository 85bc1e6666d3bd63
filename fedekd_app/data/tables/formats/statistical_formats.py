"""The files of SPSS, Stata and SAS, and Parquet, with their value labels and declared missing codes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.tables.cells import MAX_BYTES, MAX_COLUMNS, MAX_ROWS, SAMPLE_ROWS, Cells, as_text, categorical
from fedekd_app.errors import DataError

_READERS = {
    ".sav": "read_sav", ".zsav": "read_sav", ".por": "read_por", ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat", ".xpt": "read_xport",
}  # fmt: skip
_PARQUET = (".parquet", ".pq")
STATISTICS_FILES = (*_READERS, *_PARQUET)
_MAX_CELLS = MAX_BYTES // 8


@dataclass(frozen=True, kw_only=True)
class Typed(Cells):
    columns: list[pd.Series]

    def read(
        self, texts: Collection[int], numbers: Collection[int], mark: str, blanks: Callable[[int], list[str]]
    ) -> tuple[dict[int, pd.Categorical], dict[int, np.ndarray | None]]:
        plain = {at: self.columns[at].dtype.kind in "iuf" and at not in self.absent for at in numbers}
        return (
            {column: texts_of(self.columns[column]) for column in texts},
            {column: self.columns[column].to_numpy() if plain[column] else None for column in numbers},
        )

    def first_rows(self) -> list[list[str]]:
        return [texts_of(column.iloc[:SAMPLE_ROWS]).tolist() for column in self.columns]

    def place(self, line: int) -> str:
        return f"{self.path}, row {line}"

    @property
    def heading(self) -> str:
        return "It"


def read_typed(path: Path, site: Site) -> Typed:
    try:
        return _parquet(path) if path.suffix.lower() in _PARQUET else _statistics_file(path, site)
    except ImportError as error:
        raise DataError(f"reading {path} needs {error.name}: pip install 'fedekd[formats]'") from None
    except DataError:
        raise
    except Exception as error:  # ReadStat's and Arrow's errors share no narrower class
        hint = "; set the site's encoding" if "encoding" in str(error) or isinstance(error, UnicodeError) else ""
        raise DataError(f"cannot read {path} as a {path.suffix} file: {error}{hint}") from None


def _parquet(path: Path) -> Typed:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        check_size(path, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    columns = []
    for stored in table.columns:
        column = stored.to_pandas(integer_object_nulls=True)  # as a float, a long id would lose its last digits
        if pyarrow.types.is_nested(stored.type):
            column = column.map(lambda items: "|".join(map(as_text, items)), na_action="ignore")
        columns.append(without_noise(column) if column.dtype in (np.float16, np.float32) else column)
    return typed(path, ["" if name.startswith("__index_level_") else name for name in table.column_names], columns)


def _statistics_file(path: Path, site: Site) -> Typed:
    import pyreadstat

    suffix = path.suffix.lower()
    read = getattr(pyreadstat, _READERS[suffix])
    # These files name their own encoding, but old ones can be wrong.
    options: dict[str, Any] = {"encoding": site.encoding} if site.encoding != Site().encoding else {}
    options = {} if suffix == ".por" else options if suffix == ".xpt" else options | {"user_missing": True}
    about = read(path, metadataonly=True, **options)[1]
    check_size(path, about.number_rows or 0, about.number_columns)
    forms = about.original_variable_types.values()  # SPSS's months, quarters and weeks are dates too
    options["extra_date_formats"] = [form for form in forms if form and form.startswith(("MOYR", "QYR", "WKYR"))]
    frame, about = read(path, row_limit=min(MAX_ROWS, _MAX_CELLS // about.number_columns) + 1, **options)
    check_size(path, *frame.shape)
    formats = about.value_labels
    catalogues = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    if suffix in (".sas7bdat", ".xpt") and (catalogue := next(filter(Path.is_file, catalogues), None)):
        formats = pyreadstat.read_sas7bcat(catalogue)[1].value_labels  # SAS keeps its value labels apart
    columns, labels, absent = [], {}, {}
    for place, name in enumerate(about.column_names):
        column = frame.iloc[:, place]
        # Stata's .a and SAS's .A come as bare letters among the numbers.
        tags = {tag: f".{tag}" for tag in about.missing_user_values.get(name, ())}
        numbers = column.mask(column.isin(tags)).astype(float) if tags else column
        if about.readstat_variable_types[name] == "float" and numbers.dtype.kind == "f":
            numbers = without_noise(numbers.astype(np.float32))
        column = numbers.astype(object).mask(column.isin(tags), column.map(tags)) if tags else numbers
        named = formats.get(about.variable_to_label.get(name), {})
        if named := {as_text(tags.get(code, code)): label.strip() for code, label in named.items() if label.strip()}:
            labels[place] = named
        if codes := [*tags.values(), *_declared(column, about.missing_ranges.get(name, ()))]:
            absent[place] = codes
        columns.append(column)
    descriptions = {place: label for place, label in enumerate(about.column_labels) if label}
    return typed(path, about.column_names, columns, descriptions=descriptions, labels=labels, absent=absent)


def _declared(column: pd.Series, ranges: Collection[Mapping[str, Any]]) -> list[str]:
    """The values that SPSS's user-missing codes and ranges cover."""
    values = column.dropna().unique().tolist() if ranges else []
    return [as_text(value) for value in values if any(span["lo"] <= value <= span["hi"] for span in ranges)]


def without_noise(column: pd.Series) -> pd.Series:
    """The number that was typed: in single precision, 36.6 is stored as 36.599998."""
    distinct, codes = np.unique(column.to_numpy(), return_inverse=True)
    return pd.Series(np.where(distinct == distinct.round(), distinct, distinct.astype(str).astype(float))[codes])


def texts_of(column: pd.Series) -> pd.Categorical:
    codes, distinct = pd.factorize(column)
    return categorical(codes, [*map(as_text, distinct.tolist()), ""])  # no value has the code -1


def check_size(path: Path, rows: int, columns: int) -> None:
    for count, most, what in ((rows, MAX_ROWS, "rows"), (columns, MAX_COLUMNS, "columns")):
        if count > most:
            raise DataError(f"{path} is over the limit of {most:,} {what}")
    if rows * columns > _MAX_CELLS:
        raise DataError(f"{path} is over the limit of {_MAX_CELLS:,} cells")


def typed(path: Path, header: list[str], columns: list[pd.Series], **about: Any) -> Typed:
    if not columns or not len(columns[0]):
        raise DataError(f"{path} has no rows")
    rows = np.arange(len(columns[0]))
    return Typed(
        path=path, header=[name.strip() for name in header], header_line=1, lines=rows + 1, numbers=rows,
        widths=np.full(len(rows), len(header)), typed=True, columns=columns, **about,
    )  # fmt: skip
