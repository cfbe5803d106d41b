"""A mean and a variance that can be worked out in parts."""

from __future__ import annotations

import dataclasses
from fractions import Fraction

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    """The count, mean and spread of some numbers, or of each column of a matrix.

    Deviations are kept instead of a sum of squares, which would lose the variance of numbers that
    lie far from zero.

    Attributes:
      weight: the total weight of each column's values, or None if that is `count`.
    """

    count: int
    mean: np.ndarray
    squared_deviations: np.ndarray
    weight: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Moments:
        values = np.asarray(values, np.float64)
        if not len(values):
            return cls(0, np.zeros(values.shape[1:]), np.zeros(values.shape[1:]))
        # Rounding in the mean would give a constant column a tiny variance instead of none.
        is_constant = values.min(axis=0) == values.max(axis=0)
        mean = np.where(is_constant, values[0], values.mean(axis=0))
        return cls(len(values), mean, ((values - mean) ** 2).sum(axis=0))

    @classmethod
    def of_known(cls, values: np.ndarray, weights: np.ndarray | None = None) -> Moments:
        """Returns the moments of the values that are not NaN, each counted `weights` times."""
        is_known = ~np.isnan(values)
        if not len(values) or (weights is None and is_known.all()):
            return cls.of(values)
        shares = (is_known.T * (1.0 if weights is None else weights)).T
        weight, values = shares.sum(axis=0), np.where(is_known, values, 0.0)
        low = values.min(axis=0, where=is_known, initial=np.inf)
        high = values.max(axis=0, where=is_known, initial=-np.inf)
        mean = np.where(low == high, low, _ratio((shares * values).sum(axis=0), weight))
        return cls(len(values), mean, (shares * (values - mean) ** 2).sum(axis=0), weight)

    @property
    def total_weight(self) -> np.ndarray:
        return (
            np.full(np.shape(self.mean), float(self.count)) if self.weight is None else self.weight
        )

    def merge(self, other: Moments) -> Moments:
        """Returns the moments of both samples, by the update of Chan, Golub and LeVeque."""
        if not self.count or not other.count:
            return self if self.count else other
        ours, theirs, shift = self.total_weight, other.total_weight, other.mean - self.mean
        between = _ratio(shift**2 * ours * theirs, ours + theirs)
        return Moments(
            self.count + other.count,
            self.mean + _ratio(shift * theirs, ours + theirs),
            self.squared_deviations + other.squared_deviations + between,
            ours + theirs,
        )

    @property
    def variance(self) -> np.ndarray:
        return _ratio(self.squared_deviations, self.total_weight)

    def to_sums(self) -> np.ndarray:
        """Returns the count, weights, sums and sums of squares as exact fractions."""
        each = np.array(
            [np.ravel(v) for v in (self.total_weight, self.mean, self.squared_deviations)]
        )
        if not np.isfinite(each).all():
            return np.array([self.count, *[np.nan] * each.size], object)
        weights, means, deviations = np.frompyfunc(Fraction, 1, 1)(each.astype(object))
        squares = deviations + weights * means**2
        return np.array([self.count, *weights, *weights * means, *squares], object)

    def from_sums(self, sums: np.ndarray) -> Moments:
        weights, totals, squares = sums[1:].reshape(3, -1)
        means = totals / np.where(weights == 0, 1, weights)
        deviations = (squares - totals * means).astype(float).clip(0)
        each = (v.astype(float).reshape(np.shape(self.mean)) for v in (means, deviations, weights))
        return Moments(int(sums[0]), *each)


def _ratio(above: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return above / np.where(weight == 0, 1, weight)
