"""Trains a block of clients one after another, and sums their reports."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fedtrain.algorithms.properties import PASSES_OVER_ROWS, ROUND_METHODS, bytes_of, specs_of
from fedtrain.backends.federated.client import Assignment, Batch, LocalModel, LocalTraining
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Outcome, Totals
from fedtrain.backends.federated.passes import ClientRows
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.graphs import InlineRunner, loop
from fedtrain.data.tables.encoding import expand


class BlockTraining:
    """Trains a block without fast paths, in a loop over the clients and one over their steps."""

    fast_paths: frozenset[str] = frozenset()  # The subclasses in fast/ name theirs.
    reads_in_place = False  # If true, a block holds the whole data set, and no copy of its rows.

    def __init__(self, client: LocalTraining, batch_size: int | None, each_update: bool) -> None:
        """With `each_update`, a result has the clients' own updates beside their sum."""
        self.client = client
        self.setup = setup = client.setup
        self._batch_size = batch_size
        self._each_update = each_update
        self._weights = weights = specs_of(setup.network.variables)
        self._sent = (*setup.variables.shared.of(weights), *setup.variables.statistics.of(weights))
        self._kept = (*setup.properties.state, *setup.variables.local.of(weights))
        self.has_outcomes = each_update or bool(self._kept)
        used_in_rounds = setup.properties.used(*ROUND_METHODS)
        self.needs_all_rows = bool(used_in_rounds & PASSES_OVER_ROWS)
        self.needs_sizes = setup.properties.changes_clients

    @functools.cached_property
    def train(self) -> Callable[[Broadcast, Block], BlockResult]:
        """A pure TensorFlow function, which is traced when it is first asked for."""
        return self.setup.network.pure(self._train, self.broadcast_spec, self.block_spec)

    def prepare(self) -> None:
        """Does the tracing now, so that a mistake in a user's code shows before any training."""
        self.train  # noqa: B018

    def on_arrays(self, runner: InlineRunner) -> Callable[[Broadcast, Block], BlockResult]:
        """Returns `train` as a function of NumPy arrays, which runs on the calling thread."""
        return runner.compile(self.train, self.broadcast_spec, self.block_spec)

    def _train(self, broadcast: Broadcast, block: Block) -> BlockResult:
        def trained(assignment: Assignment, index: tf.Tensor) -> LocalModel:
            return self._local_steps(assignment, block, block.first_steps[index])

        return self._reports(broadcast, block, trained)

    def _reports(
        self,
        broadcast: Broadcast,
        block: Block,
        trained: Callable[[Assignment, tf.Tensor], LocalModel],
    ) -> BlockResult:
        """Sums the clients' reports. `trained` gives a client's model after all its steps."""

        def one_client(
            index: tf.Tensor, so_far: tuple[Totals, list[tf.TensorArray]]
        ) -> tuple[Totals, list[tf.TensorArray]]:
            totals, stacks = so_far
            assignment = self._assignment(broadcast, block, index)
            totals, outcome = self.client.finish(totals, trained(assignment, index), assignment)
            outcome = outcome if self._each_update else outcome._replace(update=())
            return totals, [a.write(index, v) for a, v in zip(stacks, tf.nest.flatten(outcome))]

        count, outcome = tf.size(block.clients), self.outcome_spec
        stacks = [
            tf.TensorArray(spec.dtype, count, element_shape=spec.shape)
            for spec in tf.nest.flatten(outcome)
        ]
        totals, stacks = loop(0, count, one_client, (self._no_totals(), stacks))
        return BlockResult(totals, tf.nest.pack_sequence_as(outcome, [a.stack() for a in stacks]))

    def _local_steps(self, assignment: Assignment, block: Block, first: tf.Tensor) -> LocalModel:
        """Takes all the steps of the client whose batches start at `first`."""

        def one_step(step: tf.Tensor, local: LocalModel) -> LocalModel:
            size = block.batch_sizes[first + step]
            batch = Batch.of(*self._examples(block, block.batches[first + step, :size]), size)
            return self.client.step(local, batch, assignment, step)

        start = self.client.start(
            assignment.first_weights, assignment.local_layers, assignment.state
        )
        return loop(0, assignment.steps, one_step, start)

    def _examples(self, block: Block, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = expand(self.setup.schema, tf.gather(block.x, positions))
        return x, tf.gather(block.y, positions)

    def _assignment(self, broadcast: Broadcast, block: Block, index: tf.Tensor) -> Assignment:
        kept = tuple(part[index] for part in block.kept)
        state_size = len(self.setup.properties.state)
        assignment = Assignment(
            broadcast,
            block.round,
            block.learning_rate,
            client=block.clients[index],
            weight=block.client_weights[index],
            faulty=block.faulty[index],
            steps=block.first_steps[index + 1] - block.first_steps[index],
            size=block.client_sizes[index] if self.needs_sizes else (),
            state=kept[:state_size],
            local_layers=kept[state_size:],
        )
        if self.needs_all_rows:
            first = tf.reduce_sum(block.client_sizes[:index])
            positions = block.all_rows[first : first + assignment.size]
            assignment = assignment._replace(rows=ClientRows(block.x, block.y, positions))
        return self.client.assigned(assignment)

    def _no_totals(self) -> Totals:
        return tf.nest.map_structure(
            lambda spec: tf.zeros(spec.shape, spec.dtype), self.totals_spec
        )

    @property
    def broadcast_spec(self) -> Broadcast:
        return Broadcast(self._weights, tf.TensorSpec([]), self.setup.properties.shared)

    @property
    def totals_spec(self) -> Totals:
        properties, scalars = self.setup.properties, [tf.TensorSpec([])] * 5
        logs = (tf.TensorSpec([len(properties.logs)], tf.float64),) * 2 if properties.logs else ()
        return Totals(self._sent, properties.extra, *scalars)._replace(logs=logs)

    @property
    def outcome_spec(self) -> Outcome | tuple[()]:
        """Describes one client's `Outcome`, or is empty if the run needs none."""
        if not self.has_outcomes:
            return ()
        update: Weights = self._sent if self._each_update else ()
        return Outcome(tf.TensorSpec([], tf.bool), tf.TensorSpec([]), update, self._kept)

    @functools.cached_property
    def bytes_per_client(self) -> int:
        """What a block holds for each of its clients, apart from the examples."""
        return bytes_of(tf.nest.flatten(self.outcome_spec))

    @property
    def block_spec(self) -> Block:
        schema, integers = self.setup.schema, tf.TensorSpec([None], tf.int32)
        return Block(
            x=tf.TensorSpec([None, *schema.stored_shape], schema.dtype),
            y=self.setup.loss.targets_spec,
            batches=tf.TensorSpec([None, self._batch_size], tf.int32),
            batch_sizes=integers,
            first_steps=integers,
            clients=integers,
            client_weights=tf.TensorSpec([None]),
            faulty=tf.TensorSpec([None], tf.bool),
            round=tf.TensorSpec([], tf.int32),
            learning_rate=tf.TensorSpec([]),
            client_sizes=integers if self.needs_sizes else (),
            all_rows=integers if self.needs_all_rows else (),
            kept=tuple(tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in self._kept),
        )
