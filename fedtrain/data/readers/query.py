"""Runs --query, a DuckDB SELECT that sees the table `data` and nothing else."""

from __future__ import annotations

import dataclasses
import re

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from fedtrain.data import repeats
from fedtrain.data.examples import Examples, Table, repeated
from fedtrain.data.flow import Flow
from fedtrain.data.readers import frames
from fedtrain.data.reading import Reading
from fedtrain.data.tables import cells, dates, lines
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing, printable

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # With more, the order of grouped rows would change from run to run.
    "lock_configuration": True,
}


class QueryError(UserError):
    """The query has failed. The message may quote a row."""


def result_of(source: Examples | Table, settings: Reading) -> Table:
    """Returns the query's rows. Files that are clients are each queried alone, as sites are."""
    if not isinstance(source, Table):
        raise QueryError("--query needs a table, but the data has no columns. Remove it.")
    table = lines.without_empty_rows(source)
    lines.refuse_in_training(table, settings)
    repeats.refuse_copied_files(Examples(table.frame, files=table.files))
    typed, words = _typed(table, settings)
    files = table.files if settings.partition == "files" else None
    parts = [typed] if files is None else [typed.filter(files == n) for n in files.categories]
    results = [_run(str(settings.query), part) for part in parts]
    if not sum(map(len, results)):
        raise QueryError(f"--query gives no rows, of the {len(table):,} that were read.")
    frame = _as_frame(pa.concat_tables(results), words)
    lost = len(table) - len(frame)
    return dataclasses.replace(
        frames.from_frame(frame, "the result of --query"),
        files=None if files is None else repeated(list(files.categories), [*map(len, results)]),
        test=None if table.test is None else result_of(table.test, settings),
        folder=table.folder,
        defaults={key: name for key, name in table.defaults.items() if name in frame},
        flow=Flow(len(table)).without("query", lost, abs(lost)),
    )


def _typed(table: Table, settings: Reading) -> tuple[pa.Table, dict[str, dict[bool, str]]]:
    """Types the columns that the query names. The others pass through it as they were read.

    Returns:
      The table, and for each boolean column its own words for true and false.
    """
    query = str(settings.query).casefold().replace('""', '"')
    takes_all = re.search(r"columns\s*\(|#\d", query)
    named = [
        name
        for name in table.frame
        if takes_all or re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", query)
    ]
    reader, columns, words = ColumnReader(table, settings), {}, {}
    formats = reader.formats(named)
    for name in table.frame:
        if name not in formats:
            columns[name] = _untyped(table.frame[name])
            continue
        kind, values = formats[name].kind, pd.Series(reader.read(name, formats[name]))
        if kind == "number" and not _are_codes(reader, name, values):
            is_whole = (values.dropna() % 1 == 0).all()
            columns[name] = pa.array(values).cast(pa.int64() if is_whole else pa.float64())
        elif kind == "boolean":
            columns[name] = pa.array(np.asarray(values == "true"), mask=np.asarray(values == ""))
            written = pd.Series(reader.cells(name).texts()).astype(object)
            words[name] = {v: written[values == str(v).lower()].min() for v in (True, False)}
        elif kind == "date" and np.isnan((found := dates.seconds_and_offsets(values))[1]).all():
            columns[name] = pa.array(pd.to_datetime(found[0].round(3) * 1000, unit="ms"))
        else:  # A time with an offset stays text, since DuckDB would take it to UTC.
            texts = np.asarray(reader.cells(name).texts() if kind == "number" else values, object)
            columns[name] = pa.array(texts, pa.string(), mask=texts == "")
    return pa.table(columns), words


def _untyped(column: pd.Series) -> pa.Array:
    is_mixed = column.dtype == object
    return pa.array(column.map(cells.as_text, na_action="ignore") if is_mixed else column)


def _are_codes(reader: ColumnReader, name: str, numbers: pd.Series) -> bool:
    """Whether numbers would merge cells that differ, as for long record numbers, or 042 and 42."""
    if (numbers.abs() >= 2**53).any():
        return True
    column = reader.cells(name)
    is_padded = cells.matching(column.distinct, r"0\d+")
    return bool(is_padded.any()) and numbers.nunique() < (~column.blank).sum()


def _run(query: str, data: pa.Table) -> pa.Table:
    try:
        with duckdb.connect(config=_SETTINGS) as database:
            statements = database.extract_statements(query)
            if [each.type for each in statements] != [duckdb.StatementType.SELECT]:
                raise QueryError("--query must be one SELECT, on the table data.")
            database.register("data", data)
            relation = database.sql(statements[0])
            result, names = relation.to_arrow_table(), pd.Index(relation.columns)
    except duckdb.Error as error:
        reason = printable(" ".join(str(error).split("\n\nLINE")[0].split())[:600])
        raise QueryError(f"--query has failed. {reason}") from None
    if names.has_duplicates:
        raise QueryError(
            f"--query gives {listing(names[names.duplicated()])} twice. To change a column in its "
            "place, write SELECT * REPLACE (... AS name)."
        )
    return result


def _as_frame(result: pa.Table, words: dict[str, dict[bool, str]]) -> pd.DataFrame:
    """Converts the result, and gives each boolean column of the file its own words back."""
    columns = {}
    for name, column in zip(result.column_names, result.columns, strict=True):
        is_decimal = pa.types.is_decimal(column.type)
        columns[name] = (column.cast(pa.float64()) if is_decimal else column).to_pandas()
        if pa.types.is_boolean(column.type) and name in words:
            own = {v: w if isinstance(w, str) else str(v) for v, w in words[name].items()}
            columns[name] = columns[name].map(own)
    return pd.DataFrame(columns)
