"""FedProx's heuristic for mu (Li et al., 2020, section 5.3.2).

mu rises by 0.1 whenever the loss rises, and falls by 0.1, down to 0, after five falls in a row. The
loss here is the round's training loss.
"""

from __future__ import annotations

import numpy as np

from fedtrain.bridge import tf

INITIAL_TREND = np.array([np.nan, 0], np.float32)  # the last loss, and how often it has fallen


def adapted(mu: tf.Tensor, trend: tf.Tensor, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    falls = tf.where(loss < trend[0], trend[1] + 1, 0.0)
    change = tf.where(loss > trend[0], 0.1, tf.where(falls >= 5, -0.1, 0.0))
    return tf.maximum(mu + change, 0.0), tf.stack([loss, falls % 5])
