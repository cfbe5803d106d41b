"""Hides counts of few patients in what a run across sites stores and shows.

A table with a count from 1 to k - 1 is rounded as a whole, since the other cells and the margins
would give that count away. With k = 1, which a simulation has, nothing changes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def are_small(counts: ArrayLike, min_count: int) -> np.ndarray:
    return (np.asarray(counts) > 0) & (np.asarray(counts) < min_count)


def blurred(counts: ArrayLike, min_count: int) -> np.ndarray:
    """Returns the counts to compute with: multiples of k, and k / 2 for every small one."""
    if min_count == 1:
        return np.asarray(counts)
    rounded = min_count * np.round(np.asarray(counts) / min_count)
    return np.where(are_small(counts, min_count), min_count / 2, rounded)


def shown(counts: ArrayLike, min_count: int) -> list[int | None]:
    """Returns the counts to store: multiples of k, and None for every small one."""
    rounded = blurred(counts, min_count).astype(np.int64).astype(object)
    return np.where(are_small(counts, min_count), np.array(None), rounded).tolist()
