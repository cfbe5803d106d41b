"""Faster arithmetic under XLA for a Dense layer that reads the model's input.

With small batches that layer takes most of a step, and most of that time goes into moving its
kernel through the cache, not into multiplying. Both ways round that hold the kernel in another
form, and multiply by it themselves.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

from fedtrain.backends.federated.client import Assignment, Batch, LocalModel, Setup
from fedtrain.backends.federated.fast.steps import Chunk, PaddedSteps
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.graphs import loop
from fedtrain.bridge.layers import FirstDense
from fedtrain.bridge.network import TrainingPass
from fedtrain.data.tables.encoding import expand

_FEWEST_INPUTS = 256
_ROWS_PER_GROUP = 60

_Factors = tuple[tf.Tensor, tf.Tensor]  # These are a and b in the docstring of `GroupedSteps`.


def pays_transposed(first: FirstDense, batch_size: int) -> bool:
    inputs, outputs = first.layer.kernel.shape
    return inputs >= _FEWEST_INPUTS and outputs <= 16 and batch_size <= 16


def group_size(first: FirstDense, batch_size: int, typical_steps: int) -> int:
    """How many steps to group; 1 where groups do not pay."""
    inputs, outputs = first.layer.kernel.shape
    if inputs < _FEWEST_INPUTS or outputs < 64 or inputs * outputs < 2**16:
        return 1
    return max(1, min(_ROWS_PER_GROUP // batch_size, typical_steps))


def _with_kernel(
    weights: Weights, first: FirstDense, change: Callable[[tf.Tensor], tf.Tensor]
) -> Weights:
    return tuple(change(w) if i == first.kernel_index else w for i, w in enumerate(weights))


class _OwnProduct(PaddedSteps, abc.ABC):
    """Hands the layer its input's product with the kernel, instead of letting Keras form it."""

    def __init__(self, setup: Setup, batch_size: int | None, first: FirstDense) -> None:
        super().__init__(setup, batch_size)
        self._first = first

    @abc.abstractmethod
    def _product(self, kernel: tf.Tensor, x: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def _kernel_gradient(self, x: tf.Tensor, product_gradient: tf.Tensor) -> tf.Tensor: ...

    def training_pass(
        self,
        weights: Weights,
        batch: Batch,
        assignment: Assignment,
        step: tf.Tensor,
        stand_ins: dict[int, tf.Tensor] | None = None,
    ) -> TrainingPass:
        first, x = self._first, tf.reshape(batch.x, [self.batch_size, -1])
        product = self._product(weights[first.kernel_index], x)
        with first.given_product(product):
            stand_ins = {first.kernel_index: product}
            result = super().training_pass(weights, batch, assignment, step, stand_ins)
        gradients = _with_kernel(result.gradients, first, lambda g: self._kernel_gradient(x, g))
        return result._replace(gradients=gradients)


class TransposedSteps(_OwnProduct):
    """Keeps a kernel with few outputs as (outputs, inputs), and multiplies it row by row.

    XLA turns a matrix-vector product into vector code that reads the kernel in place. For a matrix
    product it calls Eigen, which first repacks the kernel.
    """

    fast_paths = PaddedSteps.fast_paths | {"transposed"}

    def to_layout(self, weights: Weights) -> Weights:
        return _with_kernel(weights, self._first, tf.transpose)

    from_layout = to_layout

    def _product(self, kernel: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        rows = tf.split(x, x.shape[0])
        return tf.concat([tf.matmul(row, kernel, transpose_b=True) for row in rows], axis=0)

    def _kernel_gradient(self, x: tf.Tensor, product_gradient: tf.Tensor) -> tf.Tensor:
        return tf.matmul(product_gradient, x, transpose_a=True)


class GroupedSteps(PaddedSteps):
    """Takes a few steps of SGD with one read and one write of a kernel that has many outputs.

    The kernel's gradient is x^T d, for a batch x and the gradient d of their product. So, with X
    the group's batches end to end, the kernel is always

        W = a W_start + b W_global + X^T C,  and  x W = a x W_start + b x W_global + (x X^T) C.

    The small matrix C takes the kernel's place in the step. SGD, weight decay and the proximal term
    are linear, and act on it just as on W. The last two also move a and b.
    """

    fast_paths = PaddedSteps.fast_paths | {"grouped"}

    def __init__(self, setup: Setup, batch_size: int, first: FirstDense, size: int) -> None:
        super().__init__(setup, batch_size)
        self._first = first
        self._size = size

    def run(
        self,
        local: LocalModel,
        assignment: Assignment,
        chunk: Chunk,
        origin: tf.Tensor,
        first: tf.Tensor,
        end: tf.Tensor,
    ) -> LocalModel:
        def one_group(start: tf.Tensor, now: LocalModel) -> LocalModel:
            stop = tf.minimum(start + self._size, end)
            return self._run_group(now, assignment, chunk, origin, start, stop)

        return loop(first, end, one_group, local, self._size)

    def _run_group(
        self,
        local: LocalModel,
        assignment: Assignment,
        chunk: Chunk,
        origin: tf.Tensor,
        start: tf.Tensor,
        stop: tf.Tensor,
    ) -> LocalModel:
        setup, first, broadcast = self.setup, self._first, assignment.broadcast
        x = tf.gather(chunk.x, tf.minimum(start + tf.range(self._size), stop - 1))
        x = expand(setup.schema, tf.reshape(x, [-1, *setup.schema.stored_shape]))
        models = [local.weights, broadcast.weights] if setup.settings.proximal else [local.weights]
        kernels = [weights[first.kernel_index] for weights in models]
        group = _Group(tf.reshape(x, [self._size, self.batch_size, -1]), kernels)

        # In the terms of C, both the starting kernel and the global one are zero.
        def as_zeros(weights: Weights) -> Weights:
            return _with_kernel(weights, first, lambda _: group.zeros)

        assignment = assignment._replace(
            broadcast=broadcast._replace(weights=as_zeros(broadcast.weights))
        )
        towards_global = assignment.learning_rate * broadcast.mu
        retained = 1 - assignment.learning_rate * setup.settings.weight_decay - towards_global

        def one_step(
            index: tf.Tensor, state: tuple[LocalModel, _Factors]
        ) -> tuple[LocalModel, _Factors]:
            now, (a, b) = state
            within = _StepInGroup(setup, self.batch_size, first, group, index - start, (a, b))
            now = within.step(now, self.batch(chunk, index), assignment, index - origin)
            return now, (retained * a, retained * b + towards_global)

        local = local._replace(weights=as_zeros(local.weights))
        local, factors = loop(start, stop, one_step, (local, (1.0, 0.0)))
        weights = _with_kernel(local.weights, first, lambda c: group.kernel(c, factors))
        return local._replace(weights=weights)


class _Group:
    """The products that are formed once for all the steps of a group."""

    def __init__(self, x: tf.Tensor, kernels: list[tf.Tensor]) -> None:
        """`x` is (steps, batch size, inputs). `kernels` has W_start, and under FedProx W_global."""
        self.steps, batch_size, inputs = x.shape
        self._rows, self._kernels = tf.reshape(x, [-1, inputs]), kernels
        by_step = [self.steps, batch_size, -1]
        self.products = [tf.reshape(self._rows @ kernel, by_step) for kernel in kernels]
        self.gram = tf.reshape(tf.matmul(self._rows, self._rows, transpose_b=True), by_step)
        self.zeros = tf.zeros([self.steps * batch_size, kernels[0].shape[1]])

    def kernel(self, coefficients: tf.Tensor, factors: _Factors) -> tf.Tensor:
        learnt = tf.matmul(self._rows, coefficients, transpose_a=True)
        return sum((factor * kernel for factor, kernel in zip(factors, self._kernels)), learnt)


class _StepInGroup(_OwnProduct):
    def __init__(
        self,
        setup: Setup,
        batch_size: int | None,
        first: FirstDense,
        group: _Group,
        index: tf.Tensor,
        factors: _Factors,
    ) -> None:
        super().__init__(setup, batch_size, first)
        self._group, self._index, self._factors = group, index, factors

    def _product(self, kernel: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        parts = zip(self._factors, self._group.products)
        learnt = tf.gather(self._group.gram, self._index) @ kernel
        return sum((factor * tf.gather(product, self._index) for factor, product in parts), learnt)

    def _kernel_gradient(self, x: tf.Tensor, product_gradient: tf.Tensor) -> tf.Tensor:
        placed = tf.one_hot(self._index, self._group.steps)[:, None, None] * product_gradient
        return tf.reshape(placed, self._group.zeros.shape)

    def gradient_norm(self, gradients: Weights) -> tf.Tensor:
        return self.norm(_with_kernel(gradients, self._first, self._kernel_gradient_norm))

    def _kernel_gradient_norm(self, gradient: tf.Tensor) -> tf.Tensor:
        """The norm of x^T d, without forming it."""
        d = tf.reduce_sum(tf.reshape(gradient, self._group.products[0].shape), axis=0)
        square = tf.reduce_sum(d * (tf.gather(self._group.gram, self._index) @ gradient))
        return tf.sqrt(tf.maximum(square, 0.0))
