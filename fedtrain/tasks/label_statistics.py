"""Typed labels, and the statistics of them from which a task is fitted."""

from __future__ import annotations

import collections
import dataclasses
from typing import TypeAlias

import numpy as np
import pandas as pd

from fedtrain.tasks.moments import Moments

# Classes and texts are a categorical Series. Numeric targets and the marks of several labels are a
# (rows, outputs) float64 array, in which NaN is a label that is not known. Masks are an integer
# array with a class at each position of an example.
Labels: TypeAlias = pd.Series | np.ndarray


@dataclasses.dataclass(frozen=True)
class LabelStatistics:
    """The statistics of some labels: the count of each class, or the targets' moments.

    Attributes:
      moments: those of the known values, counted by their weights.
      names: the label columns, where there are several.
      weights: the total weight of each class.
      ones: for each numeric label, the rows in which it is 1.
      quantiles: those of the first numeric label that `Task.quantile_levels` asks for.
      shape: that of one mask. `counts` then has the masks in which each class occurs.
    """

    counts: collections.Counter[str]
    moments: Moments
    names: tuple[str, ...] = ()
    weights: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ones: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    quantiles: tuple[float, ...] = ()
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, labels: Labels, weights: np.ndarray | None = None) -> LabelStatistics:
        if isinstance(labels, np.ndarray) and not are_numeric(labels):
            counts = collections.Counter(name for mask in labels for name in classes_in(mask))
            return cls(counts, Moments.of(np.zeros(0)), shape=labels.shape[1:])
        if isinstance(labels, np.ndarray):
            moments = Moments.of_known(labels, weights)
            return cls(collections.Counter(), moments, ones=(labels == 1).sum(axis=0))
        return cls(value_counts(labels), Moments.of(np.zeros(0)), (), value_counts(labels, weights))

    def merge(self, other: LabelStatistics) -> LabelStatistics:
        return LabelStatistics(
            self.counts + other.counts,
            self.moments.merge(other.moments),
            self.names,
            self.weights + other.weights,
            self.ones + other.ones,
            shape=self.shape,
        )


def are_numeric(labels: Labels) -> bool:
    """Returns whether typed labels are columns of numbers or of marks."""
    return isinstance(labels, np.ndarray) and labels.dtype.kind == "f" and labels.shape[1] > 0


def classes_in(mask: np.ndarray) -> list[str]:
    """Returns the names of the classes that a mask has. A negative number is no label."""
    return [str(value) for value in np.unique(mask).tolist() if value >= 0]


def value_counts(values: pd.Series, weights: np.ndarray | None = None) -> collections.Counter[str]:
    """Returns the rows, or their total weight, for each value that a categorical Series holds."""
    if weights is None:
        counts = values.value_counts(sort=False)
    else:
        counts = pd.Series(weights).groupby(values.array, observed=True).sum()
    return collections.Counter(counts[counts > 0].to_dict())
