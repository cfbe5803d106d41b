"""Parquet. A large file is read a few columns at a time, into files that are mapped."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedtrain.data import large_frames, limits, spill
from fedtrain.data.examples import Table
from fedtrain.data.large_frames import TEXT
from fedtrain.data.readers import frames
from fedtrain.data.reading import Reading

_MOST_COLUMNS_AT_ONCE = 500  # Arrow's `to_pandas` takes memory by the square of a table's width.
_TEXTS = (pa.string(), pa.large_string())


def read_parquet(path: Path, settings: Reading) -> Table:
    with pq.ParquetFile(path) as file:
        about = file.metadata
        limits.COLUMNS.check(about.num_columns, path)
        stored = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        unpacked = max(stored, 8 * about.num_rows * about.num_columns)
        limits.UNPACKED_BYTES.check(unpacked, path)
        is_large = settings.is_large or not spill.has_room(2 * unpacked)
        if is_large or about.num_columns > _MOST_COLUMNS_AT_ONCE:
            return frames.from_frame(_in_groups(file, path, is_large), path)
        return frames.from_frame(_as_frame(file.read()), path)


def _as_frame(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper={pa.string(): TEXT}.get)


def _in_groups(file: pq.ParquetFile, path: Path, is_large: bool) -> pd.DataFrame:
    """Returns the columns that reading the whole file at once would, a named index first."""
    schema, columns = file.schema_arrow, {}
    in_index = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in dict.fromkeys(schema.names) if name not in in_index]
    others = {field.name for field in schema if not (is_large and field.type in _TEXTS)}
    for group in _groups([name for name in names if name in others], file):
        read = _as_frame(file.read(group))
        for place, (_, column) in zip(_places(group, schema), read.items(), strict=True):
            columns[place] = large_frames.joined_column([column])
    for group in _groups([name for name in names if name not in others], file):
        places = _places(group, schema)
        batches = file.iter_batches(spill.ROWS_PER_SLICE, columns=group)
        texts = large_frames.mapped_texts(batches, [str(place) for place in places])
        columns |= dict(zip(places, map(pd.arrays.ArrowStringArray, texts.columns), strict=True))
    index = _as_frame(file.read([name for name in in_index if isinstance(name, str)]))
    named = [
        (n, c.array) for n, c in frames.from_frame(index, path).frame.items() if n not in names
    ]
    named += [(schema.field(place).name, columns[place]) for place in sorted(columns)]
    frame = pd.DataFrame({place: cells for place, (_, cells) in enumerate(named)}, copy=False)
    frame.columns = [name for name, _ in named]
    return frame


def _groups(names: list[str], file: pq.ParquetFile) -> Iterator[list[str]]:
    """Cuts the names into groups whose columns take little memory, or into single ones."""
    fitting = next(spill.slices(len(names), max(1, file.metadata.num_rows))).stop
    size = min(fitting, _MOST_COLUMNS_AT_ONCE)
    return (names[start : start + size] for start in range(0, len(names), size))


def _places(names: list[str], schema: pa.Schema) -> list[int]:
    """Returns where the columns of these names are. A file may repeat a name."""
    return [place for name in names for place in schema.get_all_field_indices(name)]
