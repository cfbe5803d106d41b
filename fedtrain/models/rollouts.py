"""Feeds a model its own predictions inside one graph loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fedtrain.algorithms.base import Nest
from fedtrain.bridge import tf


class Rollout(NamedTuple):
    """What `rollout` returns.

    Attributes:
      outputs: each step's prediction, stacked on a first axis.
      seconds: how long each step took.
      state: the state after the last step.
    """

    outputs: tf.Tensor
    seconds: tf.Tensor
    state: Nest

    def as_predictions(self) -> dict[str, tf.Tensor]:
        """`outputs` and `seconds` with the batch axis first, as `Estimator.predict` needs them."""
        outputs = tf.experimental.numpy.swapaxes(self.outputs, 0, 1)
        return {
            "outputs": outputs,
            "seconds": tf.tile(self.seconds[None], [tf.shape(outputs)[0], 1]),
        }


def rollout(
    model: Callable[[Nest], tf.Tensor],
    next_state: Callable[[Nest, tf.Tensor, tf.Tensor], Nest],
    state: Nest,
    steps: int | tf.Tensor,
) -> Rollout:
    """Repeats `prediction = model(state); state = next_state(state, prediction, step)`.

    Works eagerly, in `tf.function` and in a `model_fn`. The clock is a graph operation, since
    a Python clock would be read once, while tracing.

    Args:
      model: gives one float32 tensor. Its variables must exist before the call.
      next_state: gets the step's number, from 0, and keeps the state's structure and shapes.
      state: a tensor or a nest of them.
      steps: how many predictions to make.
    """

    def body(
        step: tf.Tensor, state: Nest, outputs: tf.TensorArray, seconds: tf.TensorArray
    ) -> tuple[tf.Tensor, Nest, tf.TensorArray, tf.TensorArray]:
        with tf.control_dependencies([step, *tf.nest.flatten(state)]):
            started = tf.timestamp()
        with tf.control_dependencies([started]):
            now, state = tf.nest.map_structure(tf.identity, (step, state))
        prediction = model(state)
        state = tf.nest.map_structure(tf.convert_to_tensor, next_state(state, prediction, now))
        with tf.control_dependencies([prediction, *tf.nest.flatten(state)]):
            elapsed = tf.timestamp() - started
        return step + 1, state, outputs.write(step, prediction), seconds.write(step, elapsed)

    start = (
        tf.constant(0),
        tf.nest.map_structure(tf.convert_to_tensor, state),
        tf.TensorArray(tf.float32, steps),
        tf.TensorArray(tf.float64, steps, element_shape=[]),
    )
    _, state, outputs, seconds = tf.while_loop(
        lambda step, *_: step < steps, body, start, parallel_iterations=1
    )
    return Rollout(outputs.stack(), seconds.stack(), state)
