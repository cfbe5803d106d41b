"""SCAFFOLD (Karimireddy et al., 2020), with option II for the clients' control variates."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Client, Report, ReportingClient, Server
from fedtrain.bridge import Weights, tf


class Scaffold(Algorithm):
    """Corrects each client's drift by the server's control variate c and the client's own c_i.

        gradient += c - c_i
        c_i += -c - update / (steps * learning rate)

    c stays the mean of all the c_i, with the weights of the mean of the updates.
    """

    def init_server(self, weights: Weights) -> Weights:
        return tuple(tf.zeros_like(w) for w in weights)

    init_client = init_server

    def gradients(self, gradients: Weights, weights: Weights, client: Client) -> Weights:
        return tuple(g + (c - own) for g, c, own in zip(gradients, client.shared, client.state))

    def report(self, update: Weights, client: ReportingClient) -> Report:
        length = client.steps * client.learning_rate
        change = [-c - u / length for c, u in zip(client.shared, update)]
        state = [own + d for own, d in zip(client.state, change)]
        return Report(update, state=state, extra=change)

    def advance(self, update: Weights, server: Server) -> tuple[Weights, Weights]:
        return update, tuple(c + server.share * d for c, d in zip(server.shared, server.extra))

    def client_optimizers(self, proximal: bool) -> tuple[str, ...]:
        return ("sgd",)
