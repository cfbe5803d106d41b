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
from fedtrain.system.overrides import overridable
from fedtrain.tasks import tokens
from fedtrain.tasks.label_statistics import LabelStatistics, value_counts
from fedtrain.tasks.moments import Moments

SCALAR_KINDS = ("number", "boolean", "date")
_NO_MOMENTS = Moments.of(np.zeros(0))
_ROWS_AT_ONCE = 2**18
_MOST_COPIES = 2**20
_MOST_SPREAD_RATIO = 10
_QUANTILES = np.linspace(0, 1, 101)
_STRETCH, _SHORTEST_STRETCH = 64, 8


@dataclasses.dataclass(frozen=True)
class ColumnStatistics:
    """What is known of one column's values.

    Attributes:
      missing: how many rows have no value.
      missing_weight: the total weight of those rows.
      moments: the moments of a scalar column's values, counted by their weights.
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
    missing_weight: float = 0.0

    @classmethod
    def of(
        cls, values: pd.Series, known: ColumnFormat, weights: np.ndarray | None = None
    ) -> ColumnStatistics:
        is_scalar = known.kind in SCALAR_KINDS
        numbers = as_numbers(values, known.kind) if is_scalar else np.zeros(0)
        is_missing = np.isnan(numbers) if is_scalar else (values == "").to_numpy()
        missing, present = int(is_missing.sum()), None if weights is None else weights[~is_missing]
        missing_weight = missing if weights is None else weights[is_missing].sum()
        of_column = functools.partial(cls, known, missing, missing_weight=float(missing_weight))
        if is_scalar:
            return of_column(Moments.of_known(numbers[~is_missing], present))
        if known.kind not in ("tokens", "text"):
            return of_column(counts=value_counts(values[~is_missing]))
        # A text counts at least once, so that a small unit of the weights loses no token.
        copies = (
            None if present is None else np.rint(present).clip(1, _MOST_COPIES).astype(np.int64)
        )
        counts = value_counts(values[~is_missing], copies)
        if known.kind == "tokens":
            return of_column(counts=tokens.counts_of(counts, known.tokens))
        texts, rows = pd.Series(list(counts), dtype=cells.TEXT), np.array([*counts.values()], int)
        characters = int(rows @ cells.occurrences(texts, "[^ ]"))
        unspaced = int(rows @ cells.occurrences(texts, tokens.UNSPACED))
        return of_column(characters=characters, unspaced=unspaced)

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        return ColumnStatistics(
            self.format,
            self.missing + other.missing,
            self.moments.merge(other.moments),
            self.counts + other.counts,
            self.characters + other.characters,
            self.unspaced + other.unspaced,
            self.missing_weight + other.missing_weight,
        )


def as_numbers(values: pd.Series, kind: str) -> np.ndarray:
    """Returns a scalar column as float64, with NaN where missing. Dates are days since 1970."""
    if kind == "number":
        return values.to_numpy(np.float64)
    if kind == "boolean":
        return np.where(values == "", np.nan, values == "true")
    return dates.seconds_and_offsets(values)[0] / 86400


def are_missing(values: pd.Series) -> np.ndarray:
    """Marks the rows that have no value in a typed column."""
    return (values.isna() if values.dtype.kind == "f" else values == "").to_numpy()


def present_numbers(values: pd.Series, kind: str) -> np.ndarray:
    numbers = as_numbers(values, kind)
    return numbers[~np.isnan(numbers)]


@dataclasses.dataclass(frozen=True)
class DataStatistics:
    """Describes a table, which has `columns`, or arrays, which have a `shape` and a `dtype`.

    Attributes:
      weights: the moments of the rows' weights, if they have any.
      changes: the moments of the change from a forecast's last known label to its label.
      inverse_spreads: the moments of one over the standard deviation of a forecast's labels within
        each row's stretch of its series.
    """

    rows: int
    labels: LabelStatistics
    columns: Mapping[str, ColumnStatistics] = dataclasses.field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    weights: Moments = _NO_MOMENTS
    changes: Moments = _NO_MOMENTS
    inverse_spreads: Moments = _NO_MOMENTS

    def missing_share(self, name: str) -> float:
        """Returns the share of the rows, or of their weight, that has no value in a column."""
        column = self.columns[name]
        if self.weights.count and 0 < column.missing < self.rows and column.missing_weight:
            return float(column.missing_weight / (self.weights.mean * self.weights.count))
        return column.missing / self.rows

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
        of_labels = (
            LabelStatistics.of(examples.labels.take(part, axis=0), examples.copies(part))
            for part in slices
        )
        labels = functools.reduce(LabelStatistics.merge, of_labels)
        labels = dataclasses.replace(labels, names=examples.label_names)
        columns = {}
        for name, known in formats.items():
            of_column = (
                ColumnStatistics.of(features[name].iloc[part], known, examples.copies(part))
                for part in slices
            )
            columns[name] = functools.reduce(ColumnStatistics.merge, of_column)
        weights = changes = spreads = _NO_MOMENTS
        if examples.weights is not None:
            weights = Moments.of(examples.weights[rows])
        if isinstance(examples.last_labels, np.ndarray):
            steps = examples.labels[rows] - examples.last_labels[rows]
            changes = Moments.of_known(steps, examples.copies(rows))
            spreads = _inverse_spreads(examples, rows)
        is_table = isinstance(features, pd.DataFrame)
        shape, dtype = ((), "float32") if is_table else (features.shape[1:], features.dtype.name)
        return cls(len(rows), labels, columns, shape, dtype, weights, changes, spreads)


def _inverse_spreads(examples: Examples, rows: np.ndarray) -> Moments:
    owners = [each.codes[rows] for each in (examples.clients, examples.files) if each is not None]
    stretches = pd.DataFrame(examples.labels[rows]).groupby([*owners, rows // _STRETCH])
    spreads = stretches.transform("std").where(stretches.transform("count") >= _SHORTEST_STRETCH)
    return Moments.of_known(1 / spreads.where(spreads > 0).to_numpy())


def quantiles(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Returns what `np.quantile` would give for `weights` copies of each value."""
    if weights is None:
        return np.quantile(values, _QUANTILES)
    order = np.argsort(values)
    ends = np.cumsum(weights[order] / min(1, weights.min()))
    places = _QUANTILES * (ends[-1] - 1)
    low, high = (
        values[order[ends.searchsorted(at, "right").clip(max=len(values) - 1)]]
        for at in (np.floor(places), np.ceil(places))
    )
    return low + (high - low) * (places % 1)


@overridable
def levels_differ(statistics: DataStatistics) -> bool:
    """Whether a label's spread over all rows dwarfs that of many a stretch of its series.

    A model's small errors in the common scale would then be large ones for such a stretch.
    """
    ratios = np.sqrt(statistics.labels.moments.variance) * statistics.inverse_spreads.mean
    return bool(np.any(ratios > _MOST_SPREAD_RATIO))
