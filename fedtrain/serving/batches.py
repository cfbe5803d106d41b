"""Runs a model over many rows, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.data import spill
from fedtrain.data.schema import Schema


def in_batches(
    function: Callable[[np.ndarray], ArrayLike],
    rows: np.ndarray,
    schema: Schema,
    shape: tuple[int, ...] | None = None,
    size: int | None = None,
) -> np.ndarray:
    """Joins the outputs that `function` gives for slices of `rows`. A row's have `shape`."""
    size = size or schema.batch_rows
    parts = (
        np.asarray(function(rows[start : start + size]), np.float32)
        for start in range(0, len(rows), size)
    )
    shape = (len(rows), *(shape or schema.task.output_shape))
    return spill.gathered(parts, shape, np.float32)
