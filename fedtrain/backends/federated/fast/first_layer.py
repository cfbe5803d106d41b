"""Faster arithmetic under XLA for a Dense layer that reads the model's input.

With small batches that layer takes most of a step, and most of that goes into moving its kernel
through the cache, not into multiplying. Both ways round that give the same weights, up to rounding.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from fedtrain.bridge import tf
from fedtrain.config import Config

_FEWEST_INPUTS = 256
_ROWS_PER_GROUP = 60


@dataclasses.dataclass(frozen=True)
class Transposed:
    """For few outputs. The kernel is kept as (outputs, inputs), and multiplied row by row.

    XLA turns a matrix-vector product into vector code that reads the kernel in place. For a matrix
    product it calls Eigen, which first repacks the kernel.
    """

    def product(self, kernel: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        rows = tf.split(x, x.shape[0])
        return tf.concat([tf.matmul(row, kernel, transpose_b=True) for row in rows], axis=0)

    def gradient(self, x: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
        return tf.matmul(slope, x, transpose_a=True)

    def of_same_norm(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient


class Group:
    """For many outputs. A few SGD steps read the kernel once and write it once.

    Each gradient is x^T slope for its batch x. So with X the group's batches end to end, the kernel
    is always

        W = a W_start + b W_global + X^T C,  and  x W = a x W_start + b x W_global + (x X^T) C.

    The small matrix C stands in for the kernel in the step: SGD, weight decay and the proximal term
    are linear, and act on it just as on W. The last two also move a and b.
    """

    def __init__(self, x: tf.Tensor, kernel: tf.Tensor, anchor: tf.Tensor | None) -> None:
        """`x` is (steps, batch size, inputs); `anchor` is W_global, under FedProx."""
        self.steps, batch, inputs = x.shape
        self._rows = tf.reshape(x, [-1, inputs])
        self._bases = [kernel] if anchor is None else [kernel, anchor]
        self.products = [tf.reshape(self._rows @ b, [self.steps, batch, -1]) for b in self._bases]
        gram = tf.matmul(self._rows, self._rows, transpose_b=True)
        self.gram = tf.reshape(gram, [self.steps, batch, -1])
        self.zeros = tf.zeros([self.steps * batch, kernel.shape[1]])

    def kernel(self, coefficients: tf.Tensor, a_and_b: tuple[Any, Any]) -> tf.Tensor:
        own = tf.matmul(self._rows, coefficients, transpose_a=True)
        return sum((share * basis for share, basis in zip(a_and_b, self._bases)), own)


@dataclasses.dataclass(frozen=True)
class GroupStep:
    group: Group
    index: tf.Tensor
    a_and_b: tuple[Any, Any]

    def product(self, coefficients: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        parts = zip(self.a_and_b, self.group.products)
        own = tf.gather(self.group.gram, self.index) @ coefficients
        return sum((share * tf.gather(product, self.index) for share, product in parts), own)

    def gradient(self, x: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
        placed = tf.one_hot(self.index, self.group.steps)[:, None, None] * slope
        return tf.reshape(placed, self.group.zeros.shape)

    def of_same_norm(self, gradient: tf.Tensor) -> tf.Tensor:
        """The norm of x^T slope, without forming it."""
        slope = tf.reduce_sum(tf.reshape(gradient, self.group.products[0].shape), axis=0)
        square = tf.reduce_sum(slope * (tf.gather(self.group.gram, self.index) @ gradient))
        return tf.sqrt(tf.maximum(square, 0.0))


Shortcut = Transposed | GroupStep


def pays_transposed(shape: tf.TensorShape, batch_size: int) -> bool:
    return shape[0] >= _FEWEST_INPUTS and shape[1] <= 16 and batch_size <= 16


def steps_per_group(shape: tf.TensorShape, batch_size: int, steps: int, config: Config) -> int:
    """1 where groups do not apply or do not pay. `steps` is how many a typical client takes."""
    is_large = shape[0] >= _FEWEST_INPUTS and shape[1] >= 64 and shape.num_elements() >= 2**16
    if not is_large or config.optimizer != "sgd" or config.scaffold:
        return 1
    return max(1, min(_ROWS_PER_GROUP // batch_size, steps))
