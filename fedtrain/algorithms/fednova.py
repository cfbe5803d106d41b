"""FedNova (Wang et al., "Tackling the Objective Inconsistency Problem", 2020)."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Client, Nest, Report, ReportingClient, Server
from fedtrain.bridge import Weights, tf


class FedNova(Algorithm):
    """Keeps a client that takes more steps from counting for more.

        update = (sum of p_i a_i) * (sum of p_i update_i / a_i)

    p_i is a client's share of the round's weight, and a_i is its effective number of steps.
    """

    def report(self, update: Weights, client: ReportingClient) -> Report:
        steps = effective_steps(client)
        return Report([u / steps for u in update], extra=steps)

    def advance(self, update: Weights, server: Server) -> tuple[Weights, Nest]:
        return tuple(server.extra * u for u in update), server.shared

    def client_optimizers(self, proximal: bool) -> tuple[str, ...]:
        return ("sgd",) if proximal else ("sgd", "momentum")


def effective_steps(client: Client) -> tf.Tensor:
    """Returns the sum of the coefficients with which a client's gradients enter its update."""
    # In single precision the differences below would lose most of their digits.
    steps, momentum, shrinkage = (
        tf.cast(value, tf.float64)
        for value in (client.steps, client.momentum, client.learning_rate * client.mu)
    )
    with_momentum = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
    with_proximal_term = tf.math.divide_no_nan(1 - (1 - shrinkage) ** steps, shrinkage)
    return tf.cast(tf.where(shrinkage > 0, with_proximal_term, with_momentum), tf.float32)
