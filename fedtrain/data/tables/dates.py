"""Parses dates as people write them. Files and the export share the rules, so they agree.

Regular expressions rewrite a date into eight numbers, and plain arithmetic turns those into
seconds. Both parts run in NumPy for a file and in TensorFlow for the export. pandas could serve
neither: its dates end in 2262, and it picks the century of a short year from today's date.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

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

if TYPE_CHECKING:
    from fedtrain.bridge import tf

    Numbers: TypeAlias = np.ndarray | tf.Tensor

FIRST_YEAR = 1969  # POSIX takes 69 for 1969, and 68 for 2068.
# These are the year, month, day, hour, minute, second, half of the day and offset from UTC.
EIGHT_NUMBERS = r"(\d+ ){5}[\d.]+ \d+ [-+]?\d*\.0"
PLACEHOLDER = "placeholder"  # Databases write 9999-12-31 or 0001-01-01 where there is no date.

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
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
    "": [(SHOWS_ORDER["dmy"], r"\3|\2|\1|\4"), (SHOWS_ORDER["mdy"], r"\3|\1|\2|\4")],
}


def rules(order: str) -> list[tuple[str, str]]:
    """Returns the regex rules that rewrite a lower-case date to EIGHT_NUMBERS or PLACEHOLDER."""
    return [
        (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (rf"^(\d{{4}})[-/.年]{_SMALL}[-/.月]{_SMALL}日?{_REST}", r"\1|\2|\3|\4"),
        (r"^((?:19|20)\d\d)-(\d\d)$", r"\1|\2|1|"),
        *_BY_ORDER[order],
        (rf"^{_SMALL}[ -]{_MONTH}[ -]{_YEAR}{_REST}", r"\3|\2|\1|\4"),
        (rf"^{_MONTH} {_SMALL},? {_YEAR}{_REST}", r"\3|\1|\2|\4"),
        *((rf"^(\d+)\|{name}\|", rf"\1|{number}|") for number, name in enumerate(_MONTHS, 1)),
        (r"^(0000|0001|9999)\|.*", PLACEHOLDER),
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"(\d) ?am\b", r"\1@1"),
        (r"(\d) ?pm\b", r"\1@2"),
        (r" ?(z|utc|gmt)$", ""),
        (r"([-+]\d\d)(?::(\d\d))?$", r"\1\2~"),
        (r"([-+]\d\d)~", r"\100"),
        ("~", ""),
        (rf"^(\d+)\|(\d+)\|(\d+)\|{_TIME}$", r"\1 \2 \3 0\4 0\5 0\6 0\7 \8.0"),
    ]


def seconds_since_1970(
    fields: Sequence[Numbers], first_year: int, where: Callable[..., Numbers]
) -> Numbers:
    """Converts dates to seconds since 1970. A day or time that does not exist gives NaN.

    Args:
      fields: the EIGHT_NUMBERS, each as a float64 array or tensor.
      first_year: the first of the hundred years that a year of two digits can mean.
      where: NumPy's or TensorFlow's `where`.
    """
    year, month, day, hour, minute, second, half, offset = fields
    year = where(year < 100, first_year + (year - first_year) % 100, year)

    def days_before(month: Numbers) -> Numbers:
        # With years that begin in March the leap day comes last, and months follow a 153-day cycle.
        y = where(month < 3, year - 1, year)
        return 365 * y + y // 4 - y // 100 + y // 400 + (153 * ((month + 9) % 12) + 2) // 5 - 719468

    days = days_before(month) + day - 1
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (days < days_before(month + 1))
    exists &= (hour <= 24) & (minute < 60) & (second < 61)
    hour = where(half > 0, hour % 12 + 12 * (half - 1), hour)
    ahead = abs(offset) // 100 * 60 + abs(offset) % 100
    minutes = (days * 24 + hour) * 60 + minute - where(offset < 0, -ahead, ahead)
    return where(exists, minutes * 60 + second, minutes * np.nan)


class Dates:
    """What each of some texts could be as a date.

    Attributes:
      only: by order, the texts that can be read in that order alone.
      two_ways: the texts whose date depends on the order.
    """

    def __init__(self, texts: pd.Series) -> None:
        self._candidates = short_with_a_digit(texts)
        # The rules use |, @ and ~ as marks of their own. A date has two signs between its parts.
        shape = r"[^|@~]*([-/. 年][^|@~]*[-/. 月]|\d{4}-)[^|@~]*"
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

    def read(self, order: str, first_year: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each text's seconds or NaN, and masks of placeholders and two-digit years."""
        if self._text.empty:
            return np.full(len(self._candidates), np.nan), self._candidates, self._candidates
        text = rewritten(self._text, rules(order or "dmy"))
        is_date = matching(text, EIGHT_NUMBERS)
        words = pc.split_pattern(pa.array(text.where(is_date, "0 " * 7 + "0")), " ")
        fields = pc.cast(pc.list_flatten(words), pa.float64()).to_numpy().reshape(-1, 8).T
        seconds = seconds_since_1970(list(fields), first_year or FIRST_YEAR, np.where)
        is_short = ~np.isnan(seconds) & (fields[0] < 100)
        return (
            spread(seconds, self._candidates, np.nan),
            spread((text == PLACEHOLDER).to_numpy(bool), self._candidates, False),
            spread(is_short, self._candidates, False),
        )


def named_dates(missing_values: tuple[str, ...], order: str, first_year: int) -> list[float]:
    """Returns the --missing_values that are dates, in seconds."""
    seconds, _, _ = Dates(pd.Series(as_compared(missing_values), dtype=TEXT)).read(
        order, first_year
    )
    return seconds[~np.isnan(seconds)].tolist()


def in_iso(seconds: np.ndarray) -> pd.Series:
    """Formats seconds as YYYY-MM-DDTHH:MM:SS in UTC, with any fraction. NaN becomes ""."""
    moments = np.round(np.nan_to_num(seconds) * 1e6).astype(np.int64).astype("datetime64[us]")
    texts = pd.Series(np.datetime_as_string(moments), dtype=TEXT).str.removesuffix(".000000")
    return texts.mask(np.isnan(seconds), "")


def seconds_of(typed_dates: pd.Series | pd.Categorical) -> np.ndarray:
    """Turns a column of `in_iso` texts back into seconds since 1970."""
    column = pd.Categorical(typed_dates)
    if len(column) < len(column.categories):  # This is a slice of a long column of times.
        column = column.remove_unused_categories()
    texts = column.categories.to_numpy(str)
    seconds = texts.astype("datetime64[us]").astype(np.float64) / 1e6
    return np.where(texts == "", np.nan, seconds)[column.codes]
