"""How one option is declared, converted from text, checked and written back as a flag."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedtrain.errors import UserError, suggestion


@dataclasses.dataclass(frozen=True)
class Scope:
    """The configurations in which an option has an effect."""

    description: str
    holds: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that an option accepts."""

    description: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: value > 0)
NOT_NEGATIVE = Range("0 or more", lambda value: value >= 0)
FRACTION = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
SHARE = Range("from 0 to 1", lambda value: 0 <= value <= 1)
SEED = Range("from 0 to 2147483647", lambda value: 0 <= value < 2**31)


def integer(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise ValueError("a whole number")
    try:
        result = int(value)
    except ValueError:
        raise ValueError("a whole number") from None
    if abs(result) >= 2**63:
        raise ValueError("a whole number that fits 64 bits")
    return result


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError):
        raise ValueError("a number") from None
    if isinstance(value, bool) or not math.isfinite(result):
        raise ValueError("a finite number")
    return result


def boolean(value: object) -> bool:
    written = str(value).lower()
    if written not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return written in ("true", "1")


def text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def separator(value: object) -> str:
    written = text(value)
    written = {"\t": "tab", "\\t": "tab", " ": "spaces", "space": "spaces"}.get(written, written)
    if not re.fullmatch('tab|spaces|[^"\r\n\0\ud800-\udfff]', written):
        raise ValueError("one character, tab or spaces")
    return written


def text_or_object(value: object) -> object:
    """Converts a path to text, and passes on anything else, such as a DataFrame or a function."""
    return text(value) if isinstance(value, os.PathLike) else value


def names(value: Any) -> tuple[str, ...]:
    """Parses a comma-separated list, in which an item that holds a comma is in double quotes."""
    if isinstance(value, Mapping):
        value = [f"{key}:{item}" for key, item in value.items()]
    elif isinstance(value, str):
        try:
            lines = csv.reader(io.StringIO(value, newline=""), skipinitialspace=True)
            value = [item for line in lines for item in line]
        except csv.Error:
            raise ValueError("a list separated by commas") from None
    return tuple(str(item).strip() for item in (value if np.iterable(value) else [value]))


def name_or_names(value: object) -> str:
    """Joins a list of names. Text is not split, as a comma may be part of a column's name."""
    return flag_text(value) if isinstance(value, tuple | list) else text(value)


def threshold_rule(value: object) -> str:
    written = text(value)
    metric, _, level = written.rpartition(":")
    try:
        is_level = 0 < float(level) < 1 or (bool(metric) and float(level) == 1)
    except ValueError:
        is_level = False
    if written != "f1" and not (is_level and metric in ("", "recall", "precision")):
        raise ValueError("a number between 0 and 1, f1, recall:LEVEL or precision:LEVEL")
    return written


def integers(value: object) -> tuple[int, ...]:
    try:
        return tuple(map(integer, names(value)))
    except ValueError:
        raise ValueError("whole numbers separated by commas") from None


def several_numbers(value: object) -> tuple[float, ...]:
    try:
        return tuple(map(number, names(value)))
    except ValueError:
        raise ValueError("numbers separated by commas") from None


def pairs(value: object) -> tuple[str, ...]:
    """Parses items of the form KEY:VALUE, or a mapping."""
    items = names(value)
    if not all(":" in item for item in items):
        raise ValueError("KEY:VALUE pairs separated by commas")
    return items


def as_mapping(items: tuple[str, ...]) -> dict[str, str]:
    """Splits what `pairs` returned at each item's last colon."""
    split = (item.rpartition(":") for item in items)
    return {key.strip(): value.strip() for key, _, value in split}


def flag_text(value: object) -> str:
    """Formats a value as the text that its option would parse."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        line = io.StringIO()
        csv.writer(line).writerow(value)
        return line.getvalue().removesuffix("\r\n")
    return str(value)


def flagfile_line(name: str, value: object) -> str:
    """Formats a flagfile's line. It uses JSON for a value that absl would split or strip."""
    written = flag_text(value)
    if written.isprintable() and written == written.strip():
        return f"--{name}={written}"
    return f"--{name}:json={json.dumps(written)}"


def plain_argument(argument: str) -> str:
    """Turns the --NAME:json="VALUE" of `flagfile_line` back into --NAME=VALUE."""
    flag, _, written = argument.partition("=")
    if not (flag.startswith("--") and flag.endswith(":json")):
        return argument
    try:
        return f"{flag.removesuffix(':json')}=" + json.loads(written)
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"{flag} must be text in JSON's double quotes, not {written!r}.") from None


@dataclasses.dataclass(frozen=True)
class Option:
    """Describes one option, for the flags, the help, validation and resuming.

    Attributes:
      may_change: whether a resumed run may give another value.
    """

    convert: Callable[[Any], Any]
    help: str
    choices: tuple[str, ...] = ()
    within: Range | None = None
    scopes: tuple[Scope, ...] = ()
    may_change: bool = False

    def checked(self, name: str, given: object) -> object:
        """Returns `given` in the option's own type, or raises a UserError that names it."""
        try:
            value = self.convert(given)
        except ValueError as error:
            raise UserError(f"--{name} must be {error}, not {given!r}.") from None
        if self.choices and value not in self.choices:
            raise UserError(
                f"--{name} must be one of {', '.join(self.choices)}, not {given!r}."
                + suggestion(value, self.choices)
            )
        items = value if isinstance(value, tuple) else (value,)
        if self.within and not all(self.within.holds(item) for item in items):
            raise UserError(f"--{name} must be {self.within.description}, not {flag_text(value)}.")
        return value


def option(default: Any, convert: Callable[[Any], Any], help: str, **details: Any) -> Any:
    """Declares a dataclass field that is also a flag."""
    return dataclasses.field(default=default, metadata={"option": Option(convert, help, **details)})


AT_TIMES = Option(
    several_numbers,
    "For predict with a survival model, the times at which to give the chance of survival.",
    within=NOT_NEGATIVE,
)
