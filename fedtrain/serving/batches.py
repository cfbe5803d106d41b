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
    """Calls `function` on batches of `rows`, and joins its float32 outputs.

    Args:
      function: takes some row numbers, and returns an output for each.
      rows: all the row numbers.
      schema: gives the defaults of the last two arguments.
      shape: the shape of one row's output.
      size: the number of rows in a batch.
    """
    size = size or schema.batch_rows
    parts = (
        np.asarray(function(rows[start : start + size]), np.float32)
        for start in range(0, len(rows), size)
    )
    shape = (len(rows), *(shape or schema.task.output_shape))
    return spill.gathered(parts, shape, np.float32)
