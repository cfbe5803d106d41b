"""Tables whose cells come with types: DataFrames and NumPy structured arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.readers import grid
from fedtrain.data.tables.cells import TEXT


def from_frame(frame: pd.DataFrame, source: object) -> Table:
    """Returns a DataFrame as a table. A named index counts as a column."""
    is_named = all(name is not None and name not in frame.columns for name in frame.index.names)
    # Under pandas 2, `reset_index` and `set_axis` copy the cells.
    frame = frame.reset_index() if is_named else frame.copy(deep=False)
    frame.index = pd.RangeIndex(len(frame))
    frame.columns = grid.unique_names(frame.columns, source)
    return Table(with_text_columns(frame), lambda row: f"{source}, row {row + 1}")


def with_text_columns(frame: pd.DataFrame) -> pd.DataFrame:
    texts = [
        name
        for name, column in frame.items()
        if column.dtype != TEXT and pd.api.types.infer_dtype(column) == "string"
    ]
    return frame.astype(dict.fromkeys(texts, TEXT)) if texts else frame


def native(values: np.ndarray) -> np.ndarray:
    """Converts to this machine's byte order, which pandas insists on."""
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def fields(records: Any, prefix: str = "") -> dict[str, Any]:
    """One column per field, or per element of a sub-array; raw bytes become hex text."""
    if records.ndim > 1:
        limits.COLUMNS.check(math.prod(records.shape[1:]), f"Field {prefix!r}")
        elements = np.ndindex(records.shape[1:])
        parts = {"_".join([prefix, *map(str, at)]): records[:, *at] for at in elements}
    elif records.dtype.names:
        parts = {
            f"{prefix}.{name}" if prefix else name: records[name] for name in records.dtype.names
        }
    elif records.dtype.kind == "V":
        return {prefix: pd.Categorical([cell.tobytes().hex() for cell in records])}
    else:
        return {prefix: native(records)}
    return {
        name: column for key, part in parts.items() for name, column in fields(part, key).items()
    }
