"""Parses dates as people write them. Files and the export share the rules, so they agree.

Regular expressions rewrite a date into eight numbers, and plain arithmetic turns those into
seconds. Both parts run in NumPy for a file and in TensorFlow for the export. pandas could serve
neither: its dates end in 2262, and it picks the century of a short year from today's date.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedtrain.data.tables.cells import (
    TEXT,
    as_compared,
    matching,
    rewritten,
    short_with_a_digit,
    spread,
)
from fedtrain.system.overrides import overridable

if TYPE_CHECKING:
    from fedtrain.bridge import tf

    Numbers: TypeAlias = np.ndarray | tf.Tensor

FIRST_YEAR = 1969  # POSIX takes 69 for 1969, and 68 for 2068.
# These are the year, month, day, hour, minute, second, half of the day and offset from UTC.
# With the month WEEKS, the day is a week of ISO 8601.
WEEKS = 99
EIGHT_NUMBERS = r"(\d+ ){5}[\d.]+ \d+ [-+]?\d*\.0"
PLACEHOLDER = "placeholder"  # Databases write 9999-12-31 or 0001-01-01 where there is no date.

_YEARS_AHEAD = 2 * 366 * 86400
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_ENDS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"  # Without a day, marker-12 must be no date.
_NAMED_MONTH = rf"({'|'.join(_MONTHS)})(?:{_ENDS})?\.?"
_YEAR, _SMALL, _REST = r"(\d{4}|\d\d)", r"(\d\d?)", r"([ t,].*)?$"
_AT_MOST_12, _ABOVE_12 = "(0?[1-9]|1[0-2])", r"(1[3-9]|[23]\d)"
_TIME = r"(?:[ t,]+(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?(?:@(\d))?(?: ?([-+]\d{4}))?)?"


def _joined(*parts: str) -> str:
    return "^" + "[-/.]".join(parts) + _REST


# A number above 12 cannot be the month, so these dates show their order.
SHOWS_ORDER = {
    "dmy": _joined(_ABOVE_12, _AT_MOST_12, _YEAR),
    "mdy": _joined(_AT_MOST_12, _ABOVE_12, _YEAR),
}
_EITHER_ORDER = _joined(_AT_MOST_12, _AT_MOST_12, _YEAR)
_BY_ORDER = {
    "dmy": [(_joined(_SMALL, _SMALL, _YEAR), r"\3|\2|\1|\4")],
    "mdy": [(_joined(_SMALL, _SMALL, _YEAR), r"\3|\1|\2|\4")],
    "ymd": [(_joined(r"(\d\d)", _SMALL, _SMALL), r"\1|\2|\3|\4")],
    "yw": [(r"^((?:19|20)\d\d)(\d\d)(\.0)?$", rf"\1|{WEEKS}|\2|")],
    "": [(SHOWS_ORDER["dmy"], r"\3|\2|\1|\4"), (SHOWS_ORDER["mdy"], r"\3|\1|\2|\4")],
}


def rules(order: str) -> list[tuple[str, str]]:
    """Returns the regex rules that rewrite a lower-case date to EIGHT_NUMBERS or PLACEHOLDER."""
    return [
        (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (rf"^(\d{{4}})[-/.年]{_SMALL}[-/.月]{_SMALL}日?{_REST}", r"\1|\2|\3|\4"),
        (r"^((?:19|20)\d\d)-(\d\d)$", r"\1|\2|1|"),
        *_BY_ORDER[order],
        *_rules_of_periods_and_packages(),
        (rf"^{_SMALL}[ -]{_MONTH}[ -]{_YEAR}{_REST}", r"\3|\2|\1|\4"),
        (rf"^{_MONTH} {_SMALL},? {_YEAR}{_REST}", r"\3|\1|\2|\4"),
        *((rf"^(\d+)\|{name}\|", rf"\1|{number}|") for number, name in enumerate(_MONTHS, 1)),
        (r"^(0000|0001|9999)\|.*", PLACEHOLDER),
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"(\d) ?am\b", r"\1@1"),
        (r"(\d) ?pm\b", r"\1@2"),
        (r"(:\d\d[\d.@]*) ?(z|utc|gmt)$", r"\1+0000"),
        (r" ?(z|utc|gmt)$", ""),
        (r"([-+]\d\d)(?::(\d\d))?$", r"\1\2~"),
        (r"([-+]\d\d)~", r"\100"),
        ("~", ""),
        (rf"^(\d+)\|(\d+)\|(\d+)\|{_TIME}$", r"\1 \2 \3 0\4 0\5 0\6 0\7 \8.0"),
    ]


@overridable
def _rules_of_periods_and_packages() -> list[tuple[str, str]]:
    """A month, quarter or week is read as its first day. SAS and Stata write 17MAY1948:10:30."""
    year = r"((?:1[89]|2[01])\d\d)"
    quarters = [
        (pattern, rf"\1|{3 * quarter - 2}|1|")
        for quarter in range(1, 5)
        for pattern in (rf"^{year}[-/. ]?q{quarter}$", rf"^q{quarter}[-/. ]?{year}$")
    ]
    return [
        *quarters,
        (rf"^{year}[-/ ]?w{_SMALL}$", rf"\1|{WEEKS}|\2|"),
        (rf"^{year}(?:[-/ ]?m|/){_SMALL}$", r"\1|\2|1|"),
        (rf"^{_SMALL}[-/]{year}$", r"\2|\1|1|"),
        (rf"^{_NAMED_MONTH}[-/ ]?{year}$", r"\2|\1|1|"),
        (rf"^{_NAMED_MONTH}-(\d\d)$", r"\2|\1|1|"),
        (rf"^{year}[-/ ]?{_NAMED_MONTH}$", r"\1|\2|1|"),
        (rf"^{_SMALL}{_NAMED_MONTH}{_YEAR}(?:[: ](\d.*))?$", r"\3|\2|\1| \4"),
        (r"\| $", "|"),
        (rf"^{year}(\d\d)(?:\.0)?$", r"\1|\2|1|"),
        (rf"^{year}(\d\d)(\d\d)(?:\.0)?$", r"\1|\2|\3|"),
        (rf"^{year}(\d\d)(\d\d)(\d\d)(\d\d)?(\d\d)?(?:\.0)?$", r"\1|\2|\3| \4:\5:\6"),
        (r"::$", ":00"),
        (r"(:\d\d):$", r"\1"),
    ]


def seconds_since_1970(
    fields: Sequence[Numbers], first_year: int, where: Callable[..., Numbers]
) -> Numbers:
    """Converts dates to seconds since 1970, on their own clock. One that does not exist gives NaN.

    Args:
      fields: the EIGHT_NUMBERS, each as a float64 array or tensor.
      first_year: the first of the hundred years that a year of two digits can mean.
      where: NumPy's or TensorFlow's `where`.
    """
    year, month, day, hour, minute, second, half, _ = fields
    year = where(year < 100, first_year + (year - first_year) % 100, year)

    def days_before(month: Numbers) -> Numbers:
        # With years that begin in March the leap day comes last, and months follow a 153-day cycle.
        y = where(month < 3, year - 1, year)
        return 365 * y + y // 4 - y // 100 + y // 400 + (153 * ((month + 9) % 12) + 2) // 5 - 719468

    days = days_before(month) + day - 1
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (days < days_before(month + 1))
    fourth = days_before(month * 0 + 1) + 3  # The first week is the one with 4 January.
    is_week = (month > WEEKS - 1) & (month < WEEKS + 1) & (day >= 1) & (day <= 53)
    days = where(is_week, fourth - (fourth + 3) % 7 + 7 * (day - 1), days)
    exists = (exists | is_week) & (hour <= 24) & (minute < 60) & (second < 61)
    hour = where(half > 0, hour % 12 + 12 * (half - 1), hour)
    minutes = (days * 24 + hour) * 60 + minute
    return where(exists, minutes * 60 + second, minutes * np.nan)


def offset_seconds(offset: Numbers, where: Callable[..., Numbers]) -> Numbers:
    """Converts the last of the EIGHT_NUMBERS, such as -330 for -03:30, to seconds."""
    ahead = abs(offset) // 100 * 3600 + abs(offset) % 100 * 60
    return where(offset < 0, -ahead, ahead)


@overridable
def own_offsets(offsets: Numbers) -> Numbers:
    """Returns the offsets from UTC that times keep, so that they stay on their own clock."""
    return offsets


@overridable
def lie_years_ahead(seconds: Numbers, now: float | tf.Tensor) -> Numbers:
    return seconds > now + _YEARS_AHEAD


@overridable
def order_of_digits(numbers: np.ndarray) -> str | None:
    """Returns the date order under which all numbers are dates such as 201912, if there is one."""
    present = numbers[~np.isnan(numbers)]
    if (
        not len(present)
        or (present % 1).any()
        or not 180001 <= present.min() <= present.max() < 1e14
    ):
        return None
    texts = pd.Series(pd.unique(present).astype(np.int64).astype(str), dtype=TEXT)
    if texts.str.len().nunique() > 1:
        return None
    found = Dates(texts)
    return next((o for o in ("", "yw") if not np.isnan(found.read(o, 0).seconds).any()), None)


class Instants(NamedTuple):
    """What some texts are as dates.

    Attributes:
      seconds: those since 1970 in UTC, or NaN for a text that is no date.
      offsets: how many seconds its clock is ahead of UTC, or NaN if it does not say.
      is_placeholder: whether it is such a date as 9999-12-31.
      is_short: whether its year has two digits.
    """

    seconds: np.ndarray
    offsets: np.ndarray
    is_placeholder: np.ndarray
    is_short: np.ndarray


class Dates:
    """What each of some texts could be as a date.

    Attributes:
      only: by order, the texts that can be read in that order alone.
      two_ways: the texts whose date depends on the order.
      are_digits: the texts such as 20211231, which are numbers too.
    """

    def __init__(self, texts: pd.Series) -> None:
        self._candidates = short_with_a_digit(texts)
        self.are_digits = matching(texts, r"\d{6,14}(\.0)?")
        # The rules use |, @ and ~ as marks of their own. Any other text is spared their cost.
        signs = (
            r"[-/. 年][^|@~]*[-/. 月]|\d{4}[-/]|[-/]\d{4}|(?i:\d[-. ]?[qwm]\d|q\d|" + _MONTH + ")"
        )
        shape = rf"[^|@~]*({signs})[^|@~]*|\d{{6,14}}(\.0)?"
        self._candidates[self._candidates.copy()] = matching(texts[self._candidates], shape)
        self._text = text = texts[self._candidates].str.lower()
        self.only = {
            order: spread(matching(text, pattern), self._candidates, False)
            for order, pattern in SHOWS_ORDER.items()
        }
        two_ways = matching(text, _EITHER_ORDER)
        parts = (re.split("[-/.]", each) for each in text[two_ways])
        two_ways[two_ways.copy()] = [int(part[0]) != int(part[1]) for part in parts]
        self.two_ways = spread(two_ways, self._candidates, False)

    def read(self, order: str, first_year: int) -> Instants:
        nothing = np.full(len(self._candidates), np.nan)
        if self._text.empty:
            return Instants(nothing, nothing, self._candidates, self._candidates)
        text = rewritten(self._text, rules(order or "dmy"))
        is_date = matching(text, EIGHT_NUMBERS)
        words = pc.split_pattern(pa.array(text.where(is_date, "0 " * 7 + "0")), " ")
        fields = pc.cast(pc.list_flatten(words), pa.float64()).to_numpy().reshape(-1, 8).T
        offsets = offset_seconds(fields[-1], np.where)
        seconds = seconds_since_1970(list(fields), first_year or FIRST_YEAR, np.where) - offsets
        kept = own_offsets(np.where(matching(text, r".* \.0"), np.nan, offsets))
        return Instants(
            spread(seconds, self._candidates, np.nan),
            spread(kept, self._candidates, np.nan),
            spread((text == PLACEHOLDER).to_numpy(bool), self._candidates, False),
            spread(~np.isnan(seconds) & (fields[0] < 100), self._candidates, False),
        )


def named_dates(missing_values: tuple[str, ...], order: str, first_year: int) -> list[float]:
    """Returns the --missing_values that are dates, in seconds."""
    found = Dates(pd.Series(as_compared(missing_values), dtype=TEXT)).read(order, first_year)
    return found.seconds[~np.isnan(found.seconds)].tolist()


def in_iso(seconds: np.ndarray, offsets: np.ndarray | None = None) -> pd.Series:
    """Formats times as YYYY-MM-DDTHH:MM:SS, with any fraction and offset. NaN becomes ""."""
    offsets = np.full(len(seconds), np.nan) if offsets is None else offsets
    local = np.nan_to_num(seconds) + np.nan_to_num(offsets)
    moments = np.round(local * 1e6).astype(np.int64).astype("datetime64[us]")
    texts = pd.Series(np.datetime_as_string(moments), dtype=TEXT).str.removesuffix(".000000")
    for offset in pd.unique(offsets[~np.isnan(offsets)]):
        hours, minutes = divmod(int(abs(offset)) // 60, 60)
        texts[offsets == offset] += f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}"
    return texts.mask(np.isnan(seconds), "")


def seconds_and_offsets(typed_dates: pd.Series | pd.Categorical) -> tuple[np.ndarray, np.ndarray]:
    """Undoes `in_iso` for a typed column."""
    column = pd.Categorical(typed_dates)
    if len(column) < len(column.categories):  # This is a slice of a long column of times.
        column = column.remove_unused_categories()
    texts = pd.Series(column.categories, dtype=TEXT)
    offsets, has_offset = np.full(len(texts), np.nan), matching(texts, r".*[-+]\d\d:\d\d")
    stated = texts[has_offset].str[-6:].str.replace(":", "").to_numpy(float)
    offsets[has_offset] = offset_seconds(stated, np.where)
    clock = texts.mask(has_offset, texts.str[:-6]).to_numpy(str)
    local = np.where(clock == "", np.nan, clock.astype("datetime64[us]").astype(np.float64) / 1e6)
    return (local - np.nan_to_num(offsets))[column.codes], offsets[column.codes]
