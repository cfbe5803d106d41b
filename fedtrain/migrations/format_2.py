"""How format 2 read files, where it differs from today. `reading.py` applies these."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd

from fedtrain.data.examples import Examples
from fedtrain.data.frequencies import Frequency
from fedtrain.data.reading import loosely
from fedtrain.data.schema import Column
from fedtrain.migrations.exports import FORMAT_2
from fedtrain.system import overrides
from fedtrain.system.overrides import Overrides
from fedtrain.tasks.label_statistics import Labels

_Value = TypeVar("_Value")
_MOST_WORDS = 256  # It read no more of a text.
_PARTS = ("year", "month", "day", "hour", "minute", "second")


def unchanged(today: object, first: _Value, *others: object) -> _Value:
    return first


def nothing(today: object, *arguments: object) -> None:
    return None


def _empty(today: object, *arguments: object) -> tuple[()]:
    return ()


def digests(stored: str) -> Overrides:
    """Falls back on the digest that pandas 2 gave, which told -0.0 from 0.0."""

    def fingerprint(today: Callable[[Examples], str], examples: Examples) -> str:
        if (found := today(examples)) in stored:
            return found
        with overrides.applied({"_without_signed_zeros": unchanged}):
            return today(examples)

    return {"Examples.fingerprint": fingerprint}


def _with_few_words(today: Callable[..., Column], *arguments: object) -> Column:
    column = today(*arguments)
    return dataclasses.replace(column, words=_MOST_WORDS) if column.kind == "text" else column


def _columns_by_place(today: object, names: list[str]) -> dict[str, str]:
    """Takes a time's parts in the order of the flag, unless all have the plain names."""
    if sorted(map(loosely, names)) == sorted(_PARTS[: len(names)]):
        return {loosely(name): name for name in names}
    return dict(zip(_PARTS, names, strict=False))


def _lacks_any_label(today: Callable[[Labels], np.ndarray], labels: Labels) -> np.ndarray:
    return np.isnan(labels).any(axis=1) if isinstance(labels, np.ndarray) else today(labels)


def _numbers_alone(today: object, texts: list[str]) -> set[object]:
    return set(pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce"))


# These give the values of format 2's cells, times and classes.
VALUES: Overrides = {
    "conventions_in_force": lambda today: FORMAT_2,
    "_marks_of_statistics_packages": _empty,
    "_without_limits": unchanged,
    "_without_mark_at_the_ends": nothing,
    "_rules_of_periods_and_packages": _empty,
    "own_offsets": lambda today, offsets: offsets * np.nan,
    "lie_years_ahead": lambda today, seconds, now: seconds > np.inf,
    "_columns_by_part": _columns_by_place,
    "_refuse_unless_hours": nothing,
    "_steps_of_series": lambda today, examples, pauses, step, _: np.full(len(examples), step),
    "_codes": _numbers_alone,
}

# These find the rows and the encoding that a run of format 2 began with.
ROWS: Overrides = {
    "_fit_column": _with_few_words,
    "Column.continued": _with_few_words,
    "to_leave_out": _empty,
    "Cells.differ_in_final_zeros": lambda today, cells: False,
    "order_of_digits": nothing,
    "with_open_times": lambda today, step, clock: Frequency(step),
    "levels_differ": nothing,
    "lacks_label": _lacks_any_label,
    "_without_weightless_rows": unchanged,
    "Examples.copies": nothing,
}
