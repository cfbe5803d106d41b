"""Finds the table in a grid of cells, as a CSV file or a sheet holds it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Locator, Table
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import BLANKS
from fedtrain.errors import UserError

log = logging.getLogger(__name__)

_TOP_ROWS = 50
_NUMERIC = r"\s*[-+]?[.,]?\d"
_TOTAL = r"(?i)((grand |sub)?totals?|sum|average|mean):?"


def unique_names(cells: Iterable[object], source: object) -> list[str]:
    """Strips the names, numbers the empty ones and adds .1, .2 to repeats."""
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        wanted = name = str(cell).strip() or f"column_{position}"
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{wanted}.{repeats}"
        if repeats:
            log.warning("%s repeats the column name %r; the repeat is %r.", source, wanted, name)
        names[name] = None
    limits.COLUMNS.check(len(names), source)
    return list(names)


def table_in(grid: pd.DataFrame, locate: Locator, settings: Reading, source: object) -> Table:
    """Skips blank rows and titles, names the columns and checks that every row fits them.

    Args:
      grid: text cells; a cell is null where its row had ended.
      locate: describes a row of the grid.
      settings: says whether the file has a header.
      source: the file, for messages.
    """
    filled = np.column_stack([(grid[c].fillna("").str.strip() != "").to_numpy(bool) for c in grid])
    rows = np.flatnonzero(filled.any(axis=1))
    if not len(rows):
        raise UserError(f"{source} is empty; check --data.")
    if grid.shape[1] == 1:  # With one column, a blank row is a missing value.
        rows = np.arange(rows[0], rows[-1] + 1)
    rows = _below_titles(grid, filled, rows, locate, settings)

    top = [cell.strip() for cell in grid.iloc[rows[0]].dropna()]
    names = _given_names(top, settings)
    if names is None:
        names, rows = top, rows[1:]
    _check_widths(grid, filled, rows, len(names), locate)

    used = filled[rows].any(axis=0)
    columns = [position for position, name in enumerate(names) if name or used[position]]
    frame = grid.iloc[rows, columns].reset_index(drop=True)
    frame.columns = unique_names([names[position] for position in columns], source)
    table = Table(frame, lambda row: locate(int(rows[row])))
    _refuse_units_and_totals(table)
    return table


def _refuse_units_and_totals(table: Table) -> None:
    """Refuses a row of units or totals, which would otherwise be trained on like any other."""
    frame = table.frame
    if len(frame) < 4:
        return
    first, last = (frame.iloc[row].fillna("").str.strip() for row in (0, -1))
    below = (
        frame[1:_TOP_ROWS].fillna("").apply(lambda column: column.str.match(_NUMERIC).mean() > 0.8)
    )
    above_numbers = first[below & ~first.str.lower().isin(BLANKS)]
    if len(above_numbers) > 1 and not first.str.match(_NUMERIC).any():
        raise UserError(
            f"{table.locate(0)} looks like units or a second header ({above_numbers.iloc[0]!r}); "
            "remove it."
        )
    for name, cell in last[last != ""][:1].items():
        if re.fullmatch(_TOTAL, cell) and (frame[name].str.strip() == cell).sum() == 1:
            raise UserError(
                f"{table.locate(len(frame) - 1)} looks like a row of totals; remove it."
            )


def _below_titles(
    grid: pd.DataFrame, filled: np.ndarray, rows: np.ndarray, locate: Locator, settings: Reading
) -> np.ndarray:
    """A title is a row at the top that fills no more than half as many cells as those below."""
    top = grid.iloc[rows[:_TOP_ROWS]]
    counts, lengths = filled[rows[:_TOP_ROWS]].sum(axis=1), top.notna().sum(axis=1).to_numpy()
    usual_count, usual_length = np.median(counts), np.median(lengths)
    # Without a header, a row of full length is data, however many of its cells are missing.
    has_header = any(
        _is_header(list(row.dropna().str.strip()), settings) for _, row in top.iterrows()
    )
    titles = 0
    while titles < len(counts) - 1:
        is_sparse = has_header and counts[titles] <= min(usual_count / 2, 2)
        is_short = lengths[titles] < usual_length and counts[titles] <= usual_count / 2
        if not (is_sparse or is_short or str(grid.iat[rows[titles], 0]).startswith("sep=")):
            break
        text = " ".join(grid.iloc[rows[titles]].dropna()).strip()
        log.warning("%s: skipped %r as a title.", locate(int(rows[titles])), text[:60])
        titles += 1
    return rows[titles:]


def _is_header(row: list[str], settings: Reading) -> bool:
    names = set(settings.column_names)
    return not names or sum(cell in names for cell in row) > min(len(row), len(names)) / 2


def _given_names(top: list[str], settings: Reading) -> list[str] | None:
    """The names from --column_names, or None where the top row is a header."""
    names = list(settings.column_names)
    if _is_header(top, settings):
        return None
    # Rows to predict may lack the label's column.
    if len(top) == len(names) - 1 and settings.label in names:
        names.remove(settings.label)
    if len(top) < len(names) or any(top[len(names) :]):
        raise UserError(f"--column_names gives {len(names)} names for {len(top)} columns.")
    return names


def _check_widths(
    grid: pd.DataFrame, filled: np.ndarray, rows: np.ndarray, width: int, locate: Locator
) -> None:
    too_long = filled[rows, width:].any(axis=1)
    named = width if len(rows) and grid.iloc[rows, width - 1].notna().any() else width - 1
    too_short = grid.iloc[rows, max(named, 1) - 1].isna().to_numpy() & (grid.shape[1] > 1)
    if (too_long | too_short).any():
        row = int(rows[(too_long | too_short).argmax()])
        raise UserError(
            f"{locate(row)} has {grid.iloc[row].notna().sum()} cells where the table has {width} "
            "columns; correct the line, and put cells that hold the separator in double quotes."
        )
