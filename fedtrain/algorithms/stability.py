"""The stability guard, which keeps a loss with unbounded gradients from diverging.

    gradient *= min(1, 1 / (2 * learning rate * m))

m is the batch's weighted mean squared row norm, and 2 m bounds the curvature of a linear model's
squared error. So a step of SGD never passes the batch's minimum. Clipping would keep training
stable too, but it mutes the surprising rows. This factor does not depend on the labels.

Where the factor is below 1 it cancels the learning rate. That is why `data/defaults.py` turns the
guard on only where the user gave no rate.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.data.schema import Schema

if TYPE_CHECKING:
    from fedtrain.bridge import tf

    Values: TypeAlias = np.ndarray | tf.Tensor


def squared_norms(x: tf.Tensor) -> tf.Tensor:
    """Returns the squared norm of each row of a batch."""
    from fedtrain.bridge import tf

    return tf.reduce_sum(x * x, axis=list(range(1, x.shape.rank)))


def curvatures(schema: Schema, norms: Values, targets: Values) -> Values:
    """Returns each row's part in m, given its squared norm and its training targets."""
    if schema.window and schema.window.is_relative:  # The model standardises each window's labels.
        return norms + schema.window.length * schema.task.num_outputs
    return norms * targets[:, -1] if schema.mean_weight else norms


def factor(mean_squared_norm: tf.Tensor, learning_rate: tf.Tensor | float) -> tf.Tensor:
    from fedtrain.bridge import tf

    return 1 / tf.maximum(2 * learning_rate * mean_squared_norm, 1.0)


def record(mean_squared_norms: ArrayLike, rates: ArrayLike) -> dict[str, float]:
    """Returns the mean guard factor and the mean effective learning rate of some steps.

    Args:
      mean_squared_norms: m for each step's batch.
      rates: the learning rate of each step before the guard, or one for all.
    """
    rates = np.asarray(rates, float)
    factors = 1 / np.maximum(2 * rates * np.asarray(mean_squared_norms), 1.0)
    return {"guard_factor": float(factors.mean()), "learning_rate": float(np.mean(rates * factors))}


def squared_norms_of_rows(schema: Schema, stored: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the squared norm of the model's input for each of `rows` of the stored data."""
    from fedtrain.bridge import tf
    from fedtrain.data.tables.encoding import expand

    size = schema.batch_rows
    parts = (schema.take(stored, rows[start : start + size]) for start in range(0, len(rows), size))
    return np.concatenate([squared_norms(expand(schema, tf.constant(part))) for part in parts])


def stable_rate(curvature: float, failed_rate: float) -> float:
    """Returns a round learning rate to advise in place of one that has diverged.

    SGD on a quadratic loss is stable at any rate below 2 / curvature, so 1 / curvature is safe.
    If the rate that failed was that small already, the model's own layers add to the curvature.
    """
    rate = 1 / curvature if failed_rate * curvature > 2 else failed_rate / 10
    unit = 10 ** math.floor(math.log10(rate))
    return float(f"{math.floor(rate / unit + 1e-9) * unit:.0e}")
