"""Trains a block of clients one after another, and sums their updates."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fedtrain.algorithms import fednova
from fedtrain.backends.federated.client import (
    Batches,
    Broadcast,
    Context,
    Local,
    LocalTraining,
    loop,
)
from fedtrain.backends.federated.plans import Block, Planner
from fedtrain.bridge import tf
from fedtrain.bridge.network import Network
from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import expand
from fedtrain.tasks.losses import Loss

_VALUES_PER_CHUNK = 2**20
_MOST_STEPS_PER_CHUNK = 256


class Totals(NamedTuple):
    """Sums over clients. A client that diverged is in none of them but `diverged`."""

    update: Any  # of weight * (local weights - global weights)
    weight: Any
    loss: Any  # over the examples processed
    examples: Any
    diverged: Any
    effort: Any  # of weight * FedNova's effort


class _Done(NamedTuple):
    local: Local  # the client in training
    totals: Totals  # those before it


class _Chunk(NamedTuple):
    """Consecutive steps of a block, whose examples are gathered at once.

    Under XLA its shape is fixed, so there is one compilation whatever the clients' sizes.
    """

    batches: Batches
    owners: Any  # per step: its client, and that client's weight, fault, first step and end
    steps: Any  # how many are real
    round: Any
    learning_rate: Any


class ClientUpdate:
    """`train_block(broadcast, block) -> Totals`, a pure TensorFlow function."""

    def __init__(
        self, config: Config, schema: Schema, network: Network, loss: Loss, planner: Planner
    ) -> None:
        self._config = config
        self._schema = schema
        self._network = network
        self._local = LocalTraining(config, schema, network, loss, planner)
        self._batch_size = batch_size = planner.batch_size
        self.xla = xla = self._local.xla
        shape = schema.stored_shape if xla else schema.input_shape
        fitting = _VALUES_PER_CHUNK // (math.prod(shape) * (batch_size or 2**31))
        self._chunk_steps = max(1, min(fitting, _MOST_STEPS_PER_CHUNK))
        self.specs = (self._broadcast_spec(), self._block_spec())
        self.totals_spec = Totals(self.specs[0].weights, *[tf.TensorSpec([])] * 5)
        self.train_block = network.pure(self._train_block, *self.specs)

    def _with_client(
        self, totals: Totals, local: Local, context: Context, weight: Any, faulty: Any, steps: Any
    ) -> Totals:
        """Adds a client that has done all its steps."""
        config, broadcast, n = self._config, context.broadcast, self._network.num_trainable
        update = tuple(w - start for w, start in zip(local.weights, broadcast.weights))
        norm, share = self._local.norm(update), weight
        if config.faulty_clients and config.fault == "scale_update":
            scale = tf.where(faulty, config.fault_scale, 1.0)
            norm, share = norm * tf.abs(scale), share * scale
        if config.update_clip_norm:
            share *= config.update_clip_norm / tf.maximum(norm, config.update_clip_norm)
        effort = fednova.effort(config, steps, context.learning_rate, broadcast.mu)
        shares = [share / effort] * n + [share] * (len(update) - n)
        return tf.cond(
            tf.math.is_finite(norm + local.loss),
            lambda: Totals(
                tuple(total + s * u for total, s, u in zip(totals.update, shares, update)),
                totals.weight + weight,
                totals.loss + local.loss,
                totals.examples + tf.cast(local.examples, tf.float32),
                totals.diverged,
                totals.effort + weight * effort,
            ),
            lambda: totals._replace(diverged=totals.diverged + 1),
        )

    def _train_chunk(self, done: _Done, broadcast: Broadcast, chunk: _Chunk) -> _Done:
        """Runs a chunk's steps: the rest of one client, some whole ones, the start of another."""

        def one_client(first: tf.Tensor, done: _Done) -> tuple[tf.Tensor, _Done]:
            # XLA compiles tf.gather where it refuses x[i].
            client, weight, faulty, start, end = (
                tf.gather(values, first) for values in chunk.owners
            )
            context = Context(
                broadcast, chunk.batches, start, chunk.round, client, chunk.learning_rate
            )
            local = self._local.steps(done.local, context, first, tf.minimum(end, chunk.steps))
            return end, tf.cond(
                end <= chunk.steps,
                lambda: _Done(
                    self._local.fresh(broadcast),
                    self._with_client(done.totals, local, context, weight, faulty, end - start),
                ),
                lambda: _Done(local, done.totals),
            )

        more = lambda first, _: first < chunk.steps  # noqa: E731
        done = tf.while_loop(more, one_client, (0, done), parallel_iterations=1)[1]
        if self.xla:  # or it copies the weights at each step, to leave the last in the variables
            self._network.set_weights(tuple(tf.zeros(v.shape) for v in self._network.variables))
        return done

    def _chunk_at(self, block: Block, first: tf.Tensor) -> _Chunk:
        count = tf.minimum(self._chunk_steps, tf.size(block.sizes) - first)
        steps = first + tf.minimum(tf.range(self._chunk_steps if self.xla else count), count - 1)
        rows = tf.gather(block.batches, steps)
        x = tf.gather(block.x, rows)
        if not self.xla:  # under XLA each step decodes its own batch, which stays in the cache
            x = expand(self._schema, tf.reshape(x, [-1, *self._schema.stored_shape]))
            x = tf.reshape(x, [count, self._batch_size or -1, *self._schema.input_shape])
        owner = tf.searchsorted(block.starts, steps, "right") - 1
        starts = block.starts - first
        each = (block.clients, block.weights, block.faulty, starts, starts[1:])
        owners, y = tuple(tf.gather(values, owner) for values in each), tf.gather(block.y, rows)
        if self._config.faulty_clients and self._config.fault == "flip_labels":
            flipped = self._schema.task.flipped(y)
            y = tf.where(tf.reshape(owners[2], [-1] + [1] * (y.shape.rank - 1)), flipped, y)
        batches = Batches(x, y, tf.gather(block.sizes, steps))
        return _Chunk(batches, owners, count, block.round, block.learning_rate)

    def _train_block(self, broadcast: Broadcast, block: Block) -> Totals:
        train_chunk = self._train_chunk
        if self.xla:
            train_chunk = tf.function(train_chunk, jit_compile=True, autograph=False)

        turned = self._local.turned
        broadcast = Broadcast(turned(broadcast.weights), broadcast.mu, turned(broadcast.correction))

        def body(first: tf.Tensor, done: _Done) -> _Done:
            return train_chunk(done, broadcast, self._chunk_at(block, first))

        zeros = tuple(tf.zeros_like(w) for w in broadcast.weights)
        nothing = _Done(self._local.fresh(broadcast), Totals(zeros, 0.0, 0.0, 0.0, 0.0, 0.0))
        totals = loop(0, tf.size(block.sizes), body, nothing, self._chunk_steps).totals
        return totals._replace(update=turned(totals.update))

    def _broadcast_spec(self) -> Broadcast:
        weights = tuple(tf.TensorSpec(variable.shape) for variable in self._network.variables)
        correction = weights[: self._network.num_trainable] if self._config.scaffold else ()
        return Broadcast(weights, tf.TensorSpec([]), correction)

    def _block_spec(self) -> Block:
        schema, integers = self._schema, tf.TensorSpec([None], tf.int32)
        return Block(
            x=tf.TensorSpec([None, *schema.stored_shape], schema.dtype),
            y=schema.task.label_spec(),
            batches=tf.TensorSpec([None, self._batch_size], tf.int32),
            sizes=integers,
            starts=integers,
            clients=integers,
            weights=tf.TensorSpec([None]),
            faulty=tf.TensorSpec([None], tf.bool),
            round=tf.TensorSpec([], tf.int32),
            learning_rate=tf.TensorSpec([]),
        )
