"""Finds the lines of a sheet or text file that are no examples: empty ones, units and totals."""

from __future__ import annotations

import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from fedtrain.data import large_frames, spill
from fedtrain.data.examples import Table
from fedtrain.data.reading import Reading
from fedtrain.data.schema import Schema
from fedtrain.data.tables.cells import TEXT, Cells, as_text, blank_words, tidied
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

_TOP_ROWS, _FEWEST_ROWS = 50, 4
_NUMERIC = re.compile(
    r"[-+\u2212('$\u20ac\u00a3\u00a5<>=\u2264\u2265 ]*[.,]?\d|-?P[\dT-]|[-+]?[Ii]nf"
)
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean):?")
_Row = dict[str, str]  # This has a row's cells that hold anything, by column.


def are_empty(table: Table) -> np.ndarray:
    """Marks the rows in which no cell holds anything."""

    def is_empty(cells: pd.Series) -> pd.Series:
        return cells.fillna("").str.strip() == "" if cells.dtype == TEXT else cells.isna()

    empty = np.ones(len(table), bool)
    for _, column in table.frame.items():
        empty &= large_frames.marked(column, is_empty)
        if not empty.any():
            break
    return empty


def without_empty_rows(table: Table) -> Table:
    if not (empty := are_empty(table)).any():
        return table
    first = table.locate(int(empty.argmax()))
    log.info("%d empty row(s) are left out; the first: %s.", empty.sum(), first)
    return table.take(spill.by_row(np.flatnonzero(~empty)))


@overridable
def refuse_in_training(table: Table, settings: Reading) -> None:
    """Refuses a first row of units or a last row of totals, judging by the other rows."""
    missing = {*blank_words(), *(value.lower() for value in settings.missing_values)}
    declared = {*settings.categorical_columns, *settings.text_columns}
    recurs = functools.partial(_recurs, table)

    spans = [span for span in table.spans if len(span) >= _FEWEST_ROWS]
    for span, first, last in zip(spans, *_ends(table, spans), strict=True):
        if not any(map(_NUMERIC.match, first.values())):
            below = table.frame.iloc[span.start + 1 : span[:_TOP_ROWS].stop]
            words = [
                cell
                for name, cell in first.items()
                if cell.lower() not in missing and _are_numbers(below[name])
            ]
            if len(words) > 1 or (words and not any(itertools.starmap(recurs, first.items()))):
                _refuse_units(table, span[0], words)
        _refuse_totals(
            table, span[-1], last, lambda name, cell: name in declared or recurs(name, cell)
        )


@overridable
def refuse_for_model(table: Table, schema: Schema, settings: Reading) -> None:
    """Refuses a row of units or totals in data for a trained model.

    It goes by the schema, so that a single row is judged as it would be among others.
    """
    if not table.spans:
        return
    columns = {column.name: column for column in schema.columns if column.missing < 1}

    def is_known(name: str, cell: str) -> bool:
        column = columns.get(name)
        if column is None:
            is_class = name == settings.label and cell in map(str, schema.task.classes)
            return is_class or _recurs(table, name, cell)
        if column.kind == "hashed":
            return _recurs(table, name, cell)
        return column.kind in ("text", "tokens", "embedding") or cell in column.vocabulary

    filled = np.flatnonzero(~are_empty(table))
    within = (filled[slice(*filled.searchsorted([s.start, s.stop]))] for s in table.spans)
    spans = [range(rows[0], rows[-1] + 1) for rows in within if len(rows)]
    for span, top, last in zip(spans, *_ends(table, spans), strict=True):
        first = {name: cell for name, cell in top.items() if name in columns}
        words = []
        for name, cell in first.items():
            known = columns[name].format
            missing = (
                *blank_words(),
                *known.stray_words,
                *known.missing_values,
                *settings.missing_values,
            )
            is_missing = cell.lower() in map(str.lower, missing)
            if known.kind == "number" and not is_missing and not _NUMERIC.match(cell):
                words.append(cell)
        is_data = any(
            _NUMERIC.match(cell)
            or cell in columns[name].vocabulary
            or (len(words) == 1 and is_known(name, cell))
            for name, cell in first.items()
        )
        if not is_data:
            _refuse_units(table, span[0], words)
        _refuse_totals(table, span[-1], last, is_known)


def _ends(table: Table, spans: list[range]) -> tuple[list[_Row], list[_Row]]:
    """Returns the first row of each span, and the last one of each."""
    places = [*(span[0] for span in spans), *(span[-1] for span in spans)]
    values = (column.array[place] for _, column in table.frame.items() for place in places)
    texts = pd.Series(["" if pd.isna(value) else as_text(value) for value in values], dtype=TEXT)
    names = list(table.frame.columns)
    cells = tidied(texts).str.strip().to_numpy(object).reshape(len(names), len(places))
    rows = [{name: cell for name, cell in zip(names, row) if cell} for row in cells.T]
    return rows[: len(spans)], rows[len(spans) :]


def _recurs(table: Table, name: str, cell: str) -> bool:
    parts = (Cells.of(name, part, table.locate) for part in large_frames.pieces(table.frame[name]))
    counts = (part.count((part.distinct == cell).to_numpy(bool)) for part in parts)
    return any(so_far > 1 for so_far in itertools.accumulate(counts))


def _are_numbers(column: pd.Series) -> bool:
    return sum(bool(_NUMERIC.match(as_text(cell).strip())) for cell in column) > 0.8 * len(column)


def _refuse_units(table: Table, row: int, words: Collection[str]) -> None:
    for word in words:
        raise UserError(
            f"{table.locate(int(row))} looks like units or a second header ({word!r}); remove it, "
            "or name such a cell in --missing_values."
        )


def _refuse_totals(
    table: Table, row: int, cells: _Row, is_value: Callable[[str, str], bool]
) -> None:
    for name, cell in itertools.islice(cells.items(), 1):
        if _TOTAL.fullmatch(cell) and not is_value(name, cell):
            raise UserError(
                f"{table.locate(int(row))} looks like a row of totals; remove it. If {cell!r} is a "
                f"category, train with it and name {name!r} in --categorical_columns."
            )
