"""CSV and its relatives, read by DuckDB."""

from __future__ import annotations

import csv
import functools
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import duckdb
import pandas as pd
import pyarrow as pa

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.readers import files, grid
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import TEXT
from fedtrain.errors import UserError, first_line

# A last row of our own shows whether an unclosed quote made DuckDB drop the rest of the file.
_END = "\x02"
# Padding short rows with nulls keeps DuckDB from skipping them as if they were titles.
_OPTIONS = (
    "header=false, null_padding=true, comment='', parallel=false, "
    f"max_line_size={limits.LINE_CHARACTERS.most}"
)


def read_delimited(path: Path, settings: Reading) -> Table:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as plain:
        with files.open_text(path, settings.encoding) as source:
            plain.writelines(_checked_pieces(source, path))
        plain.flush()
        if not plain.tell():
            raise UserError(f"{path} is empty; check --data.")
        try:
            with duckdb.connect() as database:
                cells, separator, quote = _read_cells(database, plain.name)
        except duckdb.Error as error:
            raise UserError(_explained(error, path, plain.name)) from None

    @functools.cache
    def locate(row: int) -> str:
        return f"{path}, line {_line_of(row, path, settings, separator, quote, cells.shape[1])}"

    return grid.table_in(cells, locate, settings, path)


def _checked_pieces(source: IO[str], path: Path) -> Iterator[str]:
    line = 0
    for piece in files.pieces(source, path):
        if "\0" in piece:
            raise UserError(f"{path} is not plain text; if it is UTF-16, set --encoding=utf-16.")
        line = len(piece.rpartition("\n")[2]) + (0 if "\n" in piece else line)
        limits.LINE_CHARACTERS.check(line, path)
        yield piece


def _read_cells(database: duckdb.DuckDBPyConnection, path: str) -> tuple[pd.DataFrame, str, str]:
    with open(path, encoding="utf-8") as text:
        top = list(itertools.islice(text, 5))
    # DuckDB would take gigabytes to find out that the file is too wide.
    marks = (sum(line.count(mark) for line in top) for mark in ",;\t|")
    limits.COLUMNS.check(max(marks) / len(top), "The file")
    [(separator, width)] = database.execute(
        f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar=true, {_OPTIONS})", [path]
    ).fetchall()
    limits.COLUMNS.check(width, "The file")

    with open(path, "a", encoding="utf-8") as text:
        text.write(f"\n{_END}\n")

    def read(quote: str) -> pd.DataFrame:
        table = database.execute(
            "SELECT * FROM read_csv(?, auto_detect=false, delim=?, quote=?, escape=?, columns=?, "
            f"nullstr=chr(1), {_OPTIONS})",
            [path, separator, quote, quote, {f"c{i}": "VARCHAR" for i in range(width)}],
        ).to_arrow_table()
        if not len(table) or table["c0"][-1].as_py() != _END:
            raise duckdb.InvalidInputException("a quote is never closed")
        return table[:-1].to_pandas(types_mapper={pa.string(): TEXT}.get)

    # Tab-separated text often has quotes that are mere characters. Read as quoting, they fail or
    # swallow the lines up to the next one.
    try:
        cells = read('"')
    except duckdb.InvalidInputException:
        if separator != "\t":
            raise
        return read(""), separator, ""
    if separator == "\t" and any(cells[c].str.contains("\n.*\t").any() for c in cells):
        return read(""), separator, ""
    return cells, separator, '"'


def _explained(error: duckdb.Error, path: Path, copy: str) -> str:
    lines = [line for line in str(error).replace(copy, str(path)).splitlines() if line.strip()]
    if found := re.search(r"CSV Error on Line: (\d+)", lines[0]):
        cause = next((line for line in lines if re.match("Expected|Value with|Maximum", line)), "")
        return f"{path}, line {found[1]} is not valid CSV; check its quotes and separators. {cause}"
    return (
        f"Cannot read {path} as a table: {first_line(error)[:80]}. Check its quotes and separators."
    )


def _line_of(
    row: int, path: Path, settings: Reading, separator: str, quote: str, width: int
) -> int:
    """DuckDB does not tell lines, and blank lines and quoted line breaks move them."""
    csv.field_size_limit(limits.LINE_CHARACTERS.most)
    with files.open_text(path, settings.encoding) as text:
        quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
        reader = csv.reader(text, delimiter=separator[0], quoting=quoting)
        lines = (reader.line_num for record in reader if record or width == 1)
        return next(itertools.islice(lines, row, None), row + 1)
