"""The server's half of a round, written once for every engine."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from fedtrain.algorithms import base, fedprox
from fedtrain.algorithms.checked import BYTES_UP
from fedtrain.algorithms.optimizers import ServerOptimizerSettings, server_optimizer
from fedtrain.algorithms.privacy import Privacy
from fedtrain.backends.federated.client import Setup
from fedtrain.backends.federated.messages import Broadcast, Totals
from fedtrain.bridge import Weights, graphs, tf
from fedtrain.bridge.randomness import stateless_seed
from fedtrain.bridge.rebinding import call_on

_SERVER = -1  # In a seed, this stands in place of a client's number.


@dataclasses.dataclass(frozen=True)
class ServerSettings:
    proximal: bool
    proximal_strength: float
    adaptive_mu: bool
    optimizer: ServerOptimizerSettings


class ServerState(NamedTuple):
    """All that one round hands to the next. Its fields are public, and are stored by name.

    Attributes:
      weights: the global weights. Those of --local_layers stay at their first values.
      slots: the state of the server's optimiser.
      round: how many rounds are done.
      trend: the last loss and how many times in a row it has fallen, for adaptive mu.
      aggregator: a TFF aggregator's own state.
      shared: what the algorithm shares with every client, flattened.
    """

    weights: Weights
    slots: Weights
    round: tf.Tensor
    mu: tf.Tensor
    trend: tf.Tensor
    aggregator: object = ()
    shared: Weights = ()


class Server:
    """Averages the clients' updates, and applies the server's optimiser."""

    def __init__(
        self,
        settings: ServerSettings,
        setup: Setup,
        totals_spec: Totals,
        total_weight: float,
        privacy: Privacy | None,
    ) -> None:
        """Traces the update. `total_weight` is the sum of all clients' weights, by --weighting."""
        self._settings = settings
        self._setup = setup
        self._total_weight = total_weight
        self._privacy = privacy
        self._optimizer = server_optimizer(settings.optimizer)
        weights = setup.network.get_weights()
        self.initial_state = ServerState(
            weights,
            tuple(map(np.asarray, self._optimizer.init(setup.variables.shared.of(weights)))),
            np.int32(0),
            np.float32(settings.proximal_strength if settings.proximal else 0.0),
            fedprox.INITIAL_TREND,
            shared=setup.algorithm.initial_shared,
        )
        self.state_spec = tf.nest.map_structure(
            lambda array: tf.TensorSpec(array.shape, array.dtype), self.initial_state
        )
        # Tracing this in the engine's own graph would make an algorithm's == compare identities.
        self._traced_update = graphs.trace(self._update, self.state_spec, totals_spec)

    @staticmethod
    def broadcast(state: ServerState) -> Broadcast:
        return Broadcast(tuple(state.weights), state.mu, tuple(state.shared))

    def update(
        self, state: ServerState, totals: Totals
    ) -> tuple[ServerState, dict[str, tf.Tensor]]:
        """Returns the state after a round, and its metrics. It may be called in any graph."""
        arguments = (state._replace(aggregator=()), totals)
        new_state, metrics = call_on(self._traced_update, arguments, [], [])
        return new_state._replace(aggregator=state.aggregator), metrics

    def _update(
        self, state: ServerState, totals: Totals
    ) -> tuple[ServerState, dict[str, tf.Tensor]]:
        state = state._replace(round=state.round + 1)
        metrics = {
            "loss": totals.loss / totals.examples,
            "examples": totals.examples,
            "diverged": totals.diverged,
            "mu": state.mu,
        }
        for index, name in enumerate(self._setup.properties.logs):
            total, count = (part[index] for part in totals.logs)
            metrics[f"log_{index}"] = total if name == BYTES_UP else total / count
        if self._privacy:  # An empty round applies its noise too: that it was empty is a secret.
            return self._advanced(state, totals), metrics
        new_state = tf.cond(totals.weight > 0, lambda: self._advanced(state, totals), lambda: state)
        return new_state, metrics

    def _advanced(self, state: ServerState, totals: Totals) -> ServerState:
        """Moves the weights by the weighted mean of the updates (McMahan et al., 2017)."""
        settings, variables, weights = self._settings, self._setup.variables, state.weights
        count, loss = len(variables.shared), totals.loss / totals.examples
        if self._privacy:  # Nothing but what was noised may change, so the statistics stay.
            update = self._privacy.mean(totals.update[:count])
        else:
            mean = tuple(total / totals.weight for total in totals.update)
            update = mean[:count]
            # BatchNorm's statistics skip the optimiser, which could make a variance negative.
            moved = tuple(w + u for w, u in zip(variables.statistics.of(weights), mean[count:]))
            weights = variables.statistics.replaced(weights, moved)

        server = base.Server(
            weights=variables.shared.of(weights),
            shared=state.shared,
            round=tf.cast(state.round, tf.float32),
            seed=stateless_seed(self._setup.settings.seed, (state.round, _SERVER, 0)),
            loss=loss,
            mu=state.mu,
            extra=tuple(total / totals.weight for total in totals.extra),
            share=totals.sampled_weight / self._total_weight,
        )
        update, shared = self._setup.algorithm.advance(update, server)
        gradients, rate = tuple(-u for u in update), settings.optimizer.server_learning_rate
        trained, slots = self._optimizer.apply(
            server.weights, gradients, state.slots, rate, state.round
        )
        # The server's optimiser, or the noise, may step outside what the layers' constraints allow.
        allowed = self._setup.network.constrained(variables.shared.replaced(weights, trained))
        weights = variables.shared.replaced(weights, variables.shared.of(allowed))

        mu, trend = state.mu, state.trend
        if settings.adaptive_mu:
            mu, trend = fedprox.adapted_mu(mu, trend, loss)
        return state._replace(weights=weights, slots=slots, mu=mu, trend=trend, shared=shared)
