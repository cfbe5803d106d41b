"""JSON Lines."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Locator, Table
from fedtrain.data.readers import files, frames
from fedtrain.data.reading import Reading
from fedtrain.errors import UserError


def read_json_lines(path: Path, settings: Reading) -> Table:
    with files.open_text(path, settings.encoding) as text:
        lines = "".join(files.pieces_of_lines(text, path)).split("\n")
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
    """Returns JSON objects as a table. Nested fields become columns named OUTER.INNER."""
    if not records:
        raise UserError(f"{path} is empty; check --data.")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise UserError(f"{locate(row)} is not a JSON object; correct it.")
    rows = [_flattened(record, "", 1, path) for record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    limits.COLUMNS.check(len(names), path)
    limits.UNPACKED_BYTES.check(8 * len(names) * len(rows), path)
    with np.errstate(invalid="ignore"):  # pandas tries whether even a huge float is an integer.
        frame = pd.DataFrame(rows).convert_dtypes()
    return Table(frames.from_frame(frame, path).frame, locate)


def _flattened(record: dict[str, Any], prefix: str, depth: int, path: Path) -> dict[str, Any]:
    limits.NESTING.check(depth, path)
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{key}.", depth + 1, path))
        else:
            flat[prefix + key] = value
    return flat
