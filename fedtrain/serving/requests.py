"""The rows that a trained model is asked about, and the columns that go before its answers."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedtrain.data import large_frames, loading, readers, spill, windows
from fedtrain.data.examples import Examples, Table
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables import lines, times
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing

log = logging.getLogger(__name__)


def as_table(data: object, schema: Schema) -> object:
    """Takes the short forms of data: texts for a model of one text, or named inputs without `x`."""
    if schema.inputs and isinstance(data, Mapping) and schema.inputs[0].name in data:
        return data if isinstance(data.get("x"), Mapping) else {"x": data}
    is_of_text = [c.kind in ("text", "tokens", "embedding") for c in schema.columns] == [True]
    if is_of_text and isinstance(data, list | pd.Series):
        return pd.DataFrame({schema.columns[0].name: pd.Series(list(data), dtype=object)})
    return data


@dataclasses.dataclass(frozen=True)
class Request:
    """Typed examples, of which `rows` are to be predicted.

    Attributes:
      source: the data as it was read.
      subjects: for each prediction, the row of `source` that it is about, or -1 if there is none.
      context: for a forecast, the client and the time of each prediction.
      exposure: each row's, if the model has an --exposure_column and the data holds it.
    """

    source: Examples | Table
    examples: Examples
    rows: np.ndarray
    subjects: np.ndarray
    context: dict[str, np.ndarray]
    exposure: np.ndarray | None = None

    @classmethod
    def of(cls, data: object, schema: Schema, settings: Reading) -> Request:
        data = as_table(data, schema)
        source = data if isinstance(data, Examples | Table) else readers.read_test(data, settings)
        if isinstance(source, Table) and not schema.is_table:
            source = lines.without_empty_rows(source)
        examples = loading.for_model(source, schema, settings, labelled=False)
        if not schema.window:
            rows = spill.by_row(np.arange(len(examples)))
            return cls(source, examples, rows, rows, {}, _exposure(source, settings))

        line = windows.timeline(examples, settings, schema.frequency)
        length, labels = schema.window.length, [c.name for c in schema.columns if c.is_label]
        is_usable = (line.places >= length - 1) & windows.have_a_label(line, labels, length)
        rows = np.flatnonzero(is_usable)
        if not len(rows):
            raise UserError(
                f"A forecast needs {length} rows in a row without a gap in time, and a label in "
                f"one of them. The data has at most {line.places.max() + 1} in a row."
            )
        context = {}
        if (series := windows.series_of(line.examples, settings)) is not None:
            name = "file" if settings.partition == "files" else str(settings.client_column)
            context[name] = np.asarray(series)[rows]
        _warn_of_ends_without_forecast(line, series, is_usable)
        ahead = windows.times_ahead(line, settings.ahead)
        name = settings.time_column[0] if len(settings.time_column) == 1 else "time"
        if times.are_dates(examples.time_formats):
            context[name] = np.asarray(ahead.as_dates())[rows]
        else:
            numbers = ahead.seconds[rows]
            context[name] = numbers.astype(np.int64) if (numbers % 1 == 0).all() else numbers
        subjects = np.where(line.targets >= 0, line.order[line.targets], -1)[rows]
        return cls(source, line.examples, rows, subjects, context)

    def leading_columns(self, kept: tuple[str, ...], part: slice) -> dict[str, object]:
        """Returns the `kept` columns of `rows[part]` in their original format, then the context."""
        context: dict[str, object] = {name: v[part] for name, v in self.context.items()}
        if not kept:
            return context
        if not isinstance(self.source, Table):
            raise UserError("--keep_columns needs a table, but the data has no columns. Remove it.")
        table = self.source.named_like(kept)
        loading.require(table, kept, "--keep_columns")
        columns = {name: table.frame[name] for name in kept}
        # A forecast past the last row has no cells, so whole numbers must allow missing values.
        if self.context and (self.subjects < 0).any():
            columns = {name: column.astype(object) for name, column in columns.items()}
        rows = self.subjects[part]
        return {n: large_frames.take_nearby(c, rows) for n, c in columns.items()} | context


def _exposure(source: Examples | Table, settings: Reading) -> np.ndarray | None:
    name = settings.exposure_column
    if not (
        name and isinstance(source, Table) and name in (table := source.named_like([name])).frame
    ):
        return None
    reader = ColumnReader(table, settings)
    values = reader.numbers(name, dataclasses.replace(reader.formats([name])[name], kind="number"))
    for row in np.flatnonzero(values < 0)[:1]:
        raise UserError(f"{table.locate(row)} has the exposure {values[row]:g}; correct it.")
    return values


def _warn_of_ends_without_forecast(
    line: windows.Timeline, series: pd.Categorical | None, is_usable: np.ndarray
) -> None:
    codes = np.zeros(len(is_usable)) if series is None else series.codes
    if (is_stuck := np.append(np.diff(codes) != 0, True) & ~is_usable).any():
        log.warning(
            "The last rows of %s make no whole window with a label, so nothing after them is "
            "forecast.",
            "the data" if series is None else listing(series[is_stuck]),
        )
