"""Learning-rate schedules, in NumPy for rounds and in TensorFlow for steps."""

from __future__ import annotations

import dataclasses
import math
import types
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fedtrain.bridge import tf

# From the progress t (0 to 1) and the final share f, to the share of --learning_rate.
_SHARES = {
    "cosine": lambda t, f, ops: f + (1 - f) * (1 + ops.cos(math.pi * t)) / 2,
    "linear": lambda t, f, ops: 1 - (1 - f) * t,
    "exponential": lambda t, f, ops: f**t,
}


@dataclasses.dataclass(frozen=True)
class Schedule:
    learning_rate: float
    schedule: str
    horizon: int
    final_rate_share: float

    def rate(self, done: int | tf.Tensor, ops: types.ModuleType = np) -> float | tf.Tensor:
        """Returns the rate after `done` rounds or steps. Past the horizon it no longer changes."""
        if self.schedule == "constant":
            return self.learning_rate
        progress = ops.minimum(done / self.horizon, 1.0)
        return self.learning_rate * _SHARES[self.schedule](progress, self.final_rate_share, ops)
