"""Ditto (Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", 2021)."""

from __future__ import annotations

from fedtrain.algorithms.base import Algorithm, Client, Nest, SteppingClient
from fedtrain.bridge import Weights, tf


class Ditto(Algorithm):
    """Trains the global model as FedAvg does, and on the same batches a personal model v_i.

        v_i -= learning rate * (gradient(v_i) + strength * (v_i - w_global))

    `strength` is the paper's lambda. Until a client's first round, v_i is the global model.
    """

    def __init__(self, strength: float = 0.1) -> None:
        if not strength >= 0:
            raise ValueError(f"strength must be 0 or more, not {strength}.")
        self.strength = float(strength)

    def init_client(self, weights: Weights) -> Nest:
        return False, weights

    def personal(self, client: Client) -> Weights:
        has_trained, own = client.state
        return tuple(tf.where(has_trained, v, w) for v, w in zip(own, client.global_weights))

    def step_state(self, weights: Weights, client: SteppingClient) -> Nest:
        own, rate = self.personal(client), client.learning_rate
        parts = zip(own, client.batch.step_gradients(own), client.global_weights)
        return True, [v - rate * (g + self.strength * (v - w)) for v, g, w in parts]

    def client_optimizers(self, proximal: bool) -> tuple[str, ...]:
        return ("sgd",)
