"""A pandas DataFrame as a table, with the cells that its clean CSV would have."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedekd_app.data.tables.cells import as_text
from fedekd_app.data.tables.formats.statistical_formats import Typed, check_size, texts_of, typed, without_noise
from fedekd_app.errors import DataError

#: What messages call it. Images that it lists are sought from the current folder.
FRAME = Path("the DataFrame")


def read_frame(frame: pd.DataFrame) -> Typed:
    """An index that has a name, such as a patient's id, counts as a column. Any other is left out."""
    if frame.columns.nlevels > 1:
        raise DataError(f"{FRAME} has {frame.columns.nlevels} levels of column names: give each column one name")
    check_size(FRAME, *frame.shape)
    named = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    columns = [*((name, values) for name, values in named if name not in frame.columns), *frame.items()]
    return typed(FRAME, [str(name) for name, _ in columns], [_plain(pd.Series(values)) for _, values in columns])


def csv_of(frame: pd.DataFrame) -> str:
    cells = read_frame(frame)
    texts = pd.DataFrame({place: texts_of(column) for place, column in enumerate(cells.columns)})
    return str(texts.to_csv(header=cells.header, index=False, lineterminator="\r\n"))


def _plain(column: pd.Series) -> pd.Series:
    """With one of NumPy's types. A nullable integer becomes an object, since a float would lose a long id's digits."""
    kind = column.dtype
    if isinstance(kind, pd.CategoricalDtype):
        return _plain(pd.Series(kind.categories)).astype(object).reindex(column.cat.codes).reset_index(drop=True)
    if kind.kind == "f":
        numbers = pd.Series(
            column.to_numpy(getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind)), na_value=np.nan)
        )
        return numbers if numbers.dtype == np.float64 else without_noise(numbers)
    if isinstance(kind, np.dtype) and kind.kind in "iu":
        return column
    return pd.Series([_cell(value) for value in column.tolist()], dtype=object)


def _cell(value: object) -> object:
    """pandas takes True and 1 for the same, and cannot tell lists apart."""
    if isinstance(value, list | tuple | np.ndarray):
        return "|".join(map(as_text, value))
    return None if pd.isna(value) else as_text(value)
