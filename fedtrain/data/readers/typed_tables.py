"""Parquet, Excel and JSON Lines."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedtrain.data import limits
from fedtrain.data.examples import Locator, Table
from fedtrain.data.readers import files, frames, grid
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import TEXT
from fedtrain.errors import UserError, listing

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet


def read_parquet(path: Path, settings: Reading) -> Table:
    with pq.ParquetFile(path) as file:
        about = file.metadata
        limits.COLUMNS.check(about.num_columns, path)
        stored = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        limits.UNPACKED_BYTES.check(max(stored, 8 * about.num_rows * about.num_columns), path)
        return frames.from_frame(file.read().to_pandas(types_mapper={pa.string(): TEXT}.get), path)


def read_json_lines(path: Path, settings: Reading) -> Table:
    with files.open_text(path, settings.encoding) as text:
        lines = "".join(files.pieces(text, path)).split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    records = []
    for number in numbers:
        try:
            records.append(json.loads(lines[number - 1]))
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise UserError(f"{path}, line {number} is not JSON ({cause}); correct it.") from None
    return from_records(records, path, lambda row: f"{path}, line {numbers[row]}")


def from_records(records: list[Any], path: Path, locate: Locator) -> Table:
    """A nested object's fields become columns named OUTER.INNER."""
    if not records:
        raise UserError(f"{path} is empty; check --data.")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise UserError(f"{locate(row)} is not a JSON object; correct it.")
    rows = [_flattened(record, "", 1, path) for record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    limits.COLUMNS.check(len(names), path)
    limits.UNPACKED_BYTES.check(8 * len(names) * len(rows), path)
    return Table(frames.from_frame(pd.DataFrame(rows).convert_dtypes(), path).frame, locate)


def _flattened(record: dict[str, Any], prefix: str, depth: int, path: Path) -> dict[str, Any]:
    limits.NESTING.check(depth, path)
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{key}.", depth + 1, path))
        else:
            flat[prefix + key] = value
    return flat


def read_excel(path: Path, settings: Reading) -> Table:
    import openpyxl  # It is slow to import.

    files.check_archive(path)
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = _sheet(book, path, settings)
        rows: list[list] = []
        width = 1
        for values in sheet.values:
            width = max(width, len(values))
            limits.UNPACKED_BYTES.check(8 * width * len(rows), path)
            rows.append([_spelled(value) for value in values])
    cells = pd.DataFrame(rows or [[""]], dtype=TEXT).fillna("")
    source = f"{path}, sheet {sheet.title!r}"
    return grid.table_in(cells, lambda row: f"{source}, row {row + 1}", settings, source)


def _sheet(book: Workbook, path: Path, settings: Reading) -> Worksheet:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    filled = {
        s.title: s for s in book.worksheets if any(v is not None for r in s.values for v in r)
    }
    if settings.sheet in filled:
        return filled[settings.sheet]
    if settings.sheet is None and len(filled) <= 1:
        return next(iter(filled.values()), book.worksheets[0])
    raise UserError(f"{path} has the sheets {listing(filled)}; choose one with --sheet.")


def _spelled(value: object) -> str:
    """A number with three decimals gets a fourth, so that it cannot be taken for thousands."""
    text = "" if value is None else str(value)
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." else text
