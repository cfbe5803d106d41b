"""Finds the table in a grid of cells, as a CSV file or a sheet holds it."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from fedtrain.data import large_frames, limits, spill
from fedtrain.data.examples import Locator, Table
from fedtrain.data.reading import Reading, loosely
from fedtrain.errors import UserError
from fedtrain.system.overrides import overridable

log = logging.getLogger(__name__)

_TOP_ROWS = 50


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


@overridable
def table_in(
    grid: pd.DataFrame,
    locate: Locator,
    settings: Reading,
    source: object,
    typed: Callable[[int], pd.DataFrame] | None = None,
) -> Table:
    """Skips blank lines and titles, names the columns and checks that every row fits them.

    A row of empty cells stays, since `predict` owes it an answer.

    Args:
      grid: text cells; a cell is null where its row had ended.
      locate: describes a row of the grid.
      settings: says whether the file has a header.
      source: the file, for messages.
      typed: gives the grid's own values, if it has any but text, from the first row of data.
    """
    is_filled = np.zeros(len(grid), bool)
    for position in range(grid.shape[1]):
        is_filled |= _filled(grid, position)
        if is_filled.all():
            break
    all_filled = np.flatnonzero(is_filled)
    if not len(all_filled):
        raise UserError(f"{source} is empty; check --data.")
    rows = _below_titles(grid, all_filled, locate, settings)

    top = [cell.strip() for cell in grid.iloc[rows[0]].dropna()]
    names, start = _given_names(top, settings), rows[0] if rows[0] > all_filled[0] else 0
    if names is None:
        names, rows, start = top, rows[1:], rows[0] + 1
    _check_widths(grid, rows, len(names), locate)
    _refuse_repeated_header(grid, rows, names, locate)

    columns = [at for at, name in enumerate(names) if name or _filled(grid, at)[rows].any()]
    is_row = (is_filled | grid.iloc[:, min(1, grid.shape[1] - 1)].notna().to_numpy())[start:]
    cells = typed(start) if typed else grid
    arrays = [column.array for _, column in cells.items()]
    frame = pd.DataFrame({at: arrays[at][start:] for at in columns}, copy=False)
    kept: range | np.ndarray = range(start, len(grid))
    if not is_row.all():
        frame = large_frames.take(frame, np.flatnonzero(is_row))
        kept = spill.by_row(start + np.flatnonzero(is_row))
    frame.columns = unique_names([names[position] for position in columns], source)
    return Table(frame, lambda row: locate(int(kept[row])), spans=(range(len(frame)),))


def _filled(grid: pd.DataFrame, position: int) -> np.ndarray:
    return large_frames.marked(grid.iloc[:, position], lambda c: c.fillna("").str.strip() != "")


@overridable
def _refuse_repeated_header(
    grid: pd.DataFrame, rows: np.ndarray, names: list[str], locate: Locator
) -> None:
    """Refuses a row that repeats the header, as happens when files are concatenated."""
    for position, name in enumerate(names):
        is_name = functools.partial(_are_equal_to, name)
        rows = rows[large_frames.marked(grid.iloc[:, position], is_name)[rows]]
        if len(names) < 2 or not len(rows):
            return
    if not all(re.match(r"[-+\d.]|$", name) for name in names):  # Else there is no header at all.
        raise UserError(f"{locate(int(rows[0]))} repeats the header; remove it.")


def _are_equal_to(name: str, cells: pd.Series) -> pd.Series:
    return cells.fillna("").str.strip().str.lstrip("\ufeff") == name


def _below_titles(
    grid: pd.DataFrame, rows: np.ndarray, locate: Locator, settings: Reading
) -> np.ndarray:
    """Returns `rows` without the titles: top rows that fill at most half the usual cells."""
    top = grid.iloc[: rows[:_TOP_ROWS][-1] + 1].astype(object).iloc[rows[:_TOP_ROWS]]
    cells = [[cell for cell in row if isinstance(cell, str)] for row in top.to_numpy()]
    counts = np.array([sum(bool(cell.strip()) for cell in row) for row in cells])
    lengths = np.array([len(row) for row in cells])
    usual_count, usual_length = np.median(counts), np.median(lengths)
    # Without a header, a row of full length is data, however many of its cells are missing.
    has_header = any(_is_header([cell.strip() for cell in row], settings) for row in cells)
    titles, wanted = 0, {loosely(name) for name in settings.wanted_columns}
    while titles < len(counts) - 1:
        if settings.expected_columns and wanted <= {*map(loosely, cells[titles])}:
            break
        is_sparse = has_header and counts[titles] <= min(usual_count / 2, 2)
        is_short = lengths[titles] < usual_length and counts[titles] <= usual_count / 2
        if not (is_sparse or is_short or str(grid.iat[rows[titles], 0]).startswith("sep=")):
            break
        text = " ".join(cells[titles]).strip()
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
    without_labels = [name for name in names if name not in settings.labels_among(names)]
    if len(top) == len(without_labels):
        names = without_labels
    if len(top) < len(names) or any(top[len(names) :]):
        raise UserError(
            f"--column_names gives {len(names)} names for {len(top)} columns; correct it, or "
            "set --separator."
        )
    return names


def _check_widths(grid: pd.DataFrame, rows: np.ndarray, width: int, locate: Locator) -> None:
    too_long = np.zeros(len(rows), bool)
    for position in range(width, grid.shape[1]):
        too_long |= _filled(grid, position)[rows]
    named = width if grid.iloc[:, width - 1].notna().to_numpy()[rows].any() else width - 1
    too_short = grid.iloc[:, max(named, 1) - 1].isna().to_numpy()[rows] & (grid.shape[1] > 1)
    if (too_long | too_short).any():
        row = int(rows[(too_long | too_short).argmax()])
        raise UserError(
            f"{locate(row)} has {grid.iloc[row].notna().sum()} cells where the table has {width} "
            "columns; correct the line, put cells that hold the separator in double quotes, or "
            "set --separator."
        )
