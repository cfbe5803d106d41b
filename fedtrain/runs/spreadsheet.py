"""Writes CSV files in which a user's text cannot become a spreadsheet formula."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.errors import UserError
from fedtrain.runs import storage

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SPECIAL = re.compile(r'[",\r\n]')
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _escaped(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def csv_pieces(parts: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yields the CSV text of a table that arrives in parts."""
    for number, frame in enumerate(parts):
        if not number:
            yield frame[:0].rename(columns=_escaped).to_csv(index=False, lineterminator="\n")
        cells = [_cells(column) for _, column in frame.items()]
        lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
        lines = pc.if_else(pc.equal(lines, ""), '""', lines)  # A blank line would be no row.
        yield "\n".join([*lines.to_numpy(zero_copy_only=False), ""])


def _cells(column: pd.Series) -> pa.Array:
    """Formats a column. Arrow is ten times as fast as pandas, and each text is formatted once."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        values = column.to_numpy()
        texts = pc.cast(pa.array(values, from_pandas=True), pa.string())
        is_whole = (values == np.trunc(values)).any()  # Without its .0, it would be read as an int.
        return pc.replace_substring_regex(texts, r"^-?\d+$", r"\0.0") if is_whole else texts
    # Among other objects, True, 1 and 1.0 would count as one value.
    is_mixed = column.dtype == object and pd.api.types.infer_dtype(column) != "string"
    codes, distinct = (np.arange(len(column)), column) if is_mixed else pd.factorize(column)
    texts = pa.array([_quoted(cell) for cell in distinct], pa.string())
    return texts.take(pa.array(codes, mask=column.isna().to_numpy()))


def _quoted(cell: object) -> str:
    text = str(_escaped(cell)).encode(errors="backslashreplace").decode()
    return '"' + text.replace('"', '""') + '"' if _SPECIAL.search(text) else text


def write_csv(path: Path, table: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
    pieces = csv_pieces([table] if isinstance(table, pd.DataFrame) else table)
    encoded = (piece.encode(errors="backslashreplace") for piece in pieces)
    if path.exists() and not path.is_file():  # A device such as /dev/stdout must not be replaced.
        with path.open("wb") as device:
            device.writelines(encoded)
    else:
        with storage.replacing(path) as file:
            file.writelines(encoded)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of an --output, and explains a failure to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None
