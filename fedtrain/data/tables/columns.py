"""Decides what kind each column of a table is, and converts it to that kind.

A typed column is float32 (a number) or a pandas Categorical of text in which "" is missing.
"""

from __future__ import annotations

import functools
import logging

import numpy as np
import pandas as pd

from fedtrain.data import limits
from fedtrain.data.examples import Table
from fedtrain.data.reading import Reading
from fedtrain.data.tables import cells
from fedtrain.data.tables.cells import Cells, Numerals
from fedtrain.errors import UserError, listing, suggestion

log = logging.getLogger(__name__)

_MOSTLY = 0.9  # If this share of a column is numbers or dates, its other cells count as missing.
_PROSE_WORDS = 4


class ColumnReader:
    """Types the columns of one table."""

    def __init__(self, table: Table, settings: Reading) -> None:
        self._table = table
        self._settings = settings
        self.cells = functools.cache(lambda name: Cells.of(name, table.frame[name], table.locate))
        self._numerals = functools.cache(lambda name: Numerals(self.cells(name)))
        self._plain = functools.cache(lambda name: cells.plain_numbers(table.frame[name]))

    def require(self, names: tuple[str, ...], role: str) -> None:
        present = list(self._table.frame.columns)
        for name in names:
            if name not in present:
                hint = suggestion(name, present) or " If it has no header, set --column_names."
                raise UserError(
                    f"The data has no column {name!r} ({role}); it has {listing(present)}.{hint}"
                )

    def kind(self, name: str) -> str:
        """One of number, boolean, date, text and category."""
        if name in self._settings.text_columns:
            return "text"
        is_declared = isinstance(self._table.frame[name].dtype, pd.CategoricalDtype)
        if is_declared or name in self._settings.categorical_columns:
            return "category"
        if self._plain(name) is not None:
            return "number"
        column = self.cells(name)
        filled = column.count(~column.blank)
        if not filled or column.count(self._numerals(name).matches) >= _MOSTLY * filled:
            return "number"
        if (column.among(cells.TRUE + cells.FALSE + cells.MISSING)).all():
            return "boolean"
        if column.count(cells.looks_like_date(column)) >= _MOSTLY * filled:
            return "date"
        numeric = self._numerals(name).matches
        if column.count(numeric) > filled / 2 and numeric.sum() > 5:
            log.warning(
                "%s is no number, and too many others are not, so the column counts as categories. "
                "Clean it, or confirm that with --categorical_columns.",
                column.first(~numeric & ~column.blank),
            )
        words = column.distinct[~column.blank].str.count(r"\S+")
        is_prose = len(words) > max(20, filled / 2) and words.mean() >= _PROSE_WORDS
        return "text" if is_prose else "category"

    def read(self, name: str, kind: str) -> np.ndarray | pd.Categorical:
        if kind == "number":
            return self.numbers(name).astype(np.float32)
        column = self.cells(name)
        if kind == "boolean":
            true, false = (
                column.among((*cells.TRUE, "1", "1.0")),
                column.among((*cells.FALSE, "0", "0.0")),
            )
            self._report_unreadable(column, true | false, "boolean")
            spelled = np.select([true, false], ["true", "false"], "")
            return column.categorical(pd.Series(spelled, dtype=cells.TEXT))
        if kind == "date":
            dates = cells.read_dates(column, self._settings.date_order)
            self._report_unreadable(column, dates.notna().to_numpy(), "date")
            return column.categorical(dates)
        if kind in ("text", "embedding"):
            return column.categorical(column.distinct)
        return column.categories()

    def numbers(self, name: str) -> np.ndarray:
        """The column as float64, with NaN where it is missing."""
        values = self._plain(name)
        if values is None or self._may_group_thousands(name, values):
            numerals = self._numerals(name)
            values = numerals.read(self._settings.decimal, self._marks)
            self._report_unreadable(numerals.cells, numerals.matches, "number")
        too_large = np.abs(values) > np.finfo(np.float32).max
        if too_large.any():
            raise UserError(
                f"{self._table.locate(int(too_large.argmax()))}: column {name!r} holds an infinite "
                "or huge number; correct it or leave the cell empty."
            )
        return values

    def _may_group_thousands(self, name: str, values: np.ndarray) -> bool:
        """Whether a column that reads as 3.750 might mean 3750."""
        if self._table.frame[name].dtype != cells.TEXT or self._settings.decimal == "point":
            return False
        has_fractions = bool((np.modf(values)[0] != 0)[np.isfinite(values)].any())
        if not has_fractions or self._settings.decimal == "comma":
            return has_fractions
        return self._has_commas and self._marks == {"comma"}

    @functools.cached_property
    def _has_commas(self) -> bool:
        """Whether the first rows hold a comma, which is far quicker to find out than `_marks`."""
        top = (column for _, column in self._table.frame[:1000].items())
        return any(c.str.contains("[,\uff0c]").any() for c in top if c.dtype == cells.TEXT)

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table's first rows show beyond doubt."""
        marks: set[str] = set()
        for name, column in self._table.frame[:1000].items():
            if column.dtype == cells.TEXT:
                numerals = Numerals(Cells.of(name, column, self._table.locate))
                if (numerals.matches | numerals.cells.blank).mean() >= _MOSTLY:
                    marks |= numerals.marks()
        return marks

    @staticmethod
    def _report_unreadable(column: Cells, understood: np.ndarray, kind: str) -> None:
        unreadable = ~understood & ~column.blank
        count = column.count(unreadable)
        if count > column.count(understood):
            raise UserError(
                f"{column.first(unreadable)} is no {kind}; correct it or leave it empty."
            )
        if count:
            log.warning(
                "%s is no %s; %d such cell(s) count as missing. If the column holds categories, "
                "train with --categorical_columns.",
                column.first(unreadable), kind, count,
            )  # fmt: skip


def warn_of_empty_rows(features: pd.DataFrame, table: Table) -> None:
    """Warns of rows without a value, such as a line of dashes: they are seldom examples."""
    empty = np.ones(len(features), bool)
    for _, column in features.items():
        empty &= (column.isna() if column.dtype.kind == "f" else column == "").to_numpy()
        if not empty.any():
            return
    first = table.locate(int(empty.argmax()))
    log.warning("%d row(s) have no value for any feature; the first: %s.", empty.sum(), first)


def warn_of_similar_categories(values: pd.Series, subject: str) -> None:
    """Categories that differ only in case or a final full stop are probably one."""
    names = pd.Series(values.cat.categories, dtype=cells.TEXT)
    loose = names.str.normalize("NFKC").str.lower().str.rstrip(".")
    if len(names) <= limits.CLASSES.most and (similar := loose[loose.duplicated()]).size:
        log.warning(
            "%s has %s, which count as different.",
            subject,
            listing(names[loose == similar.iloc[0]]),
        )


def warn_of_identifiers(features: pd.DataFrame, kinds: dict[str, str]) -> None:
    """A column that numbers or names the rows teaches nothing, or gives the label away."""
    if len(features) < 20:
        return
    for name, column in features.items():
        if kinds[name] == "category":
            suspect = len(column.cat.categories) > 0.5 * len(column)
        else:
            is_whole = kinds[name] == "number" and (column % 1 == 0).all()
            is_dense = is_whole and column.max() - column.min() < 2 * len(column)
            suspect = is_dense and column.nunique() > 0.95 * len(column)
        if suspect:
            log.warning(
                "Column %r looks like an identifier; leave it out with --ignore_columns.", name
            )
