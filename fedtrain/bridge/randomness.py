"""Makes Keras' random layers a function of (seed, round, client, step), on every engine.

TensorFlow's own stateless floats differ between graph mode and XLA, and Keras falls back to
stateful operations inside TFF. Raw Philox bits are the same everywhere, so everything is made
from those.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from fedtrain.bridge import tf

# A key consists of the round, the client and the step.
RandomKey = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
Shape: TypeAlias = "Sequence[int] | tf.Tensor"


class _KeyedGenerator:
    """Stands in for the private `_random_generator` of Keras' random layers."""

    def __init__(self, seed: int, key: RandomKey) -> None:
        self._seed = seed
        self._key = key
        # Counting the draws gives each layer, and each call of one, other numbers.
        self._draws = itertools.count()

    def _uniform(self, shape: Shape) -> tf.Tensor:
        round_number, client, step = (tf.cast(part, tf.int64) for part in self._key)
        key = self._seed * 2**32 + round_number
        # Philox counts up from the low 40 bits, which no mask is large enough to leave.
        counter = [next(self._draws) * 2**40, client * 2**32 + step]
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=tf.cast(shape, tf.int32),
            key=tf.cast([key], tf.uint64),
            counter=tf.cast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.uint32,
        )
        return (tf.cast(tf.bitwise.right_shift(bits, 9), tf.float32) + 0.5) / 2**23

    def dropout(self, inputs: tf.Tensor, rate: float, noise_shape: Shape = None) -> tf.Tensor:
        shape = tf.shape(inputs) if noise_shape is None else noise_shape
        return tf.where(
            self._uniform(shape) >= rate, inputs / (1 - rate), tf.zeros((), inputs.dtype)
        )

    def random_uniform(
        self,
        shape: Shape,
        minval: float = 0.0,
        maxval: float | None = None,
        dtype: tf.DType = None,
        **_: object,
    ) -> tf.Tensor:
        low, high = (
            tf.cast(minval, tf.float32),
            tf.cast(1 if maxval is None else maxval, tf.float32),
        )
        values = low + (high - low) * self._uniform(shape)
        dtype = tf.as_dtype(dtype or tf.float32)
        return tf.cast(tf.floor(values) if dtype.is_integer else values, dtype)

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


@contextlib.contextmanager
def keyed_randomness(model: tf.keras.Model, seed: int, key: RandomKey) -> Iterator[None]:
    """While tracing in this block, the model draws from `seed` and (round, client, step)."""
    generator = _KeyedGenerator(seed, key)
    layers = [layer for layer in (model, *model.submodules) if "_random_generator" in vars(layer)]
    originals = [layer._random_generator for layer in layers]
    try:
        for layer in layers:
            vars(layer)["_random_generator"] = generator
        yield
    finally:
        for layer, original in zip(layers, originals, strict=True):
            vars(layer)["_random_generator"] = original
