"""FedNova (Wang et al., "Tackling the Objective Inconsistency Problem", 2020).

    update = (sum of p_i a_i) * (sum of p_i update_i / a_i)

p_i is a client's share, and its effort a_i is the sum of the coefficients with which its gradients
enter its update. So a client that takes more steps does not thereby count for more.
"""

from __future__ import annotations

from fedtrain.algorithms.optimizers import MOMENTUM
from fedtrain.bridge import tf
from fedtrain.config import Config


def effort(config: Config, steps: tf.Tensor, rate: tf.Tensor, mu: tf.Tensor) -> tf.Tensor:
    if not config.fednova:
        return tf.constant(1.0)
    steps = tf.cast(steps, tf.float64)
    if config.optimizer == "momentum":
        total = (steps - MOMENTUM * (1 - MOMENTUM**steps) / (1 - MOMENTUM)) / (1 - MOMENTUM)
    else:
        pull = tf.cast(rate * mu, tf.float64)
        total = tf.where(pull > 0, tf.math.divide_no_nan(1 - (1 - pull) ** steps, pull), steps)
    return tf.cast(total, tf.float32)
