"""Reads each column of a table in its format, and names the cells that do not fit.

A typed column is float64 (a number) or a pandas Categorical of text in which "" is missing.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from fedtrain.data import differences, large_frames, spill
from fedtrain.data.examples import Table
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.tables import cells, dates, formats, numerals
from fedtrain.data.tables.cells import TEXT, Cells
from fedtrain.data.tables.formats import CellCounts
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)
_MAY_BE_THOUSANDS = r"\s*[+-]?[1-9]\d{0,2}\.\d{3}([eE].*)?\s*"


class ColumnReader:
    def __init__(
        self, table: Table, settings: Reading, trained: Mapping[str, ColumnFormat] | None = None
    ) -> None:
        """Reads `table`. For a trained model's data, `trained` has the formats of training."""
        self._table, self._settings, self._trained = table, settings, trained or {}
        earlier = (value for known in self._trained.values() for value in known.missing_values)
        self._missing = missing = tuple(dict.fromkeys([*earlier, *settings.missing_values]))
        frame = table.frame
        self.cells = functools.cache(
            lambda name: Cells.of(name, frame[name], table.locate).without(missing)
        )
        self._numerals = functools.cache(lambda name: numerals.Numerals(self.cells(name)))
        self._dates = functools.cache(lambda name: dates.Dates(self.cells(name).distinct))
        self.plain_numbers = functools.cache(lambda name: cells.plain_numbers(frame[name], missing))
        self.cell_counts = functools.cache(self._cell_counts)

    def _cell_counts(self, name: str) -> CellCounts:
        column, plain = self._table.frame[name], self.plain_numbers(name)
        if plain is None:
            order = self._trained[name].date_order if name in self._trained else ""
            order = order if self._settings.date_order == "auto" else self._settings.date_order
            cell_counts = CellCounts.of_cells(
                self.cells(name), self._numerals(name), self._dates(name), order
            )
            is_declared = isinstance(column.dtype, pd.CategoricalDtype)
            return dataclasses.replace(cell_counts, is_declared=is_declared)
        filled, shows_point, has_none = int((~np.isnan(plain)).sum()), False, False
        if column.dtype == TEXT:
            # Where there is such a cell, one is usually among the first.
            parts = itertools.chain([column[:100]], large_frames.pieces(column))
            shows_point = bool(filled) and any(map(_show_a_point, parts))
            missing = (
                column.iloc[part][np.isnan(plain[part])] for part in spill.slices(len(plain))
            )
            has_none = filled < len(plain) and any(map(_hold_a_word_for_none, missing))
        marks = frozenset(["point"] * shows_point)
        return CellCounts(
            filled, +collections.Counter({"": filled}), marks=marks, has_none=has_none
        )

    def formats(self, names: Iterable[str]) -> dict[str, ColumnFormat]:
        """Resolves the formats of these columns.

        In training, the other columns are read too, since they may show the file's decimal mark.
        """
        names, frame = list(names), self._table.frame
        neighbours = [] if self._trained else [n for n in frame if frame[n].dtype == TEXT]
        by_column = {
            name: (self if name in names else self._for_neighbour(name)).cell_counts(name)
            for name in dict.fromkeys([*names, *neighbours])
        }
        resolved = formats.resolve(by_column, self._settings, self._trained)
        return {name: self._refined(name, resolved[name]) for name in names}

    def _refined(self, name: str, known: ColumnFormat) -> ColumnFormat:
        """Adds what only all of a column's distinct values together can show."""
        if known.kind == "category" and name not in self._trained:
            return dataclasses.replace(known, keeps_zeros=self.cells(name).differ_in_final_zeros())
        is_time = name in self._settings.time_column and name not in self._settings.numeric_columns
        if known.kind == "number" and is_time and name not in self._trained:
            plain = self.plain_numbers(name)
            order = None if plain is None else dates.order_of_digits(plain)
            return (
                known
                if order is None
                else ColumnFormat("date", date_order=order, missing_values=known.missing_values)
            )
        return known

    def _for_neighbour(self, name: str) -> ColumnReader:
        """Returns the reader for a column that only serves as evidence of the file's formats.

        Of an ignored column it reads only the top rows. Such a column is often an identifier, whose
        distinct cells would fill the memory.
        """
        frame = self._table.frame
        if name not in self._settings.ignore_columns or len(frame) <= spill.ROWS_PER_SLICE:
            return self
        top = Table(frame.iloc[: spill.ROWS_PER_SLICE], self._table.locate)
        return ColumnReader(top, self._settings)

    def read(self, name: str, known: ColumnFormat) -> np.ndarray | pd.Categorical:
        if known.kind == "number":
            return self.numbers(name, known)
        column = self.cells(name)
        if known.kind == "date":
            return column.categorical(dates.in_iso(*self._instants(name, known)))
        if known.kind == "boolean":
            true = column.among((*cells.TRUE, "1", "1.0"))
            false = column.among((*cells.FALSE, "0", "0.0"))
            self._report_unreadable(column, true | false, known)
            words = np.select([true, false], ["true", "false"], "")
            return column.categorical(pd.Series(words, dtype=TEXT))
        if known.kind in ("text", "tokens", "embedding"):
            return column.texts()
        self._warn_of_numbers_as_categories(name)
        return column.categories(known.keeps_zeros)

    def numbers(self, name: str, known: ColumnFormat) -> np.ndarray:
        """The column as float64, with NaN where it is missing."""
        plain, text = self.plain_numbers(name), self._table.frame[name]
        # 3.750 may mean 3750, so the fast parse holds only if the decimal mark is surely a point.
        is_doubtful = known.decimal != "point" or self._has_changed(name, known)
        with_points = (_have_a_point(part).any() for part in large_frames.pieces(text))
        if plain is None or (is_doubtful and text.dtype == TEXT and any(with_points)):
            values = self.cells(name).numbers(self._parsed_numbers(name, known))
        else:
            values = plain
        if named := numerals.named_numbers(self._missing):
            parts = (values[part] for part in spill.slices(len(values)))
            cleared = (np.where(np.isin(part, named), np.nan, part) for part in parts)
            values = spill.gathered(cleared, values.shape, np.float64)
        too_large = (values > _LARGEST) | (values < -_LARGEST)
        if too_large.any():
            row = int(too_large.argmax())
            cell = str(self._table.frame[name].iloc[row]).strip()[:30]
            raise UserError(
                f"{self._table.locate(row)}: column {name!r} holds an infinite or huge number; "
                f"correct it, or set --missing_values={cell}."
            )
        self._check_units(name, known, values)
        return values

    def _parsed_numbers(self, name: str, known: ColumnFormat) -> np.ndarray:
        column, found, cell_counts = self.cells(name), self._numerals(name), self.cell_counts(name)
        self._check_convention(name, found.only, found.two_ways, known, "decimal")
        # Later data may add a unit that training's numbers went without.
        unit = known.unit or (cell_counts.unit if not known.is_duration else "")
        values = np.where(found.in_words_other_than(unit), np.nan, found.values(known.decimal))
        if known.is_duration:
            lengths = numerals.seconds(column)
            values = np.where(np.isnan(lengths), values, lengths)
        values[column.distinct.isin(known.stray_words).to_numpy(bool)] = np.nan
        self._report_unreadable(column, ~np.isnan(values), known)
        if count := column.count(at_limit := found.at_limit & ~np.isnan(values)):
            log.warning(
                "%s is a limit; %d such cell(s) count as the number that they state.",
                column.first(at_limit), count,
            )  # fmt: skip
        is_bare = (found.units == "") & (np.abs(values) > 1)
        is_bare &= ~column.are_numbers & ~np.isin(values, numerals.named_numbers(self._missing))
        if cell_counts.numbers["%"] and is_bare.any():
            raise UserError(
                f"{column.first(is_bare)} has no % where others have, so it would be a hundred "
                "times as large; spell them alike."
            )
        return values

    def _check_units(self, name: str, known: ColumnFormat, values: np.ndarray) -> None:
        found = self.cell_counts(name).numbers
        units = {u for u in found if u and not numerals.is_word(u)} | {self.cell_counts(name).unit}
        problem = ""
        if len(all_units := sorted((units | {known.unit}) - {""})) > 1:
            problem = f"has the units {listing(all_units)}, which are not converted; give it one"
        elif name in self._trained and not known.unit and any(map(numerals.is_word, units)):
            log.warning("Column %r is in %r here, and had no unit in training.", name, max(units))
        elif known.is_duration and found[""] > (values == 0).sum():
            problem = (
                "holds lengths of time, so its bare numbers would count as seconds; write them "
                "all like 0:01:30"
            )
        elif known.unit == "%" and not found["%"] and _are_mostly_above_1(values):
            problem = "was in % in training, so 12 would mean 1200%; write 12% or 0.12"
        if problem:
            accepted = self._settings.accept_differences
            differences.refuse_unless_accepted(name, f"Column {name!r} {problem}", accepted)

    def _instants(self, name: str, known: ColumnFormat) -> tuple[np.ndarray, np.ndarray]:
        """Returns each distinct cell's seconds since 1970, and its offset from UTC."""
        column, found = self.cells(name), self._dates(name)
        if known.date_order not in ("ymd", "yw"):
            self._check_convention(name, found.only, found.two_ways, known, "date_order")
        seconds, offsets, is_placeholder, is_short = found.read(known.date_order, known.first_year)
        self._report_unreadable(column, ~np.isnan(seconds) | is_placeholder, known)
        if is_placeholder.any():
            log.warning(
                "%s stands for no date; %d such cell(s) count as missing.",
                column.first(is_placeholder), column.count(is_placeholder),
            )  # fmt: skip
        named = dates.named_dates(self._missing, known.date_order, known.first_year)
        seconds = np.where(np.isin(seconds, named), np.nan, seconds)
        if (is_short := is_short & ~np.isnan(seconds)).any() and not known.first_year:
            _check_short_years(column, seconds, is_short)
        return seconds, offsets

    def _has_changed(self, name: str, known: ColumnFormat, flag: str = "decimal") -> bool:
        """Whether this file's own cells have overruled the convention of training."""
        earlier = getattr(self._trained.get(name), flag, "")
        return getattr(self._settings, flag) == "auto" and earlier not in ("", getattr(known, flag))

    def _check_convention(
        self,
        name: str,
        only: Mapping[str, np.ndarray],
        two_ways: np.ndarray,
        known: ColumnFormat,
        flag: str,
    ) -> None:
        """Refuses cells that contradict the column's --decimal or --date_order, or need one."""
        column, chosen = self.cells(name), getattr(known, flag)
        what = {"decimal": "decimal mark", "date_order": "order of day and month"}[flag]
        for other, which in only.items():
            if other != chosen and which.any():
                raise UserError(
                    f"{column.first(which)} has another {what} than expected (--{flag}={chosen}); "
                    "use one."
                )
        if not two_ways.any():
            return
        remedy = " or ".join(f"--{flag}={choice}" for choice in only)
        if chosen and self._has_changed(name, known, flag):
            log.warning(
                "%s is read with --%s=%s, as other cells of this data show, unlike in training.",
                column.first(two_ways), flag, chosen,
            )  # fmt: skip
        elif (
            not chosen
            and flag == "decimal"
            and not column.distinct[two_ways].str.contains(",").any()
        ):
            # Beside 950, the cell 1.200 is likelier to be twelve hundred. Where every cell has
            # three decimals, they are likelier to be decimals, and a mistake only scales them.
            if (cells.matching(column.distinct, r"[+-]?[1-9]\d{1,2}") & ~column.are_numbers).any():
                refuse_in_a_new_run(
                    f"{column.first(two_ways)} can be read in two ways; set {remedy}."
                )
            log.warning(
                "%s is read with a decimal point; set %s to be sure.",
                column.first(two_ways),
                remedy,
            )
        elif not chosen:
            raise UserError(f"{column.first(two_ways)} can be read in two ways; set {remedy}.")

    def _warn_of_numbers_as_categories(self, name: str) -> None:
        cell_counts, column = self.cell_counts(name), self.cells(name)
        if self._trained or cell_counts.is_declared or name in self._settings.categorical_columns:
            return
        found = self._numerals(name)
        if found.matches.sum() > 5 and cell_counts.numbers.total() > cell_counts.filled / 2:
            odd = ~column.blank & ~(found.matches & (found.units == cell_counts.unit))
            log.warning(
                "%s is no plain number, and too many others are not, so the column counts as "
                "categories. Clean it, set --missing_values, or confirm that with "
                "--categorical_columns.",
                column.first(odd),
            )
        elif cell_counts.dates > cell_counts.filled / 2:
            log.warning(
                "Too many cells of column %r are no dates, such as %s, so it counts as categories. "
                "Clean it, set --missing_values, or confirm with --categorical_columns.",
                name, listing(cell_counts.words or cell_counts.numbers, 3),
            )  # fmt: skip

    @staticmethod
    def _report_unreadable(column: Cells, understood: np.ndarray, known: ColumnFormat) -> None:
        unreadable = ~understood & ~column.blank
        new = unreadable & ~column.distinct.isin(known.stray_words).to_numpy(bool)
        kind = f"number in {known.unit}" if numerals.is_word(known.unit) else known.kind
        if column.count(new) > column.count(understood):
            raise UserError(
                f"{column.first(new)} is no {kind}; correct it, or name it in --missing_values."
            )
        if unreadable.any():
            log.warning(
                "%s is no %s; %d such cell(s) count as missing. Confirm that with "
                "--missing_values, or train with --categorical_columns.",
                column.first(unreadable), kind, column.count(unreadable),
            )  # fmt: skip


@overridable
def column_reader(
    table: Table, settings: Reading, trained: Mapping[str, ColumnFormat] | None = None
) -> ColumnReader:
    return ColumnReader(table, settings, trained)


def _check_short_years(column: Cells, seconds: np.ndarray, is_short: np.ndarray) -> None:
    """Refuses years of two digits if one would lie years ahead, and otherwise warns of them."""
    is_ahead = is_short & dates.lie_years_ahead(seconds, time.time())
    shown = is_ahead if is_ahead.any() else is_short
    date = dates.in_iso(seconds[[column.codes[shown[column.codes].argmax()]]])[0][:10]
    message = (
        f"{column.first(shown)} has a year of two digits, and is read as {date}. Such years count "
        f"from {dates.FIRST_YEAR}; set --first_year to the earliest that can occur."
    )
    if is_ahead.any():
        refuse_in_a_new_run(message)
    log.warning("%s", message)


def _are_mostly_above_1(values: np.ndarray) -> bool:
    return (np.abs(values) > 1).sum() > (np.abs(values) <= 1).sum()


def _have_a_point(texts: pd.Series) -> np.ndarray:
    return texts.str.contains(".", regex=False).fillna(False).to_numpy(bool)


def _hold_a_word_for_none(texts: pd.Series) -> bool:
    blanks = texts.dropna().str.strip().str.lower()
    return bool((blanks.isin(cells.blank_words()) & ~blanks.isin(cells.missing_words())).any())


def _show_a_point(plain: pd.Series) -> bool:
    """Whether one of these plain numbers has a point that cannot be a mark for thousands."""
    with_point = plain[_have_a_point(plain)]
    is_number = cells.matching(with_point, r".*\d.*")
    return bool((is_number & ~cells.matching(with_point, _MAY_BE_THOUSANDS)).any())
