"""Trains a block in chunks: runs of consecutive steps whose examples are gathered at once."""

from __future__ import annotations

import math
from typing import NamedTuple

from fedtrain.backends.federated.blocks import BlockTraining
from fedtrain.backends.federated.client import Assignment, LocalModel
from fedtrain.backends.federated.fast.steps import Chunk, ChunkSteps
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast, Totals
from fedtrain.bridge import tf
from fedtrain.bridge.graphs import loop, without_inlining

_VALUES_PER_CHUNK = 2**20
_MOST_STEPS_PER_CHUNK = 256


class _Chunked(BlockTraining):
    def __init__(
        self, steps: ChunkSteps, each_update: bool, most_steps: int = _MOST_STEPS_PER_CHUNK
    ) -> None:
        super().__init__(steps, steps.batch_size, each_update)
        self._steps = steps
        self.fast_paths = self.fast_paths | steps.fast_paths
        schema, batch_size = self.setup.schema, steps.batch_size
        shape = schema.stored_shape if steps.has_fixed_shapes else schema.input_shape
        fitting = _VALUES_PER_CHUNK // (math.prod(shape) * batch_size) if batch_size else 1
        self._chunk_steps = max(1, min(fitting, most_steps, _MOST_STEPS_PER_CHUNK))

    def _chunk_indices(self, first: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the steps of the chunk that starts at `first`, and how many are not padding."""
        count = tf.minimum(self._chunk_steps, end - first)
        length = self._chunk_steps if self._steps.has_fixed_shapes else count
        return first + tf.minimum(tf.range(length), count - 1), count


class ChunkedClients(_Chunked):
    """Trains each client on chunks of its own, and makes its report as `BlockTraining` does."""

    def _local_steps(self, assignment: Assignment, block: Block, first: tf.Tensor) -> LocalModel:
        steps, end = self._steps, first + assignment.steps
        run = steps.compiled(steps.run)
        if not self.setup.properties.steps_read_rows:  # XLA would compile anew for each size.
            assignment = assignment._replace(rows=())

        def one_chunk(at: tf.Tensor, local: LocalModel) -> LocalModel:
            indices, count = self._chunk_indices(at, end)
            return run(local, assignment, steps.gather(block, indices), first - at, 0, count)

        start = steps.start(assignment.first_weights, assignment.local_layers, assignment.state)
        return without_inlining(lambda: loop(first, end, one_chunk, start, self._chunk_steps))


class _Progress(NamedTuple):
    """What one chunk hands on to the next.

    Attributes:
      local: the client in training.
      totals: the sums over the clients before it.
    """

    local: LocalModel
    totals: Totals


class _StepOwners(NamedTuple):
    """For each step of a chunk, what is needed of the client that takes it.

    Attributes:
      origin: the index in the chunk of the client's first step.
      end: the index in the chunk of the step after its last.
    """

    client: tf.Tensor
    weight: tf.Tensor
    faulty: tf.Tensor
    origin: tf.Tensor
    end: tf.Tensor


class ChunkedBlocks(_Chunked):
    """Lets a chunk run on from one client into the next, which pays where clients are small.

    It serves algorithms that change nothing at the clients, so these have no state to pass in.
    """

    fast_paths = frozenset({"whole_blocks"})

    def _train(self, broadcast: Broadcast, block: Block) -> BlockResult:
        steps, end = self._steps, tf.size(block.batch_sizes)
        train_chunk = steps.compiled(self._train_chunk)

        def one_chunk(first: tf.Tensor, progress: _Progress) -> _Progress:
            indices, count = self._chunk_indices(first, end)
            owner = tf.searchsorted(block.first_steps, indices, "right") - 1
            origins = block.first_steps - first
            by_client = (block.clients, block.client_weights, block.faulty, origins, origins[1:])
            owners = _StepOwners(*(tf.gather(values, owner) for values in by_client))
            chunk, common = steps.gather(block, indices), (block.round, block.learning_rate)
            return train_chunk(progress, broadcast, *common, chunk, owners, count)

        start = _Progress(steps.start(broadcast.weights), self._no_totals())
        return BlockResult(loop(0, end, one_chunk, start, self._chunk_steps).totals, ())

    def _train_chunk(
        self,
        progress: _Progress,
        broadcast: Broadcast,
        round_number: tf.Tensor,
        learning_rate: tf.Tensor,
        chunk: Chunk,
        owners: _StepOwners,
        count: tf.Tensor,
    ) -> _Progress:
        """Runs the rest of one client, some whole ones, and the start of another."""
        steps = self._steps

        def one_client(first: tf.Tensor, progress: _Progress) -> tuple[tf.Tensor, _Progress]:
            client, weight, faulty, origin, end = (tf.gather(values, first) for values in owners)
            assignment = Assignment(
                broadcast, round_number, learning_rate, client, weight, faulty, end - origin
            )
            until = tf.minimum(end, count)
            local = steps.run(progress.local, assignment, chunk, origin, first, until)

            def finished() -> _Progress:
                totals, _ = steps.finish(progress.totals, local, assignment)
                return _Progress(steps.start(broadcast.weights), totals)

            return end, tf.cond(end <= count, finished, lambda: progress._replace(local=local))

        return tf.while_loop(
            lambda first, _: first < count, one_client, (0, progress), parallel_iterations=1
        )[1]
