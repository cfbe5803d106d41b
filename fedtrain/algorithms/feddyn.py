"""FedDyn (Acar et al., "Federated Learning Based on Dynamic Regularization", 2021)."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Client, Report, ReportingClient, Server
from fedtrain.bridge import Weights, tf


class FedDyn(Algorithm):
    """Moves each client's objective so that its minimum comes to be the global one.

    A client keeps g_i, the gradient of its loss at its last solution, and the server keeps their
    weighted mean h over all clients.

        client:  minimises F_i(w) - <g_i, w> + alpha / 2 * |w - w_global|^2
                 g_i -= alpha * update_i
        server:  h -= alpha * share * update
                 w_global += update - h / alpha
    """

    def __init__(self, alpha: float = 0.01) -> None:
        if not alpha > 0:
            raise ValueError(f"alpha must be above 0, not {alpha}.")
        self.alpha = float(alpha)

    def init_server(self, weights: Weights) -> Weights:
        return tuple(tf.zeros_like(w) for w in weights)

    init_client = init_server

    def gradients(self, gradients: Weights, weights: Weights, client: Client) -> Weights:
        parts = zip(gradients, client.state, weights, client.global_weights)
        return tuple(g - own + self.alpha * (w - start) for g, own, w, start in parts)

    def report(self, update: Weights, client: ReportingClient) -> Report:
        return Report(update, state=[own - self.alpha * u for own, u in zip(client.state, update)])

    def advance(self, update: Weights, server: Server) -> tuple[Weights, Weights]:
        shared = tuple(h - self.alpha * server.share * u for h, u in zip(server.shared, update))
        return tuple(u - h / self.alpha for u, h in zip(update, shared)), shared
