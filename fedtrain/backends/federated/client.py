"""A client's local steps, written once for every engine."""

from __future__ import annotations

from typing import Any, NamedTuple

from fedtrain.algorithms.optimizers import CLIENT_OPTIMIZERS
from fedtrain.backends.federated.fast import first_layer
from fedtrain.backends.federated.plans import Planner
from fedtrain.bridge import tf
from fedtrain.bridge.network import Network
from fedtrain.config import Config
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import expand
from fedtrain.tasks.losses import Loss

_MOST_WEIGHTS_FOR_XLA = 1_000_000


class Broadcast(NamedTuple):
    """What the server sends to each client."""

    weights: Any
    mu: Any
    correction: Any = ()  # SCAFFOLD's, for the one client of the block


class Local(NamedTuple):
    """A client in training."""

    weights: Any
    slots: Any
    loss: Any  # summed over the examples so far
    examples: Any


class Batches(NamedTuple):
    x: Any  # (steps, batch size, ...)
    y: Any
    sizes: Any  # (steps,) the real rows of each


class Context(NamedTuple):
    broadcast: Broadcast
    batches: Batches
    start: Any  # where in them the client's first step is, or would have been
    round: Any
    client: Any
    learning_rate: Any


def loop(start: Any, end: Any, body: Any, state: Any, stride: int = 1) -> Any:
    """state = body(i, state) for i in range(start, end, stride), as one graph loop."""
    return tf.while_loop(
        lambda i, _: i < end,
        lambda i, state: (i + stride, body(i, state)),
        (start, state),
        parallel_iterations=1,
    )[1]


class LocalTraining:
    def __init__(
        self, config: Config, schema: Schema, network: Network, loss: Loss, planner: Planner
    ) -> None:
        self._config = config
        self._schema = schema
        self._network = network
        self._loss = loss
        self._optimizer = CLIENT_OPTIMIZERS[config.optimizer]
        self._batch_size = batch_size = planner.batch_size
        # Inside TFF's runtime XLA gains nothing.
        xla = config.engine == "compiled" and batch_size is not None and network.tolerates_padding
        self._first = network.first_dense(schema.input_shape) if xla else None
        self._group_steps, self._transposes = 1, False
        if self._first and batch_size:
            kernel, steps = self._first[0].kernel.shape, planner.typical_steps
            self._group_steps = first_layer.steps_per_group(kernel, batch_size, steps, config)
            self._transposes = first_layer.pays_transposed(kernel, batch_size)
        is_small = network.model.count_params() <= _MOST_WEIGHTS_FOR_XLA
        self.xla = xla = xla and (is_small or self._group_steps > 1)
        self._transposes &= xla

    def _step(
        self,
        local: Local,
        context: Context,
        i: tf.Tensor,
        shortcut: first_layer.Shortcut | None,
    ) -> Local:
        """Step `i` of the batches, on the mean loss of its real rows."""
        config, network, step = self._config, self._network, i - context.start
        x, y, size = (tf.gather(values, i) for values in context.batches)
        if self.xla:
            x = expand(self._schema, x)
            real = tf.cast(tf.range(self._batch_size) < size, tf.float32)
        else:  # slicing, unlike masking, is exact for BatchNorm too
            x, y, real = x[:size], y[:size], 1.0

        def loss(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            losses, gradients = self._loss.with_gradients(
                y, logits, real / tf.cast(size, tf.float32)
            )
            return tf.reduce_sum(losses * real), gradients

        key = (context.round, context.client, step)
        first = (*self._first, shortcut) if self._first and shortcut else None
        total, gradients, statistics = network.gradients(local.weights, x, loss, key, first)
        weights = local.weights[: network.num_trainable]
        if config.clip_norm:
            parts = self._with_kernel(gradients, shortcut.of_same_norm) if shortcut else gradients
            scale = config.clip_norm / tf.maximum(self.norm(parts), config.clip_norm)
            gradients = tuple(g * scale for g in gradients)
        if config.weight_decay:
            gradients = tuple(g + config.weight_decay * w for g, w in zip(gradients, weights))
        if config.backend == "fedprox":
            # Li et al. (2020) minimise F(w) + mu / 2 * |w - w_global|^2.
            mu, anchors = context.broadcast.mu, context.broadcast.weights
            gradients = tuple(g + mu * (w - a) for g, w, a in zip(gradients, weights, anchors))
        if config.scaffold:
            gradients = tuple(g + c for g, c in zip(gradients, context.broadcast.correction))
        weights, slots = self._optimizer.apply(
            weights, gradients, local.slots, context.learning_rate, step + 1
        )
        weights = (*network.constrained(weights), *statistics)
        return Local(weights, slots, local.loss + total, local.examples + size)

    def steps(self, local: Local, context: Context, first: tf.Tensor, end: tf.Tensor) -> Local:
        """Takes the steps from `first` up to `end`."""
        if self._group_steps == 1:
            way = first_layer.Transposed() if self._transposes else None
            return loop(first, end, lambda i, now: self._step(now, context, i, way), local)

        def group(i: tf.Tensor, now: Local) -> Local:
            return self._group(now, context, i, tf.minimum(i + self._group_steps, end))

        return loop(first, end, group, local, self._group_steps)

    def _group(self, local: Local, context: Context, first: tf.Tensor, end: tf.Tensor) -> Local:
        """The steps from `first` to `end`, in the terms of `first_layer.Group`."""
        assert self._first and self._batch_size
        config, broadcast, place = self._config, context.broadcast, self._first[1]
        x = tf.gather(context.batches.x, tf.minimum(first + tf.range(self._group_steps), end - 1))
        x = expand(self._schema, tf.reshape(x, [-1, *self._schema.stored_shape]))
        group = first_layer.Group(
            tf.reshape(x, [self._group_steps, self._batch_size, -1]),
            local.weights[place],
            broadcast.weights[place] if config.backend == "fedprox" else None,
        )
        anchors = self._with_kernel(broadcast.weights, lambda _: group.zeros)
        context = context._replace(broadcast=broadcast._replace(weights=anchors))
        pull = context.learning_rate * broadcast.mu
        kept = 1 - context.learning_rate * config.weight_decay - pull

        def step(i: tf.Tensor, state: Any) -> Any:
            now, (a, b) = state
            now = self._step(now, context, i, first_layer.GroupStep(group, i - first, (a, b)))
            return now, (kept * a, kept * b + pull)

        local = local._replace(weights=self._with_kernel(local.weights, lambda _: group.zeros))
        local, a_and_b = loop(first, end, step, (local, (1.0, 0.0)))
        weights = self._with_kernel(local.weights, lambda c: group.kernel(c, a_and_b))
        return local._replace(weights=weights)

    def _with_kernel(self, weights: Any, change: Any) -> Any:
        """Applies `change` to the first Dense layer's kernel."""
        assert self._first
        return tuple(change(w) if i == self._first[1] else w for i, w in enumerate(weights))

    def norm(self, tensors: Any) -> tf.Tensor:
        if not self.xla:
            return tf.linalg.global_norm(tensors)
        rows = [tf.reshape(tensor, [1, -1]) for tensor in tensors]
        # XLA adds up a reduction one value at a time, but uses vector code for a product.
        return tf.sqrt(tf.add_n([tf.matmul(row, row, transpose_b=True) for row in rows])[0, 0])

    def fresh(self, broadcast: Broadcast) -> Local:
        slots = self._optimizer.init(broadcast.weights[: self._network.num_trainable])
        return Local(broadcast.weights, slots, tf.constant(0.0), tf.constant(0))

    def turned(self, weights: Any) -> Any:
        """Between the model's form of the weights and the one that `steps` works on, either way."""
        return self._with_kernel(weights, tf.transpose) if self._transposes else weights
