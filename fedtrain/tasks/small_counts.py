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


def first_bins(counts: np.ndarray, min_count: int, allows_none: bool = True) -> np.ndarray:
    """Merges neighbouring bins until none has a small count. Returns where each merged one starts.

    Args:
      counts: those of each bin, or a row of them for each of several groups.
      min_count: the fewest in a merged bin.
      allows_none: whether a group may be absent from a merged bin.
    """
    counts = np.atleast_2d(counts)

    def are_enough(held: np.ndarray) -> bool:
        return bool(held.any() and ((held >= min_count) | (allows_none & (held == 0))).all())

    starts, held, left = [0], np.zeros(len(counts), int), counts.sum(axis=1)
    for place in np.flatnonzero(counts.any(axis=0)):
        if are_enough(held) and are_enough(left):
            starts.append(place)
            held = 0 * held
        held, left = held + counts[:, place], left - counts[:, place]
    return np.array(starts)


def to_withhold(rows: np.ndarray, subjects: np.ndarray, min_count: int) -> np.ndarray:
    """Marks the counts to withhold, of some whose total is known.

    Those are the small ones, and as many of the next smallest as keep them from being worked out.
    """
    is_withheld = (rows > 0) & (subjects < min_count)
    for place in np.argsort(subjects, kind="stable"):
        is_safe = is_withheld.sum() > 1 and subjects[is_withheld].sum() >= min_count
        if is_safe or not is_withheld.any():
            break
        is_withheld[place] |= rows[place] > 0
    return is_withheld
