"""The `tff` engine: a TFF LearningProcess around the client's and the server's steps."""

from __future__ import annotations

import collections
import contextlib
import dataclasses

import numpy as np

from fedtrain.backends.federated import plans
from fedtrain.backends.federated.engines import tff_aggregators
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.backends.federated.engines.base import RoundResult
from fedtrain.backends.federated.engines.tff_worker import tff_runtime
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Totals
from fedtrain.backends.federated.server import ServerState
from fedtrain.system import kernels
from fedtrain.tasks.metrics import Metrics


@dataclasses.dataclass(frozen=True)
class TffSettings:
    tff_aggregator: object
    model: object
    seed: int
    cluster_timeout: float
    open_ports: bool


class Computations:
    """A round as TFF computations. Building them needs no worker.

    TFF's `build_weighted_fed_prox` is no alternative: its proximal term has the wrong sign.

    Attributes:
      process: `next(state, blocks)` broadcasts, trains each block at its TFF client, sums, and
        updates the server.
      train_clients, update_server: the two halves of `next`. A LearningProcess returns nothing from
        the clients, so a round that needs their states or their own updates calls these.
    """

    def __init__(self, learner: Learner, settings: TffSettings) -> None:
        self.settings = settings
        server, blocks = learner.server, learner.blocks
        computation, to_type = tff.tensorflow.computation, tff.types.tensorflow_to_type
        # The worker cannot draw secret noise, and `process.next` takes nothing but the blocks.
        self.blocks_carry_noise = bool(learner.privacy) and not blocks.has_outcomes
        noise_spec = blocks.totals_spec.update if self.blocks_carry_noise else ()
        block_type = to_type(blocks.block_spec._replace(noise=noise_spec))
        totals_type = to_type(blocks.totals_spec)
        aggregator = tff_aggregators.create(
            settings.tff_aggregator, totals_type.update, settings.seed
        )

        @tff.federated_computation
        def initialize() -> tff.Value:
            def first_state(own: object) -> ServerState:
                state = tf.nest.map_structure(tf.constant, server.initial_state)
                return state._replace(aggregator=own)

            own = aggregator.initialize()
            return tff.federated_map(computation(first_state, own.type_signature.member), own)

        state_type = initialize.type_signature.result.member
        round_types = (
            tff.FederatedType(state_type, tff.SERVER),
            tff.FederatedType(block_type, tff.CLIENTS),
        )
        to_clients = computation(lambda state: server.broadcast(state), state_type)

        @computation(to_type(blocks.broadcast_spec), block_type)
        def train_block(broadcast: Broadcast, block: Block) -> BlockResult | Totals:
            result = blocks.train(broadcast, block._replace(noise=()))
            if self.blocks_carry_noise:
                noised = tuple(map(tf.add, result.totals.update, block.noise))
                return result.totals._replace(update=noised)
            return result if blocks.has_outcomes else result.totals

        def train_clients(state: tff.Value, work: tff.Value) -> tuple[tff.Value, ...]:
            broadcast = tff.federated_broadcast(tff.federated_map(to_clients, state))
            results = tff.federated_map(train_block, (broadcast, work))
            each = results.totals if blocks.has_outcomes else results
            own, totals, clipped = aggregator.aggregate(state.aggregator, each, work)
            return own, totals, () if clipped is None else (clipped,), results

        def update(state: ServerState, own: object, totals: Totals, *clipped: tf.Tensor) -> object:
            state, metrics = server.update(state._replace(aggregator=own), totals)
            return state, collections.OrderedDict(metrics, **dict(zip(["clipped"], clipped)))

        @tff.federated_computation(*round_types)
        def next_round(state: tff.Value, work: tff.Value) -> object:
            own, totals, clipped, _ = train_clients(state, work)
            arguments = (state, own, totals, *clipped)
            types = tuple(value.type_signature.member for value in arguments)
            self.update_server = computation(lambda values: update(*values), types)
            state, metrics = tff.federated_map(self.update_server, arguments)
            return tff.learning.templates.LearningProcessOutput(state, metrics)

        get_weights = computation(lambda state: state.weights, state_type)
        set_weights = computation(
            lambda state, weights: state._replace(weights=weights), state_type, state_type.weights
        )
        self.process = tff.learning.templates.LearningProcess(
            initialize, next_round, get_weights, set_weights
        )
        if blocks.has_outcomes:
            self.train_clients = tff.federated_computation(train_clients, *round_types)


class TffEngine:
    """Holds the process and the worker that runs it. `fedtrain.learning_process` yields one."""

    def __init__(self, learner: Learner, computations: Computations) -> None:
        self._learner = learner
        self._computations = computations
        self.process = computations.process
        self._stack = contextlib.ExitStack()
        settings = computations.settings
        onednn = kernels.wants_onednn(settings.model, learner.schema.input_shape)
        self._stack.enter_context(
            tff_runtime(onednn, settings.cluster_timeout, settings.open_ports)
        )

    def client_data(self, round_number: int) -> list[Block]:
        """Returns the second argument of `process.next` for a round, counted from 1."""
        plan = self._learner.planner.plan(round_number)
        with contextlib.closing(self._learner.client_states()) as states:
            return self._blocks(Exchange(self._learner, plan, states), self._lanes(plan))

    def evaluate(self, state: ServerState) -> Metrics:
        """Returns the metrics of `state` on the validation split."""
        learner = self._learner
        with contextlib.closing(learner.client_states()) as states:
            broadcast = learner.server.broadcast(state)
            return learner.validate(learner.personal_models(int(state.round), broadcast, states))

    def initial_state(self) -> ServerState:
        return self.process.initialize()

    def warm_up(self, state: ServerState, exchange: Exchange) -> None:
        blocks, computations = (
            self._blocks(exchange, self._lanes(exchange.plan)),
            self._computations,
        )
        (computations.train_clients if self._learner.blocks.has_outcomes else self.process.next)(
            state, blocks
        )

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        lanes = self._lanes(exchange.plan)
        blocks = self._blocks(exchange, lanes)
        if self._learner.blocks.has_outcomes:
            own, totals, clipped, results = self._computations.train_clients(state, blocks)
            for work, result in zip(lanes, results, strict=True):
                exchange.receive(work, result)
            totals = exchange.aggregated(totals)
            state, metrics = self._computations.update_server((state, own, totals, *clipped))
        else:
            output = self.process.next(state, blocks)  # This is a LearningProcessOutput.
            state, metrics = output.state, output.metrics
        return state, {name: float(value) for name, value in metrics.items()}

    def close(self) -> None:
        self._stack.close()

    def _blocks(self, exchange: Exchange, lanes: list[list[plans.Work]]) -> list[Block]:
        first, *others = map(exchange.block, lanes)
        if not self._computations.blocks_carry_noise:
            return [first, *others]
        noise = exchange.noise()
        zeros = tuple(map(np.zeros_like, noise))
        return [first._replace(noise=noise), *(block._replace(noise=zeros) for block in others)]

    def _lanes(self, plan: plans.Round) -> list[list[plans.Work]]:
        """Returns the work of each TFF client."""
        if self._computations.settings.tff_aggregator is not None:  # It must see each update.
            return [[work] for work in plan.work] or [[]]
        # One TFF client trains many of ours. Their number is padded to a constant, since TFF keeps
        # an executor, and its memory, for each number of clients that it has seen.
        count = min(kernels.cores(), self._learner.clients_per_round)
        lanes = plans.balance(plan.work, count)
        return lanes + [[]] * (count - len(lanes))
