"""DataFrames whose columns may be mapped from files, and ways to use them a slice at a time.

pandas and Arrow would otherwise copy a whole column into memory, even to take a few of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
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


def frame_of_texts(table: pa.Table) -> pd.DataFrame:
    """Converts a table of strings. Arrow's `to_pandas` takes memory by the square of its width."""
    arrays = (pd.arrays.ArrowStringArray(cells.cast(pa.large_string())) for cells in table.columns)
    return pd.DataFrame(dict(zip(table.column_names, arrays, strict=True)), copy=False)


def categorical(
    codes: Iterable[np.ndarray], rows: int, kind: pd.CategoricalDtype
) -> pd.Categorical:
    """Joins slices of category codes into one Categorical with `rows` entries."""
    narrowest = pd.Categorical([], dtype=kind).codes.dtype
    joined = spill.gathered(codes, (rows,), narrowest)
    return pd.Categorical.from_codes(joined, dtype=kind, validate=False)


def joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Lays frames with the same columns end to end. A large result is mapped from disk."""
    if spill.has_room(8 * sum(frame.size for frame in frames)):
        return pd.concat(frames, ignore_index=True)
    columns = {name: joined_column([frame[name] for frame in frames]) for name in frames[0]}
    return pd.DataFrame(columns, copy=False)


def joined_column(parts: Sequence[pd.Series]) -> pd.api.extensions.ExtensionArray:
    """Joins parts of a column, and moves the result to disk if its type allows and it is large."""
    whole = parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)
    if isinstance(whole.dtype, np.dtype) and whole.dtype.kind in "biufmM":
        return pd.Series(spill.by_row(whole.to_numpy()), copy=False).array
    return whole.array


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
