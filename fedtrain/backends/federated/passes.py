"""The further passes through the model that an algorithm may ask for, on a batch or on all rows.

An algorithm gives the shared weights alone. The local layers and BatchNorm's statistics are the
client's: for a batch as the step found them, and for all rows as the round did.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar

from fedtrain.algorithms import base
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.graphs import loop
from fedtrain.bridge.randomness import Draws, FixedDraws
from fedtrain.data.named_inputs import as_the_model_takes
from fedtrain.data.tables.encoding import expand
from fedtrain.errors import UserError

if TYPE_CHECKING:
    from fedtrain.backends.federated.client import Setup

_Result = TypeVar("_Result")


class ClientRows(NamedTuple):
    """All of one client's examples, which lie at `positions` in `x` and `y`."""

    x: tf.Tensor
    y: tf.Tensor
    positions: tf.Tensor


@dataclasses.dataclass(frozen=True)
class _Passes:
    setup: Setup
    weights: Weights

    def _all_weights(self, shared: Sequence[tf.Tensor]) -> Weights:
        tensors = [tf.convert_to_tensor(weight) for weight in shared]
        return self.setup.variables.shared.replaced(self.weights, tensors)

    def _summed_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Sums the examples' losses. A row with a weight counts as that many copies."""
        schema = self.setup.schema
        copies = y[:, -1] if schema.mean_weight and not schema.has_relative_errors else 1.0
        return tf.reduce_sum(copies * self.setup.loss.per_example(y, outputs))

    def _gradients(
        self, weights: Weights, x: tf.Tensor, y: tf.Tensor, draws: Draws, training: bool
    ) -> Weights:
        """Returns the gradients of the examples' mean loss, for all the trainable weights."""
        shares = 1 / tf.cast(tf.shape(x)[0], tf.float32)
        loss = functools.partial(self.setup.loss.with_gradients, y, shares=shares)
        return self.setup.network.training_pass(weights, x, draws, loss, None, training).gradients

    def _as_constant(
        self, name: str, shared: Sequence[tf.Tensor], compute: Callable[[Weights], _Result]
    ) -> _Result:
        """Returns `compute` of all the weights, and refuses a request for its gradient."""
        with self.setup.network.keeping_variables():
            results = compute(tuple(map(tf.stop_gradient, self._all_weights(shared))))

        def refuse(*_: tf.Tensor) -> Weights:
            raise UserError(
                f"--algorithm needs the gradient of {name}, which has none. Give it weights that "
                "are not being trained, or wrap them in tf.stop_gradient."
            )

        @tf.custom_gradient
        def linked(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Weights]]:
            return list(map(tf.stop_gradient, tf.nest.flatten(results))), refuse

        return tf.nest.pack_sequence_as(results, tf.nest.flatten(linked(*shared)))


@dataclasses.dataclass(frozen=True)
class RowPasses(_Passes):
    """Passes over all of a client's examples, without dropout and some rows at a time.

    Attributes:
      labels: turns the stored targets into those on which this client trains.
    """

    rows: ClientRows
    labels: Callable[[tf.Tensor], tf.Tensor]

    def mean_loss(self, shared: Sequence[tf.Tensor]) -> tf.Tensor:
        def summed(weights: Weights, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            return self._summed_loss(y, self.setup.network.outputs(weights, x))

        return self._mean("client.mean_loss", shared, summed, tf.constant(0.0))

    def mean_gradients(self, shared: Sequence[tf.Tensor]) -> Weights:
        def summed(weights: Weights, x: tf.Tensor, y: tf.Tensor) -> Weights:
            means = self._gradients(weights, x, y, FixedDraws(), training=False)
            count = tf.cast(tf.shape(x)[0], tf.float32)
            return tuple(count * mean for mean in self.setup.variables.shared.of(means))

        zeros = tuple(map(tf.zeros_like, self.setup.variables.shared.of(self.weights)))
        return self._mean("client.mean_gradients", shared, summed, zeros)

    def _mean(
        self,
        name: str,
        shared: Sequence[tf.Tensor],
        summed: Callable[[Weights, tf.Tensor, tf.Tensor], _Result],
        zeros: _Result,
    ) -> _Result:
        schema, (all_x, all_y, positions) = self.setup.schema, self.rows
        count, at_once = tf.size(positions), schema.batch_rows

        def compute(weights: Weights) -> _Result:
            def add(first: tf.Tensor, total: _Result) -> _Result:
                some = positions[first : first + at_once]
                x, y = expand(schema, tf.gather(all_x, some)), self.labels(tf.gather(all_y, some))
                return tf.nest.map_structure(tf.add, total, summed(weights, x, y))

            total = loop(0, count, add, zeros, at_once)
            return tf.nest.map_structure(lambda sums: sums / tf.cast(count, tf.float32), total)

        return self._as_constant(name, shared, compute)


@dataclasses.dataclass(frozen=True)
class BatchPasses(_Passes):
    """Training passes on a step's batch, each with the step's own dropout masks.

    Attributes:
      conditioned: applies the guard, clipping and decay to the gradients of some weights.
    """

    x: tf.Tensor
    y: tf.Tensor
    draws: Callable[[], Draws]
    conditioned: Callable[[Weights, Weights], Weights]

    def batch(self, outputs: tf.Tensor) -> base.Batch:
        x, labels = (
            as_the_model_takes(self.setup.schema.inputs, self.x),
            self.setup.loss.labels(self.y),
        )
        return base.Batch(
            x, labels, outputs, self.call, self.loss, self.gradients, self.step_gradients
        )

    def call(self, weights: Sequence[tf.Tensor], layer: str | None = None) -> tf.Tensor:
        network, shape = self.setup.network, self.setup.schema.input_shape
        hidden = None if layer is None else network.hidden_layer(layer, shape)
        return network.training_outputs(self._all_weights(weights), self.x, self.draws(), hidden)

    def loss(self, shared: Sequence[tf.Tensor]) -> tf.Tensor:
        count = tf.cast(tf.shape(self.x)[0], tf.float32)
        return self._summed_loss(self.y, self.call(shared)) / count

    def gradients(self, shared: Sequence[tf.Tensor]) -> Weights:
        found = self._as_constant("batch.gradients", shared, self._of_all)
        return self.setup.variables.shared.of(found)

    def step_gradients(self, shared: Sequence[tf.Tensor]) -> Weights:
        def compute(weights: Weights) -> Weights:
            return self.conditioned(self._of_all(weights), weights)

        found = self._as_constant("batch.step_gradients", shared, compute)
        return self.setup.variables.shared.of(found)

    def _of_all(self, weights: Weights) -> Weights:
        return self._gradients(weights, self.x, self.y, self.draws(), training=True)


def blank_batch(setup: Setup) -> base.Batch:
    """Returns a batch without rows, for an algorithm that tracing has shown not to read one."""
    y, outputs = map(tf.constant, setup.schema.task.no_rows())
    x = as_the_model_takes(setup.schema.inputs, tf.zeros([0, *setup.schema.input_shape]))

    def unused(weights: Sequence[tf.Tensor], layer: str | None = None) -> NoReturn:
        raise AssertionError("The algorithm reads a batch, which it did not when it was traced.")

    return base.Batch(x, y, outputs, unused, unused, unused, unused)
