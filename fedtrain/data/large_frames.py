"""DataFrames whose columns may be mapped from files, and ways to use them a slice at a time.

pandas and Arrow would otherwise copy a whole column into memory, even to take a few of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from fedtrain.data import spill

TEXT = pd.StringDtype("pyarrow")


def pieces(column: pd.Series) -> Iterator[pd.Series]:
    return (column.iloc[rows] for rows in spill.slices(len(column)))


def marked(column: pd.Series, test: Callable[[pd.Series], ArrayLike]) -> np.ndarray:
    """Applies `test` to a column a slice at a time, and returns its truth value for each cell."""
    return np.concatenate([np.asarray(test(piece), bool) for piece in pieces(column)])


def mapped_texts(batches: Iterable[pa.RecordBatch | pa.Table], names: list[str]) -> pa.Table:
    """Writes batches of strings to a file, and maps it as a table that pandas need not copy."""
    schema = pa.schema([(name, pa.large_string()) for name in names])

    def write(file: IO[bytes]) -> None:
        with pa.ipc.new_stream(file, schema) as stream:
            for batch in batches:
                stream.write(pa.table(batch.columns, names).cast(schema))

    return pa.ipc.open_stream(spill.mapped(write)).read_all()


def categorical(
    codes: Iterable[np.ndarray], rows: int, kind: pd.CategoricalDtype
) -> pd.Categorical:
    """Joins slices of category codes into one Categorical with `rows` entries."""
    narrowest = pd.Categorical([], dtype=kind).codes.dtype
    joined = spill.gathered(codes, (rows,), narrowest)
    return pd.Categorical.from_codes(joined, dtype=kind, validate=False)


def take(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Returns some rows of a frame with a fresh index. A large result is mapped from disk."""
    if spill.has_room(8 * frame.size):
        return frame.take(rows).reset_index(drop=True)
    columns = {name: _taken(frame[name], rows) for name in frame}
    return pd.DataFrame(columns, copy=False)


def _taken(column: pd.Series, rows: np.ndarray) -> ArrayLike:
    parts = (take_nearby(column, rows[part]) for part in spill.slices(len(rows)))
    if isinstance(column.dtype, pd.CategoricalDtype):
        return categorical((part.codes for part in parts), len(rows), column.dtype)
    if column.dtype == TEXT:
        tables = (pa.table({"cells": pa.array(part)}) for part in parts)
        return pd.arrays.ArrowStringArray(mapped_texts(tables, ["cells"])["cells"])
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return spill.gathered(map(np.asarray, parts), (len(rows),), column.dtype)
    return column.array.take(rows)


def take_nearby(column: pd.Series, rows: np.ndarray) -> pd.api.extensions.ExtensionArray:
    """Takes `rows` of a column, copying only the range that they span. Row -1 is missing."""
    real = rows[rows >= 0]
    first, end = (real.min(), real.max() + 1) if len(real) else (0, 0)
    return column.array[first:end].take(np.where(rows < 0, -1, rows - first), allow_fill=True)
