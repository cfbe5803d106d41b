"""Decides each column's kind and format from counts of what its cells look like.

A `CellCounts` holds all the evidence and no decision.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
import pandas as pd

from fedtrain.data.reading import ColumnFormat, Reading
from fedtrain.data.tables import cells, numerals
from fedtrain.data.tables.cells import TEXT, Cells
from fedtrain.data.tables.dates import Dates
from fedtrain.data.tables.numerals import Numerals
from fedtrain.tasks import tokens

_MOSTLY = 0.9  # If this share of a column is numbers or dates, its other cells count as missing.
_PROSE_WORDS, _FEWEST_TEXTS = 4, 20
_MOST_STRAY_WORDS, _MOST_LIMITS_NAMED = 100, 4
# A letter stands for a truth value only beside its own counterpart: n and f are two categories.
_BOOLEANS = [{"true", "false", "yes", "no", *letters} for letters in ("yn", "tf")]

Counts = collections.Counter[str]


@dataclasses.dataclass(frozen=True)
class CellCounts:
    """What some cells of one column look like. The counts are of rows.

    Attributes:
      filled: the cells that are not blank.
      numbers: those that are numbers, by the unit beside them.
      limits: the numbers that are written as a limit, by their text.
      words: the cells that are surely no number, date or duration, by their text.
      marks: the decimal marks that some cell shows beyond doubt.
      orders: the orders of day and month that some cell shows beyond doubt.
      has_none: whether a blank such as "none" occurs, which is an answer among words.
      is_declared: whether the source has marked the column as one of categories.
    """

    filled: int = 0
    numbers: Counts = dataclasses.field(default_factory=Counts)
    limits: Counts = dataclasses.field(default_factory=Counts)
    durations: int = 0
    dates: int = 0
    words: Counts = dataclasses.field(default_factory=Counts)
    marks: frozenset[str] = frozenset()
    orders: frozenset[str] = frozenset()
    has_none: bool = False
    is_declared: bool = False

    @classmethod
    def of_cells(cls, column: Cells, numbers: Numerals, dates: Dates, order: str) -> Self:
        """Counts a column's cells. If `order` is auto, a date in either order is a date."""
        is_duration, blank = ~np.isnan(numerals.seconds(column)), column.blank
        is_number = numbers.matches & ~is_duration
        if not column.count(is_number & ~numbers.at_limit):  # Then they are bands, such as <50K.
            is_number &= ~numbers.at_limit
        found = dates.read(order if order in ("ymd", "yw") else "dmy", 0)
        is_date = ~np.isnan(found.seconds) | found.is_placeholder | dates.only["mdy"]
        is_date &= ~dates.are_digits  # Only a --time_column is known to be a date by its digits.
        is_surely_number = is_number & ~numbers.in_words_other_than("")
        return cls(
            filled=column.count(~blank),
            numbers=column.counts(numbers.units, is_number),
            limits=column.counts(column.distinct, is_number & numbers.at_limit),
            durations=column.count(is_duration),
            dates=column.count(is_date),
            words=column.counts(
                column.distinct, ~(blank | is_surely_number | is_date | is_duration)
            ),
            marks=frozenset(mark for mark, which in numbers.only.items() if which.any()),
            orders=frozenset(order for order, which in dates.only.items() if which.any()),
            has_none=bool((blank & ~column.among(cells.missing_words())).any()),
        )

    def stray_words(self, unit: str) -> tuple[str, ...]:
        """The commonest words among the column's numbers or dates, which count as missing."""
        words = [word for word in self.words if not (unit and word.endswith(unit))]
        return tuple(sorted(words, key=lambda word: (-self.words[word], word))[:_MOST_STRAY_WORDS])

    @property
    def unit(self) -> str:
        """The column's unit: its only word if most numbers have that, or its commonest sign."""
        words = [unit for unit in self.numbers if numerals.is_word(unit)]
        if len(words) == 1 and self.numbers[words[0]] > self.numbers.total() / 2:
            return words[0]
        signs = sorted(unit for unit in self.numbers if unit and unit not in words)
        return max(signs, key=self.numbers.__getitem__, default="")

    @property
    def is_duration(self) -> bool:
        return self.durations > self.numbers.total()

    @property
    def comparable_numbers(self) -> int:
        """How many cells are numbers, not counting those in other units, such as lb among kg."""
        if self.is_duration:
            return self.durations + self.numbers[""]
        own = self.unit
        return sum(
            n for unit, n in self.numbers.items() if unit == own or not numerals.is_word(unit)
        )

    @property
    def kind(self) -> str:
        if self.is_declared:
            return "category"
        if self.comparable_numbers >= _MOSTLY * self.filled:
            return "number"
        if self.dates >= _MOSTLY * self.filled:
            return "date"
        distinct = len(self.words)
        if self.words.total() == self.filled and not self.has_none and distinct < 30:
            lowered = {word.lower() for word in self.words}
            if any(lowered <= family for family in _BOOLEANS):
                return "boolean"
        if distinct <= max(_FEWEST_TEXTS, self.filled / 2):
            return "category"
        is_prose = _length(self.words) >= _PROSE_WORDS * distinct
        return "text" if is_prose else "category"


def _length(texts: Counts) -> float:
    """The number of words in the distinct texts."""
    if not texts:
        return 0.0
    distinct = pd.Series(list(texts), dtype=TEXT)
    # In Chinese, and other scripts without spaces, a word has about two characters.
    words = cells.occurrences(distinct, r"\S+") + cells.occurrences(distinct, tokens.UNSPACED) / 2
    return float(words.sum())


def resolve(
    by_column: Mapping[str, CellCounts],
    settings: Reading,
    trained: Mapping[str, ColumnFormat],
) -> dict[str, ColumnFormat]:
    """Returns the format of each column. Those in `trained` keep their format of training."""
    formats = {
        name: trained[name] if name in trained else _on_its_own(name, cell_counts, settings)
        for name, cell_counts in by_column.items()
    }
    marks = {n: by_column[n].marks for n, f in formats.items() if f.kind == "number"}
    orders = {n: by_column[n].orders for n, f in formats.items() if f.kind == "date"}
    decimals = _convention(marks, settings.decimal, {n: f.decimal for n, f in trained.items()})
    date_orders = _convention(
        orders, settings.date_order, {n: f.date_order for n, f in trained.items()}
    )
    return {
        name: dataclasses.replace(
            known,
            decimal=decimals.get(name, ""),
            date_order="yw" if known.date_order == "yw" else date_orders.get(name, ""),
            first_year=(settings.first_year or known.first_year) * (known.kind == "date"),
            missing_values=tuple(dict.fromkeys([*known.missing_values, *settings.missing_values])),
        )
        for name, known in formats.items()
    }


def _on_its_own(name: str, cell_counts: CellCounts, settings: Reading) -> ColumnFormat:
    if name in settings.text_columns:
        return ColumnFormat("text")
    kind = "number" if name in settings.numeric_columns else cell_counts.kind
    kind = "category" if name in settings.categorical_columns else kind
    if kind not in ("number", "date"):
        return ColumnFormat(kind)
    unit = cell_counts.unit if kind == "number" and not cell_counts.is_duration else ""
    return ColumnFormat(
        kind,
        unit=unit,
        is_duration=kind == "number" and cell_counts.is_duration,
        stray_words=cell_counts.stray_words(unit),
        limits=tuple(text for text, _ in cell_counts.limits.most_common(_MOST_LIMITS_NAMED)),
        at_limits=cell_counts.limits.total(),
    )


def _convention(
    shown: Mapping[str, frozenset[str]], flag: str, trained: Mapping[str, str]
) -> dict[str, str]:
    """Resolves each column's decimal mark or date order, from a flag, training or the cells.

    A file that plainly contradicts training was saved under other conventions, and its own hold.
    """
    if flag != "auto":
        return dict.fromkeys(shown, flag)
    if "ymd" in trained.values():  # No cell can show this order, or contradict it.
        return dict.fromkeys(shown, "ymd")
    anywhere = frozenset().union(*shown.values())
    unanimous = min(anywhere) if len(anywhere) == 1 else ""
    if unanimous and any(
        own and trained.get(n, "") not in ("", unanimous) for n, own in shown.items()
    ):
        trained = {}

    def of_column(name: str, own: frozenset[str]) -> str:
        if len(own) == 1:
            return min(own)
        # A column that shows both is refused when it is read, at the first cell that does not fit.
        return trained.get(name, "") or max(own, default=unanimous)

    return {name: of_column(name, own) for name, own in shown.items()}
