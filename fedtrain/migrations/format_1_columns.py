"""How the release of format 1 typed and read columns, with its mistakes. No new run uses it."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data.examples import Table
from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.tables import cells
from fedtrain.data.tables.cells import TEXT, Cells
from fedtrain.errors import UserError

log = logging.getLogger(__name__)

_GAP = "[ '\u2019\u00a0\u202f\u2009]"
_UNIT = "[$\u20ac\u00a3\u00a5%]"
_WITH_POINT = r"[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_WITH_COMMA = r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?"
_TIME = r"([ T,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?( ?(Z|UTC|[+-]\d\d:?\d\d))?)?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + _TIME
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)" + _TIME
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_IN_WORDS = rf"(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )(\d{{4}}|\d\d)" + _TIME


_MOSTLY = 0.9  # If this share of a column is numbers or dates, its other cells count as missing.
_PROSE_WORDS = 4


class ColumnReader:
    """Types the columns of one table."""

    def __init__(
        self, table: Table, settings: Reading, trained: Mapping[str, ColumnFormat] | None = None
    ) -> None:
        if settings.missing_values or settings.first_year or settings.date_order == "ymd":
            raise UserError(
                "This run was begun by a release without --missing_values, --first_year and "
                "--date_order=ymd, and reads its data as that did. Remove the flag, or train anew."
            )
        self._table, self._settings, self._trained = table, settings, trained or {}
        self.cells = functools.cache(lambda name: Cells.of(name, table.frame[name], table.locate))
        self._numerals = functools.cache(lambda name: Numerals(self.cells(name)))
        self._plain = functools.cache(lambda name: cells.plain_numbers(table.frame[name]))

    def formats(self, names: Iterable[str]) -> dict[str, ColumnFormat]:
        """Returns only each column's kind. Format 1 decided the rest anew for each file."""
        return {name: self._trained.get(name) or ColumnFormat(self._kind(name)) for name in names}

    def _kind(self, name: str) -> str:
        """Returns one of number, boolean, date, text and category."""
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
        if (column.among(cells.TRUE + cells.FALSE + cells.missing_words())).all():
            return "boolean"
        if column.count(looks_like_date(column)) >= _MOSTLY * filled:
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

    def read(self, name: str, known: ColumnFormat) -> np.ndarray | pd.Categorical:
        kind = known.kind
        if kind == "number":
            return self.numbers(name, known).astype(np.float32)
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
            dates = read_dates(column, self._settings.date_order)
            self._report_unreadable(column, dates.notna().to_numpy(), "date")
            return column.categorical(dates)
        if kind in ("text", "embedding"):
            return column.categorical(column.distinct)
        return column.categories()

    def numbers(self, name: str, known: ColumnFormat) -> np.ndarray:
        """Returns the column as float64, with NaN where it is missing."""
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
        """Returns the decimal marks that the table's first rows show beyond doubt."""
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


class Numerals:
    """Numbers as people write them: 1,234.5, 1.234,5, 1 234, $5, 12%, (3), 3-, 40 mm."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        text = cells.distinct.str.normalize("NFKC").str.replace("\u2212", "-").str.removeprefix("'")
        text = _without_common_unit(text, cells.blank).str.replace(r"^(.*\d)-$", r"-\1", regex=True)
        text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        text = text.str.replace(f"[ \u00a0\u202f]?{_UNIT}[ \u00a0\u202f]?", "", regex=True)
        grouped = text.str.fullmatch(rf"[+-]?\d{{1,3}}({_GAP}\d{{3}})+([.,]\d*)?")
        self._text = text.mask(grouped, text.str.replace(_GAP, "", regex=True))
        self._point = self._text.str.fullmatch(_WITH_POINT).to_numpy(bool)
        self._comma = self._text.str.fullmatch(_WITH_COMMA).to_numpy(bool)
        self.matches = self._point | self._comma

    def marks(self) -> set[str]:
        """Returns the decimal marks of the cells that can be read one way only."""
        only = {"point": self._point & ~self._comma, "comma": self._comma & ~self._point}
        return {mark for mark, which in only.items() if which.any()}

    def read(self, decimal: str, marks_elsewhere: set[str]) -> np.ndarray:
        """Returns one float64 for each row, with NaN where the cell is no number."""
        marks = self.marks() if decimal == "auto" else self.marks() | {decimal}
        if len(marks) > 1:
            odd = self._point & ~self._comma if decimal == "comma" else self._comma & ~self._point
            raise UserError(
                f"{self.cells.first(odd)} has another decimal mark than expected; use one mark."
            )
        marks = marks or marks_elsewhere
        two_ways = self.matches & self._text.str.contains(",").to_numpy(bool)
        if len(marks) != 1 and two_ways.any():
            raise UserError(
                f"{self.cells.first(two_ways)} can be read in two ways; set --decimal=point or "
                "--decimal=comma."
            )
        if marks == {"comma"}:
            text = self._text.str.replace(".", "").str.replace(",", ".")
        else:
            text = self._text.str.replace(",", "")
        numbers = pc.cast(pa.array(text.where(self.matches)), pa.float64())
        return numbers.to_numpy(zero_copy_only=False)[self.cells.codes]


def _without_common_unit(text: pd.Series, blank: np.ndarray) -> pd.Series:
    """Drops "mm" where every filled cell ends in it. Mixed units are no numbers to compare."""
    filled = text[~blank]
    unit = re.fullmatch(r"[-+\d.,]+( \D{1,12})", filled.iloc[0]) if len(filled) else None
    return text.str.removesuffix(unit[1]) if unit and filled.str.endswith(unit[1]).all() else text


def looks_like_date(cells: Cells) -> np.ndarray:
    return cells.distinct.str.fullmatch(f"({_YEAR_FIRST}|{_YEAR_LAST}|{_IN_WORDS})").to_numpy(bool)


def read_dates(cells: Cells, order: str) -> pd.Series:
    """Returns each distinct cell as YYYY-MM-DDTHH:MM:SS in UTC, or missing if it is no date."""
    text = cells.distinct.where(looks_like_date(cells))
    year_last = text.str.fullmatch(_YEAR_LAST).fillna(False).to_numpy(bool)
    dates = _parsed(text.mask(year_last).astype(object), day_first=False)
    if year_last.any():
        day_first = _day_first(cells, year_last, order)
        dates[year_last] = _parsed(text[year_last], day_first)
    spelled = np.datetime_as_string(dates.dt.tz_localize(None).to_numpy(), "s")
    return pd.Series(spelled, dtype=TEXT).where(dates.notna())


def _parsed(text: pd.Series, day_first: bool) -> pd.Series:
    """Parses dates within the years 1677 to 2262, which were all that pandas 2 knew."""
    dates = pd.to_datetime(text, dayfirst=day_first, format="mixed", utc=True, errors="coerce")
    bounds = (moment.tz_localize("UTC") for moment in (pd.Timestamp.min, pd.Timestamp.max))
    return dates.where(dates.between(*bounds)).dt.as_unit("ns")


def _day_first(cells: Cells, year_last: np.ndarray, order: str) -> bool:
    parts = np.array([re.split("[-/.]", cell)[:2] for cell in cells.distinct[year_last]], int)
    possible = {name for name, month in (("dmy", 1), ("mdy", 0)) if parts[:, month].max() <= 12}
    if order != "auto":
        possible &= {order}
    if not possible:
        raise UserError(f"{cells.first(year_last)}: these dates fit no one --date_order.")
    if len(possible) > 1 and (parts[:, 0] != parts[:, 1]).any():
        raise UserError(
            f"{cells.first(year_last)} can be read in two ways; set --date_order=dmy or "
            "--date_order=mdy."
        )
    return "dmy" in possible
