"""Adds up the gradients of a batch's rows, each clipped on its own, for DP-SGD.

A row whose gradient is not finite adds nothing, so that no row can end a client's round.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fedtrain.bridge import Weights, graphs, layers, tf
from fedtrain.bridge.chains import dense_chain
from fedtrain.bridge.installed import keras
from fedtrain.bridge.network import Network
from fedtrain.bridge.patching import replacing
from fedtrain.bridge.randomness import Draws, FixedDraws

if TYPE_CHECKING:
    from tensorflow.python.ops.parallel_for.pfor import WrappedTensor, _PforInput

# This maps a batch's targets and outputs to each row's loss, and its gradient by the outputs.
RowLosses = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

pfor = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")  # A function hides it.
_OF_FILTERS = "Conv2DBackpropFilter"
_TENSORFLOWS_FILTERS = pfor._pfor_converter_registry[_OF_FILTERS]
_TRIAL_ROWS = 1009  # No other axis of a model is likely to have this length.
_MOST_DENSE_ROWS, _MOST_VALUES = 4096, 2**22


class _Factors(NamedTuple):
    """A row's gradient of a kernel is the outer product of these, and that of a bias its deltas."""

    inputs: tf.Tensor | None
    deltas: tf.Tensor


class RowGradients:
    """Chooses among three ways to the same sum. Its methods are to be traced within `pure`.

    Attributes:
      method: "dense" takes each row's norm from the layers' inputs and deltas, and forms no row's
        gradient (Goodfellow, 2015). "vectorized" forms those of many rows at once. "loop" takes a
        row at a time, since TensorFlow cannot vectorise the gradient of a recurrent layer's loop.
      rows_at_once: how many rows `clipped_sum` should be given, to keep its memory bounded.
    """

    def __init__(self, network: Network, input_shape: tuple[int, ...], losses: RowLosses) -> None:
        self._network, self._losses = network, losses
        self.method = _method(network, input_shape)
        weights = sum(v.shape.num_elements() for v in network.variables[: network.num_trainable])
        by_method = {"dense": _MOST_DENSE_ROWS, "vectorized": max(1, _MOST_VALUES // weights)}
        self.rows_at_once = min(by_method.get(self.method, 1), _MOST_DENSE_ROWS)

    def clipped_sum(
        self,
        weights: Weights,
        x: tf.Tensor,
        y: tf.Tensor,
        draws: Callable[[tf.Tensor], Draws],
        clip_norm: float,
    ) -> Weights:
        """Returns the sum for some rows. `draws` gives the random layers' numbers from a row on."""
        network = self._network

        def gradients(weights: Weights, x: tf.Tensor, y: tf.Tensor, row: tf.Tensor) -> Weights:
            losses = functools.partial(self._losses, y)
            return network.training_pass(weights, x, draws(row), losses).gradients

        if self.method == "dense":
            factors = list(map(_factors_of, gradients(weights, x, y, tf.constant(0))))
            return _sum_of_products(factors, clip_norm)  # type: ignore[arg-type]
        if self.method == "loop":
            by_row = tuple(each[None] for each in gradients(weights, x, y, tf.constant(0)))
            return _sum_of_rows(by_row, clip_norm)
        if keras.ASSIGNS_VARIABLES:  # An assignment within the map would be repeated for each row.
            network.set_weights(weights)

        def of_row(row: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> Weights:
            own = network.variables if keras.ASSIGNS_VARIABLES else tuple(map(tf.identity, weights))
            return gradients(own, row[0][None], row[1][None], row[2])

        rows = (x, y, tf.range(tf.shape(x)[0]))
        converters = pfor._pfor_converter_registry
        with replacing(
            pfor, "_pfor_converter_registry", converters | {_OF_FILTERS: _filters_by_row}
        ):
            return _sum_of_rows(tf.vectorized_map(of_row, rows, warn=False), clip_norm)


def _filters_by_row(given: _PforInput) -> WrappedTensor:
    """Vectorises a convolution's gradient as products of patches. TensorFlow would loop."""
    (x, x_is_by_row, _), (deltas, is_by_row, _) = given.input(0), given.input(2)
    shape, padding = given.op.outputs[0].shape, given.get_attr("padding").decode()
    is_plain = given.get_attr("data_format") == b"NHWC" and padding in ("SAME", "VALID")
    if not (is_plain and x_is_by_row and is_by_row and shape[2] == x.shape[-1] and x.shape[1] == 1):
        return _TENSORFLOWS_FILTERS(given)
    steps = (given.get_attr(name) for name in ("strides", "dilations"))
    patches = tf.image.extract_patches(x[:, 0], [1, *shape[:2], 1], *steps, padding)
    rows = tf.shape(x)[0]
    flat = (tf.reshape(each, [rows, -1, each.shape[-1]]) for each in (patches, deltas))
    return pfor.wrap(tf.reshape(tf.matmul(*flat, transpose_a=True), [-1, *shape]), True)


def _method(network: Network, input_shape: tuple[int, ...]) -> str:
    are_products = []

    def training_pass(x: tf.Tensor, *weights: tf.Tensor) -> Weights:
        found = network.training_pass(weights, x, FixedDraws(), lambda out: (out, out)).gradients
        for factors in map(_factors_of, found):
            are_products.append(factors is not None and factors.deltas.shape[0] == _TRIAL_ROWS)
        return found

    specs = (tf.TensorSpec(variable.shape) for variable in network.variables)
    traced = graphs.trace(training_pass, tf.TensorSpec([_TRIAL_ROWS, *input_shape]), *specs)
    # The sum over rows holds each row's own gradient only if it is proven that no layer mixes them.
    if all(are_products) and (
        layers.tolerates_padding(network.model) or dense_chain(network, input_shape)
    ):
        return "dense"
    return (
        "loop" if any("While" in name for name in graphs.operation_types(traced)) else "vectorized"
    )


def _factors_of(gradient: tf.Tensor) -> _Factors | None:
    """Reads off the graph from what a gradient was summed over the rows, if that is all it is."""
    operation = gradient.op
    while operation.type in ("EnsureShape", "Identity", "Reshape"):
        operation = operation.inputs[0].op
    inputs = list(operation.inputs)
    if operation.type == "MatMul" and operation.get_attr("transpose_a"):
        is_plain = (
            not operation.get_attr("transpose_b") and operation.outputs[0].shape == gradient.shape
        )
        return _Factors(*inputs) if is_plain else None
    if operation.type in ("BiasAddGrad", "Sum") and inputs[0].shape[1:] == gradient.shape:
        return _Factors(None, inputs[0]) if gradient.shape.rank == 1 else None
    return None


def _scales(squared_norms: tf.Tensor, clip_norm: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns what clips each row's gradient, and whether that is finite, as columns."""
    is_finite = tf.math.is_finite(squared_norms)
    scales = clip_norm / tf.maximum(tf.sqrt(squared_norms), clip_norm)
    return tf.where(is_finite, scales, 0.0)[:, None], is_finite[:, None]


def _squares(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), axis=1)


def _sum_of_products(each: Sequence[_Factors], clip_norm: float) -> Weights:
    squared_norms = tf.add_n(
        [_squares(deltas) * (1 if inputs is None else _squares(inputs)) for inputs, deltas in each]
    )
    scales, is_finite = _scales(squared_norms, clip_norm)

    def summed(inputs: tf.Tensor | None, deltas: tf.Tensor) -> tf.Tensor:
        scaled = tf.math.multiply_no_nan(deltas, scales)
        if inputs is None:
            return tf.reduce_sum(scaled, axis=0)
        return tf.matmul(_finite_rows(inputs, is_finite), scaled, transpose_a=True)

    return tuple(summed(*factors) for factors in each)


def _finite_rows(rows: tf.Tensor, is_finite: tf.Tensor) -> tf.Tensor:
    return tf.cond(tf.reduce_all(is_finite), lambda: rows, lambda: tf.where(is_finite, rows, 0.0))


def _sum_of_rows(by_row: Weights, clip_norm: float) -> Weights:
    flat = [tf.reshape(each, [-1, each.shape[1:].num_elements()]) for each in by_row]
    scales, is_finite = _scales(tf.add_n(list(map(_squares, flat))), clip_norm)
    sums = (tf.matmul(scales, _finite_rows(each, is_finite), transpose_a=True) for each in flat)
    return tuple(tf.reshape(total, each.shape[1:]) for total, each in zip(sums, by_row))
