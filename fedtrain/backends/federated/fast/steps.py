"""A client's steps on examples that were gathered in advance, with or without XLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fedtrain.backends.federated.client import Assignment, Batch, LocalModel, LocalTraining, Setup
from fedtrain.backends.federated.messages import Block
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.graphs import loop
from fedtrain.data.tables.encoding import expand

_Result = TypeVar("_Result")


class Chunk(NamedTuple):
    """The examples of consecutive steps of a block.

    Attributes:
      x: the examples, of shape (steps, batch size, ...).
      batch_sizes: the number of real examples in each step's batch.
    """

    x: tf.Tensor
    y: tf.Tensor
    batch_sizes: tf.Tensor


class ChunkSteps(LocalTraining):
    """Takes steps without XLA. Each operation has an overhead, so it decodes a chunk at once."""

    fast_paths = frozenset({"chunks"})
    has_fixed_shapes = False

    def __init__(self, setup: Setup, batch_size: int | None) -> None:
        super().__init__(setup)
        self.batch_size = batch_size

    def gather(self, block: Block, steps: tf.Tensor) -> Chunk:
        positions = tf.gather(block.batches, steps)
        x, y = self.decoded(tf.gather(block.x, positions)), tf.gather(block.y, positions)
        return Chunk(x, y, tf.gather(block.batch_sizes, steps))

    def decoded(self, stored: tf.Tensor) -> tf.Tensor:
        schema = self.setup.schema
        x = expand(schema, tf.reshape(stored, [-1, *schema.stored_shape]))
        return tf.reshape(x, [tf.shape(stored)[0], self.batch_size or -1, *schema.input_shape])

    def batch(self, chunk: Chunk, index: tf.Tensor) -> Batch:
        x, y, size = (tf.gather(values, index) for values in chunk)
        return Batch.of(x[:size], y[:size], size)

    def run(
        self,
        local: LocalModel,
        assignment: Assignment,
        chunk: Chunk,
        origin: tf.Tensor,
        first: tf.Tensor,
        end: tf.Tensor,
    ) -> LocalModel:
        """Takes the chunk's steps from `first` up to `end`.

        `origin` is the index of the client's step 0. It is negative if that was in an earlier
        chunk.
        """

        def one_step(index: tf.Tensor, now: LocalModel) -> LocalModel:
            return self.step(now, self.batch(chunk, index), assignment, index - origin)

        return loop(first, end, one_step, local)

    def compiled(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        return function


class PaddedSteps(ChunkSteps):
    """Takes steps under XLA. A short batch keeps its padding, which gets no share in the mean.

    So all shapes are fixed, and there is one compilation whatever the clients' sizes.
    """

    fast_paths = ChunkSteps.fast_paths | {"xla"}
    has_fixed_shapes = True

    def decoded(self, stored: tf.Tensor) -> tf.Tensor:
        return stored  # Each step decodes its own batch, which then stays in the cache.

    def batch(self, chunk: Chunk, index: tf.Tensor) -> Batch:
        # XLA compiles tf.gather where it refuses x[index].
        x, y, size = (tf.gather(values, index) for values in chunk)
        is_real = tf.cast(tf.range(self.batch_size) < size, tf.float32)
        size = tf.cast(size, tf.float32)
        return Batch(expand(self.setup.schema, x), y, size, is_real / size)

    def norm(self, tensors: Weights) -> tf.Tensor:
        # XLA adds up a reduction one value at a time, but uses vector code for a product.
        rows = [tf.reshape(tensor, [1, -1]) for tensor in tensors]
        return tf.sqrt(tf.add_n([tf.matmul(row, row, transpose_b=True) for row in rows])[0, 0])

    def compiled(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        return self.setup.network.compiled(function)
