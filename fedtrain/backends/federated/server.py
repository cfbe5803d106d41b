"""The server's half of a round, written once for every engine."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms import adaptive_mu
from fedtrain.algorithms.optimizers import server_optimizer
from fedtrain.algorithms.privacy import Privacy
from fedtrain.backends.federated.blocks import Totals
from fedtrain.backends.federated.client import Broadcast
from fedtrain.bridge import tf
from fedtrain.bridge.network import Network
from fedtrain.config import Config


class ServerState(NamedTuple):
    """All that one round hands to the next."""

    weights: Any
    slots: Any  # the server optimiser's
    round: Any  # how many are done
    mu: Any
    trend: Any  # of the loss, for adaptive mu
    aggregator: Any = ()  # a TFF aggregator's own


class Server:
    def __init__(self, config: Config, network: Network, privacy: Privacy | None) -> None:
        self._config = config
        self._network = network
        self._privacy = privacy
        self._optimizer = server_optimizer(config)

    def initial_state(self) -> ServerState:
        weights = self._network.get_weights()
        slots = self._optimizer.init(weights[: self._network.num_trainable])
        mu = self._config.proximal_strength if self._config.backend == "fedprox" else 0.0
        state = ServerState(weights, slots, np.int32(0), np.float32(mu), adaptive_mu.INITIAL_TREND)
        return tf.nest.map_structure(np.asarray, state)

    @staticmethod
    def broadcast(state: ServerState) -> Broadcast:
        return Broadcast(tuple(state.weights), state.mu)

    def update(
        self, state: ServerState, totals: Totals
    ) -> tuple[ServerState, dict[str, tf.Tensor]]:
        """FedAvg (McMahan et al., 2017): move by the weighted mean of the clients' updates."""
        config, n, loss = self._config, self._network.num_trainable, totals.loss / totals.examples
        weights, slots, number = tuple(state.weights), tuple(state.slots), state.round + 1

        def moved() -> tuple[Any, ...]:
            if self._privacy:  # nothing but what was noised may change
                mean, statistics = self._privacy.noised_mean(totals.update[:n], number), weights[n:]
            else:
                mean = [total / totals.weight for total in totals.update]
                # BatchNorm's statistics skip the optimiser, which could make a variance negative.
                statistics = tuple(w + u for w, u in zip(weights[n:], mean[n:], strict=True))
            scale = totals.effort / totals.weight if config.fednova else 1.0
            gradients, rate = tuple(-scale * u for u in mean[:n]), config.server_learning_rate
            trained, new_slots = self._optimizer.apply(weights[:n], gradients, slots, rate, number)
            control = (state.mu, state.trend)
            control = adaptive_mu.adapted(*control, loss) if config.adaptive_mu else control
            return ((*trained, *statistics), new_slots, *control)

        # Under privacy an empty round adds its noise too: that it was empty is a secret.
        unmoved = (weights, slots, state.mu, state.trend)
        new = moved() if self._privacy else tf.cond(totals.weight > 0, moved, lambda: unmoved)
        metrics = {
            "loss": loss,
            "examples": totals.examples,
            "diverged": totals.diverged,
            "mu": state.mu,
        }
        return ServerState(new[0], new[1], number, new[2], new[3], state.aggregator), metrics
