"""95% confidence intervals from sums that merge, so that real sites have them too."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
from scipy import special

Interval = list[float]

# With fewer rows the normal approximation fails, and their products would tell too much of them.
FEWEST_ROWS = 30
Z = 1.959964  # A normal interval of so many standard errors each way holds 95%.
_RESAMPLES = 1000


@dataclasses.dataclass(frozen=True)
class Covariances:
    """The means of a few figures that each row has, and the products of their deviations."""

    count: int
    mean: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Covariances:
        with np.errstate(all="ignore"):
            mean = values.sum(axis=0, dtype=np.float64) / max(len(values), 1)
            return cls(len(values), mean, (values - mean).T @ (values - mean))

    def merge(self, other: Covariances) -> Covariances:
        if not self.count or not other.count:
            return self if self.count else other
        with np.errstate(all="ignore"):
            count, shift = self.count + other.count, other.mean - self.mean
            between = np.outer(shift, shift) * self.count * other.count / count
            mean = self.mean + shift * other.count / count
        return Covariances(count, mean, self.products + other.products + between)

    def to_sums(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            products = self.products + self.count * np.outer(self.mean, self.mean)
            return np.concatenate([[self.count], self.count * self.mean, products.ravel()])

    def from_sums(self, sums: np.ndarray) -> Covariances:
        count, width, sums = int(sums[0]), len(self.mean), sums.astype(float)
        mean, products = sums[1 : 1 + width] / max(count, 1), sums[1 + width :]
        with np.errstate(all="ignore"):
            products = products.reshape(width, width) - count * np.outer(mean, mean)
        return Covariances(count, mean, products)

    def standard_error(self, gradient: np.ndarray, rows: float) -> float:
        """Returns the delta method's standard error of a function of the means of `rows` rows."""
        if self.count < FEWEST_ROWS:
            return np.nan
        with np.errstate(all="ignore"):
            return np.sqrt(max(gradient @ self.products @ gradient, 0) / (self.count - 1) / rows)

    def error_of_ratio(self, above: int, below: int | None, rows: float) -> float:
        """The standard error of one mean over another, or of that mean alone."""
        gradient = np.eye(len(self.mean))[above]
        if below is not None:
            with np.errstate(all="ignore"):
                gradient[below] = -self.mean[above] / self.mean[below]
                gradient /= self.mean[below]
        return self.standard_error(gradient, rows)


def around(value: float | None, error: float, scale: Literal["log", "logit"]) -> Interval | None:
    """Returns a normal interval on the log scale for a positive value, or logit for a share."""
    if value is None or not 0 < value < (1 if scale == "logit" else np.inf) or not error > 0:
        return None
    with np.errstate(all="ignore"):
        if scale == "log":
            ends = value * np.exp(np.array([-Z, Z]) * error / value)
        else:
            width = np.array([-Z, Z]) * error / (value * (1 - value))
            ends = special.expit(special.logit(value) + width)
    return ends.tolist() if np.isfinite(ends).all() else None


def normal(value: float, error: float) -> Interval | None:
    return [value - Z * error, value + Z * error] if np.isfinite([value, error]).all() else None


def of_share(hits: float, trials: float) -> Interval | None:
    """Wilson's interval, which holds for few trials and for a share of 0 or 1 too."""
    if not trials:
        return None
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * (hits * (trials - hits) / trials + Z**2 / 4) ** 0.5 / (trials + Z**2)
    return np.clip([centre - half, centre + half], 0, 1).tolist()


def of_f1(hits: float, mistakes: float) -> Interval | None:
    """Returns an interval for F1 = 2 s / (1 + s), from Wilson's for s = tp / (tp + fp + fn)."""
    shares = of_share(hits, hits + mistakes)
    return shares and [2 * share / (1 + share) for share in shares]


def resampled(counts: np.ndarray, rows: float) -> Iterator[np.ndarray]:
    """Bootstrap samples of the cells of a table, one in each row. They are always the same.

    They come a tenth at a time, since a table of many classes has very many cells.
    """
    rng, shares = np.random.default_rng(0), counts / counts.sum()
    return (rng.multinomial(round(rows), shares, _RESAMPLES // 10) for _ in range(10))


def of_resamples(values: np.ndarray) -> Interval:
    return np.quantile(values, [0.025, 0.975]).tolist()


def defined(intervals: Mapping[str, Interval | None]) -> dict[str, Interval]:
    return {name: interval for name, interval in intervals.items() if interval}


def inflation_of(errors: np.ndarray) -> float:
    """How many consecutive rows are worth one independent row, by the method of batch means."""
    size = int(np.sqrt(len(errors)))
    if len(errors) < FEWEST_ROWS or not 0 < errors.var() < np.inf:
        return 1.0
    means = errors[: len(errors) // size * size].reshape(-1, size).mean(axis=1)
    return max(1.0, float(size * means.var(ddof=1) / errors.var(ddof=1)))
