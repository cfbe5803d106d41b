"""The statistics of some rows from which a `Schema` is fitted: counts, sums and categories.

Those of columns and labels merge, so a long table is read in slices. Sites send theirs as sums,
through `federation/statistics.py`. Each column's format is resolved first, in `tables/formats.py`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedtrain.data.examples import Examples
from fedtrain.data.reading import ColumnFormat
from fedtrain.data.tables import cells, dates
from fedtrain.tasks import tokens
from fedtrain.tasks.base import LabelStatistics, value_counts
from fedtrain.tasks.moments import Moments

SCALAR_KINDS = ("number", "boolean", "date")
_NO_MOMENTS = Moments.of(np.zeros(0))
_ROWS_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True)
class ColumnStatistics:
    """What is known of one column's values.

    Attributes:
      missing: how many rows have no value.
      moments: the moments of a scalar column's values.
      counts: how often each value occurs, in a column of categories or embedded texts. For
        tokens it is how many texts hold each.
      characters: the characters other than spaces in all the values of a text column.
      unspaced: those of them that belong to a script without spaces, such as Chinese.
    """

    format: ColumnFormat
    missing: int
    moments: Moments = _NO_MOMENTS
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    characters: int = 0
    unspaced: int = 0

    @classmethod
    def of(cls, values: pd.Series, known: ColumnFormat) -> ColumnStatistics:
        if known.kind in SCALAR_KINDS:
            present = present_numbers(values, known.kind)
            return cls(known, len(values) - len(present), Moments.of(present))
        counts, missing = value_counts(values[values != ""]), int((values == "").sum())
        if known.kind == "tokens":
            counts = tokens.counts_of(counts, known.tokens)
        if known.kind != "text":
            return cls(known, missing, counts=counts)
        texts, rows = pd.Series(list(counts), dtype=cells.TEXT), np.array([*counts.values()], int)
        characters = int(rows @ cells.occurrences(texts, "[^ ]"))
        unspaced = int(rows @ cells.occurrences(texts, tokens.UNSPACED))
        return cls(known, missing, characters=characters, unspaced=unspaced)

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        return ColumnStatistics(
            self.format,
            self.missing + other.missing,
            self.moments.merge(other.moments),
            self.counts + other.counts,
            self.characters + other.characters,
            self.unspaced + other.unspaced,
        )


def as_numbers(values: pd.Series, kind: str) -> np.ndarray:
    """Returns a scalar column as float64, with NaN where missing. Dates are days since 1970."""
    if kind == "number":
        return values.to_numpy(np.float64)
    if kind == "boolean":
        return np.where(values == "", np.nan, values == "true")
    return dates.seconds_of(values) / 86400


def present_numbers(values: pd.Series, kind: str) -> np.ndarray:
    numbers = as_numbers(values, kind)
    return numbers[~np.isnan(numbers)]


@dataclasses.dataclass(frozen=True)
class DataStatistics:
    """Describes a table, which has `columns`, or arrays, which have a `shape` and a `dtype`.

    Attributes:
      weights: the moments of the rows' weights, if they have any.
      changes: the moments of the change from a forecast's last known label to its label.
    """

    rows: int
    labels: LabelStatistics
    columns: Mapping[str, ColumnStatistics] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    weights: Moments = _NO_MOMENTS
    changes: Moments = _NO_MOMENTS

    @classmethod
    def of(
        cls, examples: Examples, rows: np.ndarray, formats: Mapping[str, ColumnFormat]
    ) -> DataStatistics:
        """Returns the statistics of some typed rows, which it reads a slice at a time.

        Args:
          examples: the typed data.
          rows: the rows to describe.
          formats: the format of each column to describe. It is empty for arrays.
        """
        features, slices = examples.features, np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        of_labels = (LabelStatistics.of(examples.labels.take(part, axis=0)) for part in slices)
        labels = functools.reduce(LabelStatistics.merge, of_labels)
        labels = dataclasses.replace(labels, names=examples.label_names)
        columns = {}
        for name, known in formats.items():
            of_column = (ColumnStatistics.of(features[name].iloc[part], known) for part in slices)
            columns[name] = functools.reduce(ColumnStatistics.merge, of_column)
        weights = changes = _NO_MOMENTS
        if examples.weights is not None:
            weights = Moments.of(examples.weights[rows])
        if isinstance(examples.last_labels, np.ndarray):
            changes = Moments.of(examples.labels[rows] - examples.last_labels[rows])
        is_table = isinstance(features, pd.DataFrame)
        shape, dtype = ((), "float32") if is_table else (features.shape[1:], features.dtype.name)
        return cls(len(rows), labels, columns, shape, dtype, weights, changes)
