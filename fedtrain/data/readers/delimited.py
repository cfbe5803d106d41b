"""CSV and its relatives, read by DuckDB."""

from __future__ import annotations

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from fedtrain.data import large_frames, limits, spill
from fedtrain.data.examples import Table
from fedtrain.data.readers import files, grid, wide_files
from fedtrain.data.reading import Reading, loosely
from fedtrain.errors import UserError, first_line
from fedtrain.system.overrides import overridable

SPACES = " "  # This stands for any run of spaces and tabs.
_NONE = "\x1f"  # No text holds this, so it leaves each line whole.
_TOP_LINES = 50
_OPEN_QUOTE = "a quote is never closed"
_BY_NAME = {"tab": "\t", "spaces": SPACES}
# A last row of our own shows whether an unclosed quote made DuckDB drop the rest of the file.
_END = "\x02"
END_OF_FILE = f"\n{_END}\n"
# Padding short rows with nulls keeps DuckDB from skipping them as if they were titles.
_OPTIONS = (
    "header=false, null_padding=true, comment='', parallel=false, hive_partitioning=false, "
    f"max_line_size={limits.LINE_CHARACTERS.most}"
)
_BUFFER = 2 * limits.LINE_CHARACTERS.most  # DuckDB's own choice is sixteen of the longest line.


def top_of(copy: Path) -> list[str]:
    """Returns the first lines that are not blank."""
    with copy.open(encoding="utf-8") as text:
        return list(itertools.islice(filter(str.strip, text), _TOP_LINES))


def separator_of(copy: Path, top: list[str], path: Path, settings: Reading) -> str:
    """Returns a file's separator: DuckDB's guess, unless only another gives the right columns."""
    marks = {mark: _usual_count(mark, top) for mark in ",;\t|"}
    limits.COLUMNS.check(max(marks.values()) + 1, path)
    if settings.separator:
        return _BY_NAME.get(settings.separator, settings.separator)
    wanted = {loosely(name) for name in settings.wanted_columns}
    if len(settings.expected_columns) == 1 and {loosely(top[0].strip('"\n'))} == wanted:
        return _NONE
    if max(marks.values()) >= wide_files.FEWEST_COLUMNS:
        return _best_separator(max(marks, key=marks.__getitem__), top, settings)
    try:
        with _connection() as database:
            sniff = f"SELECT Delimiter FROM sniff_csv(?, all_varchar=true, {_OPTIONS})"
            [(guess,)] = database.execute(sniff, [str(copy)]).fetchall()
    except duckdb.Error:
        guess = ","  # Reading it will say what is wrong, and where.
    return _best_separator(guess, top, settings)


def _usual_count(mark: str, top: list[str]) -> float:
    return statistics.median(line.count(mark) for line in top[:5])


@overridable
def _best_separator(guess: str, top: list[str], settings: Reading) -> str:
    usual = [_BY_NAME.get(s, s) for s in [settings.usual_separator] if s]
    rows: dict[str, list[list[str]]] = {
        s: list(filter(None, _split(top, s))) for s in [guess, *usual, ";", "\t", ",", "|", SPACES]
    }
    widths = {s: collections.Counter(map(len, rows[s])).most_common(1)[0] for s in rows}
    # Commas are common in names and numbers. Semicolons or tabs in every line are no accident.
    even = [s for s in ";\t" if widths[s][0] > 1 and widths[s][1] >= 0.9 * len(rows[s])]
    candidates = [*even * (guess == ","), *rows]
    names = len(settings.column_names)
    if names:
        numbered = all(any(cell[-1:].isdigit() for cell in row) for row in rows[SPACES][-3:])
        candidates = [s for s in candidates if s != SPACES or numbered]
        # Rows to predict may lack the label.
        fewer = names - (len(settings.labels_among(settings.column_names)) or 1)
        fitting = [s for width in (names, fewer) for s in candidates if widths[s][0] == width]
    else:
        fitting = [s for s in candidates if any(map(settings.are_wanted_among, rows[s]))]
    return (fitting or candidates)[0]


def _connection() -> duckdb.DuckDBPyConnection:
    """A connection that downloads no extension, and writes no rows to a folder of its own."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
    # At a prompt or under `python -c`, DuckDB would draw a progress bar among the results.
    return database.execute("SET enable_progress_bar = false")


def _split(lines: Iterable[str], separator: str, quoting: bool = True) -> Iterator[list[str]]:
    csv.field_size_limit(limits.LINE_CHARACTERS.most)
    if separator == SPACES:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=style, skipinitialspace=True)


def with_commas(spaced: Path, path: Path) -> Iterator[str]:
    """Yields a space-separated file's lines as CSV, since DuckDB cannot split at runs."""
    with spaced.open(encoding="utf-8") as text:
        for row in _split(text, SPACES):
            limits.COLUMNS.check(len(row), path)
            line = io.StringIO()
            csv.writer(line, lineterminator="\n").writerow(row)
            yield line.getvalue()


def mark_end(copy: Path) -> None:
    with copy.open("a", encoding="utf-8") as text:
        text.write(END_OF_FILE)


def read_delimited(copy: Path, separator: str, path: Path, settings: Reading) -> Table:
    """Reads a copy of `path` whose end is marked, and which has commas in place of SPACES."""
    try:
        with _connection() as database:
            mark = "," if separator == SPACES else separator
            cells, quote = _read_cells(database, copy, mark, path, settings.is_large)
    except duckdb.Error as error:
        raise UserError(_explained(error, copy, separator, path, settings)) from None

    @functools.cache
    def locate(row: int) -> str:
        line = _line_of(row, path, settings, separator, bool(quote), cells.shape[1] == 1)
        return f"{path}, line {line}"

    table = grid.table_in(cells, locate, settings, path)
    is_usual = separator in (_NONE, "\t" if files.suffix(path) == ".tsv" else ",")
    if is_usual or settings.separator:
        return table
    name = next((name for name, s in _BY_NAME.items() if s == separator), separator)
    return dataclasses.replace(table, separator=name)


def read_in_one_go(copy: Path, separator: str, files_in_it: int) -> list[pd.DataFrame]:
    """Reads a copy of several files, each with its end marked, and returns each one's cells.

    The result is empty unless all the rows are valid and equally long.
    """
    if (separator := _BY_NAME.get(separator, separator)) == SPACES:
        return []
    try:
        with _connection() as database:
            cells, quote = _read_cells(database, copy, separator, copy, is_large=False)
    except (duckdb.Error, UserError):
        return []
    is_end, is_short = cells["c0"].isin([_END]).to_numpy(), cells.iloc[:, -1].isna().to_numpy()
    if not quote or is_end.sum() != files_in_it - 1 or (is_short != is_end).any():
        return []
    ends = [-1, *np.flatnonzero(is_end), len(cells)]
    grids = [cells.iloc[before + 1 : end] for before, end in itertools.pairwise(ends)]
    return grids if all(map(len, grids)) else []


def _read_cells(
    database: duckdb.DuckDBPyConnection, copy: Path, separator: str, path: Path, is_large: bool
) -> tuple[pd.DataFrame, str]:
    top = top_of(copy)
    width = max(map(len, _split(top, separator))) if len(separator) == 1 else 0
    is_wide = width > wide_files.FEWEST_COLUMNS
    if not is_wide:
        [(width,)] = database.execute(
            f"SELECT len(Columns) FROM sniff_csv(?, delim=?, all_varchar=true, {_OPTIONS})",
            [str(copy), separator],
        ).fetchall()
    limits.COLUMNS.check(width, path)

    # An empty cell must differ from a lacking one. But in one column a blank line is an empty
    # cell, and DuckDB keeps it only as a null.
    null = "chr(1)" if width > 1 else "''"

    names = [f"c{i}" for i in range(width)]
    if is_large:  # DuckDB would keep all that it has read, up to most of the machine's memory.
        database.execute(f"SET memory_limit = '{400 + width // 10}MB'")
    selected = "*" if width > 1 else "coalesce(c0, '') AS c0"

    # DuckDB sets aside room for a whole batch in each column, however few rows there are.
    at_once = next(spill.slices(1, 4 * width)).stop

    def queried(quote: str) -> pa.Table:
        # With parameters, DuckDB would run the query at once, and keep all its rows in memory.
        file, mark, quote = map(_literal, (str(copy), separator, quote))
        rows = database.sql(
            f"SELECT {selected} FROM read_csv({file}, auto_detect=false, delim={mark}, "
            f"quote={quote}, escape={quote}, columns={dict.fromkeys(names, 'VARCHAR')}, "
            f"nullstr={null}, buffer_size={_BUFFER}, {_OPTIONS})"
        )
        return _streamed(rows, names, at_once) if is_large else rows.to_arrow_table(at_once)

    def split(quote: str) -> pa.Table:
        batches = wide_files.batches_of(copy, path, separator, bool(quote), names, at_once)
        try:
            return (
                large_frames.mapped_texts(batches, names) if is_large else pa.concat_tables(batches)
            )
        except csv.Error:
            raise duckdb.InvalidInputException(_OPEN_QUOTE) from None

    def read(quote: str) -> pd.DataFrame:
        table = split(quote) if is_wide else queried(quote)
        if not len(table) or table["c0"][-1].as_py() != _END:
            raise duckdb.InvalidInputException(_OPEN_QUOTE)
        return large_frames.frame_of_texts(table[:-1])

    # Tab-separated text often has quotes that are mere characters. Read as quoting, they fail or
    # swallow the lines up to the next one.
    try:
        cells = read('"')
    except duckdb.InvalidInputException:
        if separator != "\t":
            raise
        return read(""), ""
    parts = (part for name in names for part in large_frames.pieces(cells[name]))
    if separator == "\t" and any(part.str.contains("\n.*\t").any() for part in parts):
        return read(""), ""
    return cells, '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _streamed(rows: duckdb.DuckDBPyRelation, names: list[str], at_once: int) -> pa.Table:
    """The result of a query, mapped from a file."""
    try:
        return large_frames.mapped_texts(rows.to_arrow_reader(at_once), names)
    except OSError as error:  # Arrow hands DuckDB's own error on as this.
        raise duckdb.InvalidInputException(str(error)) from None


def _explained(
    error: duckdb.Error, copy: Path, separator: str, path: Path, settings: Reading
) -> str:
    lines = [line for line in str(error).replace(str(copy), str(path)).splitlines() if line.strip()]
    remedy = "its quotes, or set --separator"
    if found := re.search(r"CSV Error on Line: (\d+)", lines[0]):
        # DuckDB counts a row whose cells hold line breaks as one line.
        number = _line_of(int(found[1]) - 1, path, settings, separator, True, True)
        cause = next((line for line in lines if re.match("Expected|Value with|Maximum", line)), "")
        return f"{path}, line {number} is not valid CSV; check {remedy}. {cause}"
    return f"Cannot read {path} as a table: {first_line(error)[:80]}. Check {remedy}."


def _line_of(
    row: int, path: Path, settings: Reading, separator: str, quoting: bool, blanks_count: bool
) -> int:
    """Returns the line of the file on which a row ends.

    DuckDB does not report lines, and blank lines and quoted line breaks shift them.
    """
    numbers = itertools.count(1)
    with files.open_text(path, settings.encoding) as text, contextlib.suppress(csv.Error):
        records = _split((line for line, _ in zip(text, numbers)), separator, quoting)
        next(itertools.islice((r for r in records if r or blanks_count), row, None), None)
    return next(numbers) - 1
