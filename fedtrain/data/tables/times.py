"""--time_column and --calendar: each row's time, and the hour, weekday and month of a date."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from fedtrain.data.examples import Locator
from fedtrain.data.reading import ColumnFormat, loosely
from fedtrain.data.tables import dates
from fedtrain.data.tables.cells import TEXT, rewritten
from fedtrain.data.tables.columns import ColumnReader
from fedtrain.errors import UserError, listing

Formats: TypeAlias = dict[str, ColumnFormat]

_FIELDS = ("year", "month", "day", "hour", "minute", "second")
# The categories of each part of a date. The hour is that of UTC if the date names its zone.
CALENDAR = {
    "hour": tuple(f"{hour:02}" for hour in range(24)),
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "month": ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
}


def are_dates(formats: Mapping[str, ColumnFormat]) -> bool:
    """Whether these time columns make up a date, rather than hold a plain number."""
    return len(formats) > 1 or any(known.kind == "date" for known in formats.values())


def as_dates(seconds: np.ndarray) -> pd.Categorical:
    distinct, codes = np.unique(seconds, return_inverse=True)
    return pd.Categorical.from_codes(codes, dates.in_iso(distinct).to_numpy(object))


def read(reader: ColumnReader, formats: Formats, locate: Locator) -> np.ndarray:
    """Each row's time, or NaN. A date counts in seconds since 1970."""
    names, kinds = list(formats), [known.kind for known in formats.values()]
    if kinds == ["number"]:
        return reader.numbers(names[0], formats[names[0]])
    if kinds.count("date") == 1 and len(kinds) <= 2:
        date = names.pop(kinds.index("date"))
        seconds = dates.seconds_of(reader.read(date, formats[date]))
        return seconds + sum(_time_of_day(reader, name) for name in names)
    if set(kinds) != {"number"} or len(kinds) > len(_FIELDS):
        found = ", ".join(f"{name!r} holds {known.kind}" for name, known in formats.items())
        raise UserError(
            f"--time_column must name a date, a number, a date and a time of day, or the numbers "
            f"{','.join(_FIELDS)} as far as they go; but {found}."
        )
    if sorted(map(loosely, names)) == sorted(_FIELDS[: len(names)]):
        names.sort(key=lambda name: _FIELDS.index(loosely(name)))
    given = [reader.numbers(name, formats[name]) for name in names]
    rest = [np.full(len(given[0]), float(k < 3)) for k in range(len(given), 8)]
    with np.errstate(invalid="ignore"):
        seconds = dates.seconds_since_1970([*given, *rest], dates.FIRST_YEAR, np.where)
    is_wrong = (np.isnan(seconds) | (np.array(given[:5]) % 1 != 0).any(0)) & ~np.isnan(sum(given))
    if is_wrong.any():
        row = int(is_wrong.argmax())
        found = ", ".join(f"{field} {values[row]:g}" for field, values in zip(_FIELDS, given))
        raise UserError(
            f"{locate(row)}: {found} is no time. Correct it, or give --time_column in that order."
        )
    return seconds


def _time_of_day(reader: ColumnReader, name: str) -> np.ndarray:
    """Parses a column of times such as 18:30, 6:30 pm, 18.30.00 or 18, as seconds."""
    column = reader.cells(name)
    rules = [(r"^(\d\d?)(\.0)?$", r"\1:00"), (r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")]
    texts = "1970-01-01 " + rewritten(column.distinct, rules)
    seconds, _, _ = dates.Dates(texts.astype(TEXT)).read("", 0)
    if column.count(is_wrong := np.isnan(seconds) & ~column.blank):
        raise UserError(f"{column.first(is_wrong)} is no time of day, such as 18:30; correct it.")
    return np.where(column.blank, np.nan, seconds)[column.codes]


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
    part = part_of(name)
    with np.errstate(invalid="ignore"):
        indices = np.nan_to_num(calendar_indices(part, dates.seconds_of(typed_dates)), nan=-1)
    column = pd.Categorical.from_codes(indices.astype(int) + 1, ("", *CALENDAR[part]))
    return column.remove_unused_categories()
