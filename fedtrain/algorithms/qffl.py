"""q-FFL, solved by q-FedAvg (Li et al., "Fair Resource Allocation in Federated Learning", 2020)."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Nest, Report, ReportingClient, Server
from fedtrain.bridge import Weights, tf

_LEAST_LOSS = 1e-10  # The power q - 1 of a loss of zero could be infinite.


class QFFL(Algorithm):
    """Minimises the sum of p_i F_i^(q + 1) / (q + 1), so clients with a high loss count for more.

    With F_i a client's loss at the global weights and L = 1 / learning rate:

        delta_i = F_i^q L update_i
        h_i = q F_i^(q - 1) |L update_i|^2 + L F_i^q
        update = (sum of p_i delta_i) / (sum of p_i h_i)

    q = 0 is FedAvg.
    """

    def __init__(self, q: float = 1.0) -> None:
        if not q >= 0:
            raise ValueError(f"q must be 0 or more, not {q}.")
        self.q = float(q)

    def report(self, update: Weights, client: ReportingClient) -> Report:
        q, loss = self.q, tf.maximum(client.initial_loss, _LEAST_LOSS)
        lipschitz = 1 / client.learning_rate
        squared_norm = lipschitz**2 * tf.add_n([tf.reduce_sum(u * u) for u in update])
        curvature = q * loss ** (q - 1) * squared_norm + lipschitz * loss**q
        return Report([loss**q * lipschitz * u for u in update], extra=curvature)

    def advance(self, update: Weights, server: Server) -> tuple[Weights, Nest]:
        return tuple(tf.math.divide_no_nan(u, server.extra) for u in update), server.shared
