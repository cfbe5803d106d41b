"""FedProx (Li et al., "Federated Optimization in Heterogeneous Networks", 2020).

Its proximal term and its heuristic for mu go with any algorithm.
"""

from __future__ import annotations

import numpy as np

from fedtrain.bridge import Weights, tf

# The trend is the last loss, and how many times in a row it has fallen.
INITIAL_TREND = np.array([np.nan, 0], np.float32)


def with_proximal_term(
    gradients: Weights, weights: Weights, global_weights: Weights, mu: tf.Tensor
) -> Weights:
    """Returns the gradient of F(w) + mu / 2 * |w - w_global|^2, given that of F."""
    return tuple(g + mu * (w - start) for g, w, start in zip(gradients, weights, global_weights))


def adapted_mu(mu: tf.Tensor, trend: tf.Tensor, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the next mu and trend from the round's training loss (section 5.3.2 of the paper).

    mu rises by 0.1 whenever the loss rises, and falls by 0.1, down to 0, after five falls in a row.
    """
    falls = tf.where(loss < trend[0], trend[1] + 1, 0.0)
    change = tf.where(loss > trend[0], 0.1, tf.where(falls >= 5, -0.1, 0.0))
    return tf.maximum(mu + change, 0.0), tf.stack([loss, falls % 5])
