"""What must be known of some rows in order to encode them: types, counts, sums and categories.

Profiles merge. The merge of the clients' profiles is the profile of their pooled rows, so a
`Schema` can be made without pooling them. Each column's format is settled first, in the same way,
from the profiles of its cells in `tables/formats.py`.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedtrain.data.reading import ColumnFormat
from fedtrain.data.tables import cells
from fedtrain.errors import UserError
from fedtrain.tasks import tokens
from fedtrain.tasks.base import Labels, LabelStatistics, value_counts
from fedtrain.tasks.moments import Moments

SCALAR_KINDS = ("number", "boolean", "date")
_NO_MOMENTS = Moments.of(np.zeros(0))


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
    moments: Moments
    counts: collections.Counter[str]
    characters: int
    unspaced: int

    @classmethod
    def of(cls, values: pd.Series, known: ColumnFormat) -> ColumnStatistics:
        if known.kind in SCALAR_KINDS:
            present = present_numbers(values, known.kind)
            missing = len(values) - len(present)
            return cls(known, missing, Moments.of(present), collections.Counter(), 0, 0)
        counts, missing = value_counts(values[values != ""]), int((values == "").sum())
        if known.kind == "tokens":
            counts = tokens.counts_of(counts, known.tokens)
        if known.kind != "text":
            return cls(known, missing, Moments.of(np.zeros(0)), counts, 0, 0)
        texts, rows = pd.Series(list(counts), dtype=cells.TEXT), np.array([*counts.values()], int)
        lengths = cells.occurrences(texts, "[^ ]")
        return cls(
            known,
            missing,
            Moments.of(np.zeros(0)),
            collections.Counter(),
            characters=int(rows @ lengths),
            unspaced=int(rows @ cells.occurrences(texts, tokens.UNSPACED)),
        )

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
    """A scalar column as float64, with NaN for its gaps. A date counts in days since 1970."""
    if kind == "number":
        return values.to_numpy(np.float64)
    if len(values) < len(values.cat.categories):  # This is a slice of a long column of times.
        values = values.cat.remove_unused_categories()
    spellings = values.cat.categories.to_numpy(str)
    if kind == "boolean":
        numbers = (spellings == "true").astype(np.float64)
    else:
        numbers = spellings.astype("datetime64[us]").astype(np.float64) / 1e6 / 86400
    return np.where(spellings == "", np.nan, numbers)[values.cat.codes]


def present_numbers(values: pd.Series, kind: str) -> np.ndarray:
    numbers = as_numbers(values, kind)
    return numbers[~np.isnan(numbers)]


@dataclasses.dataclass(frozen=True)
class DataStatistics:
    """Describes a table, which has `columns`, or arrays, which have a `shape` and a `dtype`.

    Attributes:
      weights: the moments of the rows' weights, if they have any.
      changes: those of the change from a forecast's last known label to its label.
    """

    rows: int
    labels: LabelStatistics
    columns: Mapping[str, ColumnStatistics] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    weights: Moments = _NO_MOMENTS
    changes: Moments = _NO_MOMENTS

    @classmethod
    def of_table(
        cls,
        features: pd.DataFrame,
        formats: Mapping[str, ColumnFormat],
        labels: Labels,
        rows: np.ndarray | slice = slice(None),
    ) -> DataStatistics:
        """`labels` are those of `rows`."""
        columns = {
            n: ColumnStatistics.of(features[n].iloc[rows], known) for n, known in formats.items()
        }
        return cls(len(labels), LabelStatistics.of(labels), columns)

    @classmethod
    def of_arrays(cls, shape: tuple[int, ...], dtype: np.dtype, labels: Labels) -> DataStatistics:
        return cls(len(labels), LabelStatistics.of(labels), shape=shape, dtype=dtype.name)

    def merge(self, other: DataStatistics) -> DataStatistics:
        """The columns keep this profile's order."""
        if odd := sorted(self._form() ^ other._form()):
            raise UserError(f"Two parts of the data differ in {', '.join(odd)}; they must agree.")
        columns = {name: column.merge(other.columns[name]) for name, column in self.columns.items()}
        labels = self.labels.merge(other.labels)
        moments = self.weights.merge(other.weights), self.changes.merge(other.changes)
        return DataStatistics(
            self.rows + other.rows, labels, columns, self.shape, self.dtype, *moments
        )

    def _form(self) -> set[str]:
        columns = {f"{column.format.kind} column {name!r}" for name, column in self.columns.items()}
        return columns or {f"{self.dtype} of shape {self.shape}"}
