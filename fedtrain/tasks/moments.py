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
    """

    count: int
    mean: np.ndarray
    squared_deviations: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Moments:
        values = np.asarray(values, np.float64)
        if not len(values):
            return cls(0, np.zeros(values.shape[1:]), np.zeros(values.shape[1:]))
        # Rounding in the mean would give a constant column a tiny variance instead of none.
        is_constant = values.min(axis=0) == values.max(axis=0)
        mean = np.where(is_constant, values[0], values.mean(axis=0))
        return cls(len(values), mean, ((values - mean) ** 2).sum(axis=0))

    def merge(self, other: Moments) -> Moments:
        """Returns the moments of both samples, by the update of Chan, Golub and LeVeque."""
        if not self.count or not other.count:
            return self if self.count else other
        count, shift = self.count + other.count, other.mean - self.mean
        between = shift**2 * self.count * other.count / count
        return Moments(
            count,
            self.mean + shift * other.count / count,
            self.squared_deviations + other.squared_deviations + between,
        )

    @property
    def variance(self) -> np.ndarray:
        return self.squared_deviations / max(self.count, 1)

    def to_sums(self) -> np.ndarray:
        """Returns the count, the sums and the sums of squares as fractions, which lose no digit."""
        means, deviations = np.ravel(self.mean), np.ravel(self.squared_deviations)
        if not np.isfinite([means, deviations]).all():
            return np.array([self.count, *[np.nan] * (2 * len(means))], object)
        sums = [self.count * Fraction(mean) for mean in means.tolist()]
        squares = [
            Fraction(deviation) + self.count * Fraction(mean) ** 2
            for mean, deviation in zip(means.tolist(), deviations.tolist())
        ]
        return np.array([self.count, *sums, *squares], object)

    def from_sums(self, sums: np.ndarray) -> Moments:
        count, shape = int(sums[0]), np.shape(self.mean)
        totals, squares = sums[1:].reshape(2, -1)
        means = totals / max(count, 1)
        deviations = (squares - totals * means).astype(float).clip(0)
        return Moments(count, means.astype(float).reshape(shape), deviations.reshape(shape))
