"""Measures calibration: whether a probability of 0.8 comes true eight times in ten."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedtrain.tasks.metrics import mean

BINS = 10


def binned(probabilities: np.ndarray, summed: Sequence[np.ndarray | None]) -> np.ndarray:
    """Returns for each tenth of probability its rows, their probabilities' sum and their hits.

    Args:
      probabilities: that of each row, or the mean of each group of rows.
      summed: those three figures for each row or group. None stands for ones.
    """
    places = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probabilities)
    return np.column_stack([np.bincount(places, values, BINS) for values in summed]).astype(float)


def expected_error(bins: np.ndarray) -> float | None:
    """The ECE: the mean distance between a bin's probability and its share of hits."""
    rows, expected, hits = np.moveaxis(bins, -1, 0)
    return mean(np.abs(expected - hits).sum(axis=1) / rows.sum(axis=1)) if rows.any() else None
