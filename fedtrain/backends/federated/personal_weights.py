"""Runs an algorithm's `personal`, which gives the weights with which a client is tested."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.algorithms.properties import PASSES_OVER_ROWS, specs_of
from fedtrain.backends.federated.client import Assignment, LocalTraining
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.passes import ClientRows
from fedtrain.bridge import Arrays, Weights, tf
from fedtrain.bridge.graphs import InlineRunner
from fedtrain.runs.client_states import ClientStates
from fedtrain.system import kernels

if TYPE_CHECKING:
    from fedtrain.backends.federated.learner import Learner


class PersonalWeights:
    def __init__(self, learner: Learner) -> None:
        """Traces the method, so that a mistake in it shows before any training."""
        self._learner, self._client = learner, LocalTraining(learner.setup)
        setup, block = learner.setup, learner.blocks.block_spec
        self._needs_rows = bool(setup.properties.used("personal") & PASSES_OVER_ROWS)
        whole, real = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
        self._spec = Assignment(
            learner.blocks.broadcast_spec,
            round=whole,
            learning_rate=real,
            client=whole,
            weight=real,
            faulty=tf.TensorSpec([], tf.bool),
            steps=whole,
            size=whole,
            state=setup.properties.state,
            local_layers=specs_of(setup.variables.local.of(setup.network.variables)),
            rows=ClientRows(block.x, block.y, block.clients) if self._needs_rows else (),
        )
        self._graph = setup.network.pure(self._weights_of, self._spec)

    def _weights_of(self, assignment: Assignment) -> Weights:
        setup, weights = self._learner.setup, assignment.broadcast.weights
        assignment = self._client.with_initial_loss(assignment, "personal")
        own = setup.algorithm.personal(self._client.as_algorithm_sees(assignment, 0))
        return setup.network.constrained(setup.variables.shared.replaced(weights, own))

    @functools.cached_property
    def _run(self) -> Callable[[Assignment], Arrays]:
        return InlineRunner(kernels.cores(), optimize=False).compile(self._graph, self._spec)

    def of(
        self, number: int, broadcast: Broadcast, states: ClientStates, client: int, weights: Arrays
    ) -> Arrays:
        """Returns a client's weights after a round, given the global `weights` with its layers."""
        learner, planner, setup = self._learner, self._learner.planner, self._learner.setup
        rows: ClientRows | tuple[()] = ()
        if self._needs_rows:
            x, y = learner.examples(learner.clients[client])
            rows = ClientRows(x, y, np.arange(len(y)))
        state = states.read([client])[: len(setup.properties.state)]
        assignment = Assignment(
            broadcast._replace(weights=weights),
            round=number,
            learning_rate=planner.rate(number),
            client=client,
            weight=planner.weights[client],
            faulty=planner.faulty[client],
            steps=planner.steps_of(number, client, False)[0],
            size=planner.sizes[client],
            state=tuple(part[0] for part in state),
            local_layers=setup.variables.local.of(weights),
            rows=rows,
        )
        return self._run(assignment)
