"""Figures about a round that training itself does not need."""

from __future__ import annotations

import numpy as np

from fedtrain.algorithms.optimizers import Tensors
from fedtrain.backends.federated.federation import Federation
from fedtrain.backends.federated.plans import Round
from fedtrain.bridge import tf
from fedtrain.data.tables.encoding import expand
from fedtrain.tasks.metrics import finite

COMPRESSED_ABOVE = 256  # values in a tensor; smaller ones, such as biases, travel whole


def traffic(federation: Federation, plan: Round) -> dict[str, int | None]:
    """The payload that real clients would exchange with the server, without protocol overhead."""
    config, network = federation.config, federation.network
    sizes = [variable.shape.num_elements() for variable in network.variables]
    down = up = 4 * (sum(sizes) + config.scaffold * sum(sizes[: network.num_trainable]))
    if config.tff_aggregator == "compression":
        up = sum(size if size > COMPRESSED_ABOVE else 4 * size for size in sizes)
    is_known = config.tff_aggregator in (None, "compression", "secure_sum")
    return {
        "bytes_down": down * plan.sampled,
        "bytes_up": up * len(plan.work) if is_known else None,
    }


class Diagnostics:
    """The FedProx paper's two curves, for the global model over all clients.

    With p_k a client's share of the examples, the loss is f = sum of p_k F_k, and the dissimilarity
    is the sum of p_k |grad F_k - grad f|^2.
    """

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        if federation.config.track_dissimilarity:
            block = federation.client.specs[1]
            self._gradient = tf.function(self._summed_gradient).get_concrete_function(
                block.x, block.y
            )

    def of(self, weights: Tensors) -> dict[str, float | None]:
        federation, figures = self._federation, {}
        if federation.config.track_global_loss:
            figures["loss"] = federation.evaluate(weights, federation.clients.rows)["loss"]
        if federation.config.track_dissimilarity:
            federation.network.set_weights(weights)
            figures["dissimilarity"] = finite(self._dissimilarity())
        return figures

    def _dissimilarity(self) -> float:
        federation = self._federation
        clients, data, size = federation.clients, federation.data, federation.schema.batch_rows
        mean, mean_square = 0.0, 0.0
        for client, share in enumerate(clients.sizes / len(clients.rows)):
            batches = np.split(clients[client], range(size, len(clients[client]), size))
            total = sum(self._gradient(data.x[rows], data.y[rows]).numpy() for rows in batches)
            gradient = np.asarray(total, np.float64) / len(clients[client])
            mean, mean_square = mean + share * gradient, mean_square + share * gradient @ gradient
        return max(0.0, mean_square - np.dot(mean, mean))

    def _summed_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        model = self._federation.network.model
        with tf.GradientTape() as tape:
            logits = model(expand(self._federation.schema, x), training=False)
            losses, _ = self._federation.schema.task.loss(y, logits)
        gradients = tape.gradient(losses, model.trainable_weights)
        return tf.concat([tf.reshape(g, [-1]) for g in gradients if g is not None], axis=0)
