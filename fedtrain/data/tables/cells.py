"""Reads the cells of one column as text, numbers, booleans or dates."""

from __future__ import annotations

import dataclasses
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data.examples import Locator
from fedtrain.errors import UserError

TEXT = pd.StringDtype("pyarrow")

# Compared in lower case. The export's graph uses these too.
MISSING = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n", "nat")
TRUE = ("true", "yes", "y", "t")
FALSE = ("false", "no", "n", "f")
# Among words these can be answers ("none"); among numbers or dates they cannot.
BLANKS = (*MISSING, "none", "nil", "missing", "n.a.", "-", "--", ".", "\u2013", "\u2014",
           "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?")  # fmt: skip

_GAP = "[ '\u2019\u00a0\u202f\u2009]"
_UNIT = "[$\u20ac\u00a3\u00a5%]"
_WITH_POINT = r"[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_WITH_COMMA = r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?"
_TIME = r"([ T,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?( ?(Z|UTC|[+-]\d\d:?\d\d))?)?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + _TIME
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)" + _TIME
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_IN_WORDS = rf"(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )(\d{{4}}|\d\d)" + _TIME


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column's distinct cells as stripped text, so that each is looked at once.

    Attributes:
      codes: each row's index into `distinct`.
    """

    name: str
    distinct: pd.Series
    codes: np.ndarray
    locate: Locator

    @classmethod
    def of(cls, name: str, column: pd.Series, locate: Locator) -> Cells:
        try:
            codes, values = pd.factorize(column)
        except TypeError:
            raise UserError(
                f"Column {name!r} holds lists or objects; flatten it or add it to --ignore_columns."
            ) from None
        spelled = values if values.dtype == TEXT else [spell(value) for value in values]
        distinct = pd.concat([pd.Series(spelled, dtype=TEXT), pd.Series([""], dtype=TEXT)])
        codes[codes < 0] = len(values)
        return cls(name, distinct.str.strip().reset_index(drop=True), codes, locate)

    def among(self, spellings: tuple[str, ...]) -> np.ndarray:
        return self.distinct.str.lower().isin(spellings).to_numpy(bool)

    @property
    def blank(self) -> np.ndarray:
        return self.among(BLANKS)

    def count(self, which: np.ndarray) -> int:
        """Rows whose cell is marked in `which`, a mask over the distinct cells."""
        return int(which[self.codes].sum())

    def first(self, which: np.ndarray) -> str:
        """Describes the first row whose cell is marked in `which`."""
        row = int(which[self.codes].argmax())
        return (
            f"{self.locate(row)}: {self.distinct[self.codes[row]][:60]!r} in column {self.name!r}"
        )

    def categorical(self, values: pd.Series) -> pd.Categorical:
        """A column that has `values[i]` wherever this one has `distinct[i]`."""
        codes, unique = pd.factorize(values.fillna(""), sort=True)
        column = pd.Categorical.from_codes(codes[self.codes], unique.to_numpy(object))
        return column.remove_unused_categories()

    def categories(self) -> pd.Categorical:
        """Missing cells become "", and 3.0 becomes 3, as the program that saved it may vary."""
        tidy = self.distinct.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
        return self.categorical(tidy.mask(self.among(MISSING), ""))


def spell(value: object) -> str:
    """The text of a cell that came with a type."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as float64 if it is numeric or spelled as programs spell numbers; the fast way."""
    if pd.api.types.is_any_real_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype != TEXT:
        return None
    try:
        # A column of anything else usually fails within its first rows.
        for part in (column[:100], column):
            cells = pc.utf8_trim_whitespace(pa.array(part))
            missing = pc.is_in(pc.utf8_lower(cells), pa.array(BLANKS, cells.type))
            numbers = pc.cast(pc.if_else(missing, None, cells), pa.float64())
    except pa.ArrowInvalid:
        return None
    return numbers.to_numpy(zero_copy_only=False)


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
        """The decimal marks of the cells that can be read one way only."""
        only = {"point": self._point & ~self._comma, "comma": self._comma & ~self._point}
        return {mark for mark, which in only.items() if which.any()}

    def read(self, decimal: str, marks_elsewhere: set[str]) -> np.ndarray:
        """One float64 per row, NaN where the cell is no number."""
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
    """Each distinct cell as YYYY-MM-DDTHH:MM:SS in UTC, or missing if it is no date."""
    text = cells.distinct.where(looks_like_date(cells))
    year_last = text.str.fullmatch(_YEAR_LAST).fillna(False).to_numpy(bool)
    options = {"format": "mixed", "utc": True, "errors": "coerce"}
    dates = pd.to_datetime(text.mask(year_last).astype(object), **options)
    if year_last.any():
        day_first = _day_first(cells, year_last, order)
        dates[year_last] = pd.to_datetime(text[year_last], dayfirst=day_first, **options)
    spelled = np.datetime_as_string(dates.dt.tz_localize(None).to_numpy(), "s")
    return pd.Series(spelled, dtype=TEXT).where(dates.notna())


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
