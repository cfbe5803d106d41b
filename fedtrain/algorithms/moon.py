"""MOON (Li, He and Song, "Model-Contrastive Federated Learning", 2021)."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Batch, Client, Report, ReportingClient
from fedtrain.bridge import Weights, tf


class Moon(Algorithm):
    """Draws a hidden `layer` towards the global model's, and away from the client's last model's.

        penalty = -strength * log softmax([cos(z, z_global), cos(z, z_last)] / temperature)[0]

    `strength` is the paper's mu. A client's first last model is the run's first one.
    """

    def __init__(
        self, strength: float = 1.0, temperature: float = 0.5, layer: str = "penultimate"
    ) -> None:
        if not (strength >= 0 and temperature > 0):
            raise ValueError("strength must be 0 or more, and temperature above 0.")
        self.strength, self.temperature, self.layer = float(strength), float(temperature), layer

    def init_client(self, weights: Weights) -> Weights:
        return weights

    def penalty(self, batch: Batch, weights: Weights, client: Client) -> tf.Tensor:
        def direction(of: Weights) -> tf.Tensor:
            z = batch.call(of, layer=self.layer)
            return tf.math.l2_normalize(tf.reshape(z, [tf.shape(z)[0], -1]), axis=1)

        away = direction(client.state) - direction(client.global_weights)
        margin = tf.reduce_sum(direction(weights) * away, axis=1) / self.temperature
        return self.strength * tf.reduce_mean(tf.math.softplus(margin))

    def report(self, update: Weights, client: ReportingClient) -> Report:
        return Report(update, state=[w + u for w, u in zip(client.global_weights, update)])
