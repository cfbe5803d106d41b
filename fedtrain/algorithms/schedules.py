"""Learning-rate schedules, in NumPy for rounds and in TensorFlow for steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedtrain.config import Config

# From the progress t (0 to 1) and the final share f, to the share of --learning_rate.
_SHARES = {
    "cosine": lambda t, f, ops: f + (1 - f) * (1 + ops.cos(math.pi * t)) / 2,
    "linear": lambda t, f, ops: 1 - (1 - f) * t,
    "exponential": lambda t, f, ops: f**t,
}


def learning_rate(config: Config, done: Any, ops: Any = np) -> Any:
    """The rate after `done` rounds or steps. Past the horizon it stays at its final value."""
    if config.schedule == "constant":
        return config.learning_rate
    progress = ops.minimum(done / config.horizon, 1.0)
    return config.learning_rate * _SHARES[config.schedule](progress, config.final_rate_share, ops)
