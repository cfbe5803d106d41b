"""The numbers that Keras' random layers get: a function of (seed, round, client, step).

TensorFlow's own stateless floats differ between graph mode and XLA, and Keras falls back to
stateful operations inside TFF. Raw Philox bits are the same everywhere, so everything is made
from those.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph

from fedtrain.bridge import tf

# A key consists of the round, the client and the step.
RandomKey = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
Shape: TypeAlias = "Sequence[int] | tf.Tensor"

_LARGE_ODD_NUMBER = 0x1E3779B97F4A7C15


def stateless_seed(seed: int, key: RandomKey) -> tf.Tensor:
    """Returns a seed for `tf.random.stateless_*` that no other key of the run has."""
    round_number, client, step = (tf.cast(part, tf.int64) for part in key)
    return tf.stack([seed * 2**32 + round_number, client * 2**32 + step])


class Draws(abc.ABC):
    """A source of random numbers, with the methods of Keras 2's private `RandomGenerator`."""

    @abc.abstractmethod
    def _key_and_counter(self) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        """Returns Philox's key and counter for the next draw, as one and two 64-bit numbers."""

    def _bits(self, shape: Shape) -> tf.Tensor:
        key, counter = self._key_and_counter()
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=tf.cast(shape, tf.int32),
            key=tf.cast([key], tf.uint64),
            counter=tf.cast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.uint32,
        )

    def _uniform(self, shape: Shape) -> tf.Tensor:
        return (tf.cast(tf.bitwise.right_shift(self._bits(shape), 9), tf.float32) + 0.5) / 2**23

    def dropout(self, inputs: tf.Tensor, rate: float, noise_shape: Shape = None) -> tf.Tensor:
        shape = tf.shape(inputs) if noise_shape is None else noise_shape
        if isinstance(shape, Sequence):  # None stands for the whole length of the input's axis.
            lengths = tf.unstack(tf.shape(inputs)[-len(shape) :], len(shape))
            shape = [whole if size is None else size for size, whole in zip(shape, lengths)]
        return tf.where(
            self._uniform(shape) >= rate, inputs / (1 - rate), tf.zeros((), inputs.dtype)
        )

    def random_uniform(
        self,
        shape: Shape,
        minval: float = 0,
        maxval: float | None = None,
        dtype: tf.DType = None,
        **_: object,
    ) -> tf.Tensor:
        dtype, bounds = tf.as_dtype(dtype or tf.float32), (minval, 1 if maxval is None else maxval)
        if dtype.is_integer:  # By way of a float, the low bits of a large number would all be zero.
            low, high, bits = (tf.cast(value, tf.int64) for value in (*bounds, self._bits(shape)))
            return tf.cast(low + bits % (high - low), dtype)
        low, high = (tf.cast(value, tf.float32) for value in bounds)
        return tf.cast(low + (high - low) * self._uniform(shape), dtype)

    def random_normal(
        self,
        shape: Shape,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: tf.DType = None,
        **_: object,
    ) -> tf.Tensor:
        return tf.cast(mean + stddev * tf.math.ndtri(self._uniform(shape)), dtype or tf.float32)

    def make_seed_for_stateless_op(self) -> tf.Tensor:
        return tf.cast(self._uniform([2]) * 2**23, tf.int64)

    def make_legacy_seed(self) -> None:
        return None


class KeyedDraws(Draws):
    """Numbers that follow from a seed and a key. Make one for each call of a model."""

    def __init__(self, seed: int, key: RandomKey) -> None:
        self._seed = seed
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        # Counting the draws gives each layer, and each call of one, other numbers.
        self._draws = itertools.count()

    def _key_and_counter(self) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        round_number, client, step = (tf.cast(part, tf.int64) for part in self._key)
        key = self._seed * 2**32 + round_number
        for iteration in self._iterations():
            key = (key + tf.cast(iteration, tf.int64)) * _LARGE_ODD_NUMBER
        # Philox counts up from the low 40 bits, which no mask is large enough to leave.
        return key, [next(self._draws) * 2**40, client * 2**32 + step]

    def _iterations(self) -> list[tf.Tensor]:
        """Returns the counters of the model's own loops around this draw, such as one over time.

        The body of a loop is traced once, so without them each iteration would get the same
        numbers.
        """
        graph, counters = tf.compat.v1.get_default_graph(), []
        while graph is not self._graph and graph.building_function:
            if isinstance(graph, WhileBodyFuncGraph):
                counters.append(graph.get_operations()[0].outputs[0])
            graph = graph.outer_graph
        return counters


class FreshDraws(Draws):
    """Random numbers that differ on each run of the graph, and need no variable."""

    def _key_and_counter(self) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        key, *counter = tf.unstack(tf.random.uniform([3], 0, 2**62, tf.int64))
        return key, counter


class FixedDraws(Draws):
    """Random numbers that never change, so that two ways to run a model can be compared."""

    def _key_and_counter(self) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        return tf.constant(1, tf.int64), tf.zeros([2], tf.int64)
