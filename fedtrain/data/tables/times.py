"""--time_column and --calendar: each row's time, and the hour, weekday and month of a date."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from fedtrain.data.examples import Locator
from fedtrain.data.reading import ColumnFormat, loosely
from fedtrain.data.tables import dates
from fedtrain.data.tables.cells import TEXT, rewritten
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable

Formats: TypeAlias = dict[str, ColumnFormat]

# For each part of a time, this has the pattern of its column's name.
_PARTS = {
    "year": "year|yr|yyyy|yy|y",
    "quarter": "quarter|qtr|q",
    "month": "month|mon|mo|mth|mnth|mm|m",
    "week": "(iso ?)?(week|wk)|ww|w",
    "day of year": "day ?of ?year|doy|yday",
    "day": "day|day ?of ?month|dom|mday|dy|dd|d",
    "hour": "hour|hr|hh|h",
    "minute": "minute|min|mi",
    "second": "second|sec|ss|s",
}
_WAYS_TO_A_DAY = (
    "year", "year,quarter", "year,month", "year,quarter,month", "year,week",
    "year,day of year", "year,month,day", "year,quarter,month,day",
)  # fmt: skip
_CLOCK = ("hour", "minute", "second")
# These are the categories of each part of a date, which count on the date's own clock.
CALENDAR = {
    "hour": tuple(f"{hour:02}" for hour in range(24)),
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "month": ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
}


def are_dates(formats: Mapping[str, ColumnFormat]) -> bool:
    """Whether these time columns make up a date, rather than hold a plain number."""
    return len(formats) > 1 or any(known.kind == "date" for known in formats.values())


class Times(NamedTuple):
    """Each row's time, or NaN.

    Attributes:
      seconds: a plain number, or for a date the seconds since 1970 in UTC.
      offsets: how far each date's clock is ahead of UTC, or None if none says so.
    """

    seconds: np.ndarray
    offsets: np.ndarray | None = None

    def as_dates(self) -> pd.Categorical:
        if self.offsets is not None:
            return pd.Categorical(dates.in_iso(*self).to_numpy(object))
        distinct, codes = np.unique(self.seconds, return_inverse=True)
        return pd.Categorical.from_codes(codes, dates.in_iso(distinct).to_numpy(object))


def read(reader: ColumnReader, formats: Formats, locate: Locator) -> Times:
    """Reads the columns of --time_column."""
    names, kinds = list(formats), [known.kind for known in formats.values()]
    if kinds == ["number"]:
        return Times(reader.numbers(names[0], formats[names[0]]))
    if kinds.count("date") != 1 or len(kinds) > 2:
        return Times(_from_parts(reader, formats, locate))
    date = names.pop(kinds.index("date"))
    seconds, offsets = dates.seconds_and_offsets(reader.read(date, formats[date]))
    for name in names:
        if formats[name].kind == "number" and not formats[name].is_duration:
            _refuse_unless_hours(name)
        of_day, own = _time_of_day(reader, name)
        seconds, offsets = seconds + of_day, np.where(np.isnan(own), offsets, own)
    return Times(seconds, None if np.isnan(offsets).all() else offsets)


def _part_named(name: str) -> str:
    """Returns the part of a time that a name such as yr or admission_month stands for, if any."""
    words = loosely(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", " ", name))
    for pattern in ("({})s?( (no|nr|num|number))?", r".+ ({})(?<=\w\w\w)", r"({})(?<=\w\w\w) .+"):
        matches = (part for part, own in _PARTS.items() if re.fullmatch(pattern.format(own), words))
        if part := next(matches, ""):
            return part
    return ""


@overridable
def _refuse_unless_hours(name: str) -> None:
    if _part_named(name) != "hour" and "time" not in loosely(name):
        raise UserError(
            f"--time_column has {name!r} beside a date. If its numbers are hours, call it hour."
        )


@overridable
def _columns_by_part(names: list[str]) -> dict[str, str]:
    found = {_part_named(name): name for name in names}
    day = ",".join(part for part in _PARTS if part in found and part not in _CLOCK)
    clock = tuple(part for part in _CLOCK if part in found)
    is_whole = clock == _CLOCK[: len(clock)] and ("day" in day or not clock)
    if "" in found or len(found) < len(names) or day not in _WAYS_TO_A_DAY or not is_whole:
        cause = f"{found['']!r} is no such part" if "" in found else f"{listing(names)} do not"
        raise UserError(
            "--time_column must name a date, a number, a date and a time of day, or parts that "
            f"make up a time, from the year down ({', '.join(_PARTS)}); but {cause}. Correct the "
            "flag, or rename the column."
        )
    return found


def _from_parts(reader: ColumnReader, formats: Formats, locate: Locator) -> np.ndarray:
    columns = _columns_by_part(list(formats))
    given = {part: _numbers_of(part, reader, name, formats[name]) for part, name in columns.items()}
    one = np.ones(len(given["year"]))
    month = given.get("month", 3 * given.get("quarter", one) - 2)
    month = dates.WEEKS * one if "week" in given else month
    fields = [given["year"], month, given.get("day", given.get("week", one))]
    fields += [given.get(part, 0 * one) for part in (*_CLOCK, "half of the day", "offset")]
    days = given.get("day of year", one) - 1
    with np.errstate(invalid="ignore"):
        seconds = dates.seconds_since_1970(fields, dates.FIRST_YEAR, np.where) + 86400 * days
    is_wrong = np.isnan(seconds) | (days < 0) | (days > 365)
    is_wrong |= np.any([values % 1 != 0 for part, values in given.items() if part != "second"], 0)
    for row in np.flatnonzero(is_wrong & ~np.isnan(sum(given.values())))[:1]:
        found = ", ".join(f"{part} {given[part][row]:g}" for part in _PARTS if part in given)
        raise UserError(f"{locate(int(row))}: {found} is no time; correct it.")
    return seconds


def _numbers_of(part: str, reader: ColumnReader, name: str, known: ColumnFormat) -> np.ndarray:
    """Reads a part of a time. A month may be written as Jan, and a quarter as Q1."""
    if known.kind == "number":
        return reader.numbers(name, known)
    column = reader.cells(name)
    seconds = dates.Dates(("2000 " + column.distinct).astype(TEXT)).read("", 0).seconds
    seconds = seconds if part in ("month", "quarter") else seconds * np.nan
    if column.count(is_wrong := np.isnan(seconds) & ~column.blank):
        raise UserError(f"{column.first(is_wrong)} is no {part}; correct it.")
    with np.errstate(invalid="ignore"):
        return (calendar_indices("month", seconds) // (1 if part == "month" else 3) + 1)[
            column.codes
        ]


def _time_of_day(reader: ColumnReader, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Parses times such as 18:30, 6:30 pm, 18.30.00 or 18. Returns their seconds and offsets."""
    column = reader.cells(name)
    rules = [(r"^(\d\d?)(\.0)?$", r"\1:00"), (r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")]
    texts = "1970-01-01 " + rewritten(column.distinct, rules)
    seconds, offsets, _, _ = dates.Dates(texts.astype(TEXT)).read("", 0)
    if column.count(is_wrong := np.isnan(seconds) & ~column.blank):
        raise UserError(f"{column.first(is_wrong)} is no time of day, such as 18:30; correct it.")
    return np.where(column.blank, np.nan, seconds)[column.codes], offsets[column.codes]


def with_calendar(formats: Formats, time_formats: Formats) -> Formats:
    """Adds three columns of categories for each date among the features, and for the time."""
    sources = {name: known for name, known in formats.items() if known.kind == "date"}
    if are_dates(time_formats) and not sources.keys() >= time_formats.keys():
        only = next(iter(time_formats.values())) if len(time_formats) == 1 else ColumnFormat("date")
        sources = {name: known for name, known in sources.items() if name not in time_formats}
        sources[",".join(time_formats)] = only
    if not sources:
        raise UserError("--calendar would be ignored: no column holds dates. Remove it.")
    derived = {
        f"{source}: {part}": dataclasses.replace(known, kind="category", source=source)
        for source, known in sources.items()
        for part in CALENDAR
    }
    if taken := derived.keys() & formats.keys():
        raise UserError(f"--calendar would make {listing(taken)}, which the data has; rename it.")
    return formats | derived


def part_of(name: str) -> str:
    """Which of CALENDAR a derived column holds."""
    return name.rpartition(": ")[2]


def calendar_indices(part: str, seconds: dates.Numbers) -> dates.Numbers:
    """Each time's place in CALENDAR[part]. It is plain arithmetic, so the export can share it."""
    days = seconds // 86400
    if part == "hour":
        return seconds % 86400 // 3600
    if part == "weekday":
        return (days + 3) % 7  # 1970 began on a Thursday.
    # This undoes `dates.seconds_since_1970`, whose years begin in March and repeat after 400.
    day = (days + 719468) % 146097
    year = (day - day // 1460 + day // 36524 - day // 146096) // 365
    day -= 365 * year + year // 4 - year // 100
    return ((5 * day + 2) // 153 + 2) % 12


def calendar_column(name: str, typed_dates: pd.Series | pd.Categorical) -> pd.Categorical:
    part, (seconds, offsets) = part_of(name), dates.seconds_and_offsets(typed_dates)
    with np.errstate(invalid="ignore"):
        indices = np.nan_to_num(calendar_indices(part, seconds + np.nan_to_num(offsets)), nan=-1)
    column = pd.Categorical.from_codes(indices.astype(int) + 1, ("", *CALENDAR[part]))
    return column.remove_unused_categories()
