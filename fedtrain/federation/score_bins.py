"""Finds bins of scores that are fine enough for AUC, but each hold at least k subjects in total.

It starts from tenths, and cuts a bin only as much finer as it is crowded. So the counts locate a
score that stands alone to no better than a tenth.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fedtrain.tasks import small_counts
from fedtrain.tasks.rankings import Bins

_FIRST_BINS, _MOST_PIECES, _MOST_REFINEMENTS = 10, 64, 4
_TIED_PAIRS = 5e-4  # Once so few of all pairs share a crowded bin, AUC is within about 1e-3.


def find(
    count: Callable[[Bins], np.ndarray], columns: int, thresholds: tuple[float, ...], min_count: int
) -> Bins:
    """Returns the bins for each column of scores.

    Args:
      count: asks for the total number of subjects in each of some bins.
      columns: how many columns of scores there are.
      thresholds: those of the first columns. Each becomes an edge if both its sides allow that,
        since the confusion matrix would otherwise show the classes within part of a bin.
      min_count: the fewest subjects in a bin.
    """
    cuts = _cuts(thresholds, columns)
    bins = tuple(np.union1d(np.arange(_FIRST_BINS) / _FIRST_BINS, [cut]) for cut in cuts)
    for refinement in range(_MOST_REFINEMENTS + 1):
        counts = np.split(count(bins), np.cumsum([len(edges) for edges in bins])[:-1])
        finer = tuple(_refined(edges, each, min_count) for edges, each in zip(bins, counts))
        if refinement == _MOST_REFINEMENTS or sum(map(len, finer)) == sum(map(len, bins)):
            break
        bins = finer
    return tuple(_merged(*column, min_count) for column in zip(bins, counts, cuts))


def common(bins: Bins, counts: np.ndarray, thresholds: tuple[float, ...], min_count: int) -> Bins:
    """Merges bins for several groups of rows at once. `counts` has a row for each group.

    With bins of its own for each, the groups' results and the total could differ by single rows.
    """
    by_column = np.split(counts, np.cumsum([len(edges) for edges in bins])[:-1], axis=1)
    cuts = _cuts(thresholds, len(bins))
    return tuple(_merged(*column, min_count) for column in zip(bins, by_column, cuts))


def _cuts(thresholds: tuple[float, ...], columns: int) -> list[float]:
    return [*thresholds, *[0.0] * (columns - len(thresholds))]


def _refined(edges: np.ndarray, counts: np.ndarray, min_count: int) -> np.ndarray:
    total = counts.sum(dtype=float)
    is_crowded = counts >= max(2 * min_count, _TIED_PAIRS * total)
    if counts[is_crowded] @ (counts[is_crowded] - 1.0) <= _TIED_PAIRS * total**2:
        return edges
    ends = np.append(edges[1:], 1)[is_crowded]
    pieces = np.minimum(4 * counts[is_crowded] // min_count, _MOST_PIECES)
    finer = (np.linspace(*each, endpoint=False) for each in zip(edges[is_crowded], ends, pieces))
    return np.union1d(edges, np.concatenate(list(finer)))


def _merged(edges: np.ndarray, counts: np.ndarray, cut: float, min_count: int) -> np.ndarray:
    """Returns fewer edges, so that every bin, including the last, holds `min_count` subjects."""
    counts, sides = np.atleast_2d(counts), [edges < cut, edges >= cut]
    totals = np.array([counts[:, side].sum(axis=1) for side in sides])
    if small_counts.are_small(totals, min_count).any() or not totals.any(axis=1).all():
        sides = [np.ones(len(edges), bool)]
    kept = (edges[side][small_counts.first_bins(counts[:, side], min_count)] for side in sides)
    return np.concatenate(list(kept))
