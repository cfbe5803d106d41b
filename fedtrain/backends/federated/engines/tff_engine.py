"""The `tff` engine: a TFF LearningProcess around the shared client and server updates."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

from fedtrain.backends.federated import plans
from fedtrain.backends.federated.engines import tff_aggregators
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.backends.federated.engines.tff_worker import tff_runtime
from fedtrain.backends.federated.federation import Federation
from fedtrain.backends.federated.server import ServerState
from fedtrain.system import kernels
from fedtrain.tasks.metrics import Metrics


def build_learning_process(federation: Federation) -> Any:
    """`next(state, blocks)` broadcasts, trains each block at its TFF client, sums and updates.

    TFF's `build_weighted_fed_prox` is no alternative: its proximal term has the wrong sign.
    """
    server, client = federation.server, federation.client
    initial, computation = server.initial_state(), tff.tensorflow.computation
    broadcast_type, block_type = map(tff.types.tensorflow_to_type, client.specs)
    train_block = computation(
        lambda broadcast, block: client.train_block(broadcast, block), broadcast_type, block_type
    )
    totals_type, setting = train_block.type_signature.result, federation.config.tff_aggregator
    aggregator = None if setting is None else tff_aggregators.create(setting, totals_type.update)

    @tff.federated_computation
    def initialize() -> Any:
        own = aggregator.initialize() if aggregator else tff.federated_value((), tff.SERVER)
        start = lambda own: tf.nest.map_structure(tf.constant, initial)._replace(aggregator=own)  # noqa: E731
        return tff.federated_map(computation(start, own.type_signature.member), own)

    state_type = initialize.type_signature.result.member
    to_clients = computation(lambda state: server.broadcast(state), state_type)

    @computation(state_type, totals_type, state_type.aggregator)
    def update(state: ServerState, totals: Any, own: Any) -> Any:
        state, metrics = server.update(state._replace(aggregator=own), totals)
        return state, collections.OrderedDict(metrics)

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER), tff.FederatedType(block_type, tff.CLIENTS)
    )
    def next_round(state: Any, blocks: Any) -> Any:
        broadcast = tff.federated_broadcast(tff.federated_map(to_clients, state))
        each = tff.federated_map(train_block, (broadcast, blocks))
        if aggregator:
            own, totals = tff_aggregators.aggregate(aggregator, state.aggregator, each)
        else:
            own, totals = state.aggregator, tff.federated_sum(each)
        state, metrics = tff.federated_map(update, (state, totals, own))
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    get_weights = computation(lambda state: state.weights, state_type)
    set_weights = computation(
        lambda state, weights: state._replace(weights=weights), state_type, state_type.weights
    )
    return tff.learning.templates.LearningProcess(initialize, next_round, get_weights, set_weights)


class TffEngine:
    """Holds the process and the worker that runs it. `fedtrain.learning_process` yields one."""

    def __init__(self, federation: Federation, process: Any) -> None:
        self._federation = federation
        self.process = process
        self._stack = contextlib.ExitStack()
        onednn = kernels.wants_onednn(federation.config.model, federation.schema.input_shape)
        self._stack.enter_context(tff_runtime(onednn))

    def client_data(self, round_number: int) -> list[plans.Block]:
        """The second argument of `process.next` for a round, counted from 1."""
        return self._blocks(self._federation.planner.plan(round_number))

    def evaluate(self, state: ServerState) -> Metrics:
        """The metrics of `state` on the validation split."""
        return self._federation.evaluate(state.weights, self._federation.data.validation)

    def initial_state(self) -> ServerState:
        return self.process.initialize()

    def run_round(
        self, state: ServerState, plan: plans.Round
    ) -> tuple[ServerState, dict[str, float]]:
        output = self.process.next(state, self._blocks(plan))
        return output.state, {name: float(value) for name, value in output.metrics.items()}

    def close(self) -> None:
        self._stack.close()

    def _blocks(self, plan: plans.Round) -> list[plans.Block]:
        if self._federation.config.tff_aggregator is not None:  # which must see each update
            return [self._federation.block(plan, lane) for lane in [[w] for w in plan.work] or [[]]]
        # One TFF client trains many of ours. Their number is padded to a constant, since TFF keeps
        # an executor, and its memory, for each number of clients that it has seen.
        count = min(kernels.cores(), self._federation.config.clients_per_round)
        lanes = plans.deal(plan.work, count)
        lanes += [[]] * (count - len(lanes))
        return [self._federation.block(plan, lane) for lane in lanes]
