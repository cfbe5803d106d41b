"""Keras' LSTM and GRU with as little as possible inside the loop over time.

Keras multiplies the input by its kernel at each position, and its gradient forms both kernels'
gradients at each. With a batch's few rows those products are slow. Here each is one large product
outside the loop, and so are all the factors of the chain rule that the forward pass determines.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from fedtrain.backends.federated.client import Assignment, Batch
from fedtrain.backends.federated.fast.steps import ChunkSteps
from fedtrain.bridge import Weights, layers, tf
from fedtrain.bridge.graphs import loop
from fedtrain.bridge.network import TrainingPass
from fedtrain.bridge.patching import replacing_call

_Tensors = Sequence[tf.Tensor]
_MOST_NATIVE_ROWS = 64  # In larger batches, rearranging the kernel at each time matters little.


class RecurrentSteps(ChunkSteps):
    fast_paths = ChunkSteps.fast_paths | {"recurrent"}

    def training_pass(
        self, weights: Weights, batch: Batch, assignment: Assignment, step: tf.Tensor
    ) -> TrainingPass:
        with contextlib.ExitStack() as stack:
            for layer in covered_layers(self.setup.network.model):
                stack.enter_context(
                    replacing_call(layer, functools.partial(_call, layer, self.lstm))
                )
            result = super().training_pass(weights, batch, assignment, step)
        return result

    @staticmethod
    def lstm(projected: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _lstm(projected, kernel)


class NativeRecurrentSteps(RecurrentSteps):
    """Hands an LSTM's loops over time to `lstm_loops`, so it runs only in this process."""

    fast_paths = RecurrentSteps.fast_paths | {"native_lstm"}

    @staticmethod
    def lstm(projected: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _native_lstm(projected, kernel)


def covered_layers(model: tf.keras.Model) -> list[layers.Layer]:
    """Returns the LSTM and GRU layers that have Keras' default arithmetic."""
    activations = tf.keras.activations
    return [
        layer
        for layer in layers.all_layers(model)
        if type(layer) in (tf.keras.layers.LSTM, tf.keras.layers.GRU)
        and layer.activation is activations.tanh
        and layer.recurrent_activation is activations.sigmoid
        and layer.use_bias
        and getattr(layer, "reset_after", True)
        and layer.compute_dtype == "float32"
        and not (layer.dropout or layer.recurrent_dropout or layer.stateful or layer.return_state)
        and not getattr(layer, "time_major", False)
    ]


def suits_native_lstm(model: tf.keras.Model, rows_per_step: int) -> bool:
    """Returns whether a model has an LSTM that sees no mask, on a machine without a GPU."""
    makes_masks = (
        isinstance(layer, tf.keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in layers.all_layers(model)
    )
    return (
        any(isinstance(layer, tf.keras.layers.LSTM) for layer in covered_layers(model))
        and not any(makes_masks)
        and rows_per_step <= _MOST_NATIVE_ROWS
        and not tf.config.get_visible_devices("GPU")
    )


def _call(
    layer: layers.Layer,
    lstm: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    x: tf.Tensor,
    *arguments: object,
    **keywords: object,
) -> tf.Tensor:
    others = [value for name, value in keywords.items() if name != "training" and value is not None]
    if arguments or others or not tf.is_tensor(x):  # A mask or a first state is left to Keras.
        return type(layer).call(layer, x, *arguments, **keywords)
    cell = layer.cell
    kernel, recurrent_kernel, bias = map(
        tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel, cell.bias)
    )
    by_time = tf.transpose(x[:, ::-1] if layer.go_backwards else x, [1, 0, 2])
    projected = _rows(by_time) @ kernel
    shape = tf.concat([tf.shape(by_time)[:2], kernel.shape[1:]], axis=0)
    projected = tf.ensure_shape(tf.reshape(projected, shape), [*by_time.shape[:2], kernel.shape[1]])
    if isinstance(layer, tf.keras.layers.LSTM):
        states = lstm(projected + bias, recurrent_kernel)
    else:
        states = _gru(projected + bias[0], recurrent_kernel, bias[1])
    return tf.transpose(states, [1, 0, 2]) if layer.return_sequences else states[-1]


@tf.custom_gradient
def _lstm(projected: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., _Tensors]]:
    """Runs an LSTM on inputs that are already multiplied by its kernel. Time is the first axis."""
    zeros = tf.zeros_like(projected[0, :, : kernel.shape[0]])

    def forward(given: _Tensors, state: _Tensors) -> _Tensors:
        output, cell, _ = state
        sums = given[0] + output @ kernel
        i, f, g, o = _lstm_gates(sums)
        cell = f * cell + i * g
        return o * tf.tanh(cell), cell, sums

    outputs, cells, sums = _scan(forward, [projected], (zeros, zeros, projected[0]))

    def gradients(upstream: tf.Tensor) -> _Tensors:
        (i, f, g, o), squashed, transposed = _lstm_gates(sums), tf.tanh(cells), tf.transpose(kernel)
        by_gates = [g * i * (1 - i), _earlier(cells) * f * (1 - f), i * (1 - g * g)]
        by_sums = tf.concat([*by_gates, squashed * o * (1 - o)], axis=-1)

        def backward(given: _Tensors, later: _Tensors) -> _Tensors:
            from_above, output_by_cell, forget, factors = given
            of_output = from_above + later[0] @ transposed
            of_cell = later[1] + of_output * output_by_cell
            return tf.concat([of_cell] * 3 + [of_output], axis=-1) * factors, of_cell * forget

        given = [upstream, o * (1 - squashed * squashed), f, by_sums]
        of_sums, _ = _scan(backward, given, (tf.zeros_like(projected[0]), zeros), backwards=True)
        return of_sums, tf.matmul(_rows(_earlier(outputs)), _rows(of_sums), transpose_a=True)

    return outputs, gradients


@tf.custom_gradient
def _native_lstm(
    projected: tf.Tensor, kernel: tf.Tensor
) -> tuple[tf.Tensor, Callable[..., _Tensors]]:
    from fedtrain.backends.federated.fast import lstm_loops  # Other runs need not import Numba.

    lstm_loops.load_machine_code()
    outputs, *kept = tf.numpy_function(lstm_loops.forward, [projected, kernel], [tf.float32] * 3)
    outputs = tf.ensure_shape(outputs, [*projected.shape[:2], kernel.shape[0]])

    def gradients(upstream: tf.Tensor) -> _Tensors:
        of_sums = tf.numpy_function(lstm_loops.backward, [upstream, kernel, *kept], tf.float32)
        of_sums = tf.ensure_shape(of_sums, projected.shape)
        return of_sums, tf.matmul(_rows(_earlier(outputs)), _rows(of_sums), transpose_a=True)

    return outputs, gradients


def _lstm_gates(sums: tf.Tensor) -> _Tensors:
    """Returns the input gate, the forget gate, the candidate and the output gate."""
    i, f, g, o = tf.split(sums, 4, axis=-1)
    return tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)


@tf.custom_gradient
def _gru(
    projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, Callable[..., _Tensors]]:
    """Runs a GRU as `_lstm` runs an LSTM. `bias` is that of the recurrent product."""
    zeros = tf.zeros_like(projected[0, :, : kernel.shape[0]])

    def forward(given: _Tensors, state: _Tensors) -> _Tensors:
        recurrent = state[0] @ kernel + bias
        z, _, n = _gru_gates(given[0], recurrent)
        return n + z * (state[0] - n), recurrent

    outputs, recurrent = _scan(forward, [projected], (zeros, projected[0]))

    def gradients(upstream: tf.Tensor) -> _Tensors:
        (z, r, n), before = _gru_gates(projected, recurrent), _earlier(outputs)
        by_candidate, transposed = (1 - z) * (1 - n * n), tf.transpose(kernel)
        by_reset = by_candidate * tf.split(recurrent, 3, axis=-1)[2] * r * (1 - r)
        by_gates = [(before - n) * z * (1 - z), by_reset]
        by_recurrent = tf.concat([*by_gates, by_candidate * r], axis=-1)

        def backward(given: _Tensors, later: _Tensors) -> _Tensors:
            from_above, update, factors = given
            of_output = from_above + later[1]
            through_gates = (tf.tile(of_output, [1, 3]) * factors) @ transposed
            return of_output, of_output * update + through_gates

        of_outputs, _ = _scan(backward, [upstream, z, by_recurrent], (zeros, zeros), backwards=True)
        tiled = tf.tile(of_outputs, [1, 1, 3])
        of_recurrent = _rows(tiled * by_recurrent)
        return (
            tiled * tf.concat([*by_gates, by_candidate], axis=-1),
            tf.matmul(_rows(before), of_recurrent, transpose_a=True),
            tf.reduce_sum(of_recurrent, axis=0),
        )

    return outputs, gradients


def _gru_gates(projected: tf.Tensor, recurrent: tf.Tensor) -> _Tensors:
    """Returns the update gate, the reset gate and the candidate."""
    (xz, xr, xn), (hz, hr, hn) = tf.split(projected, 3, axis=-1), tf.split(recurrent, 3, axis=-1)
    reset = tf.sigmoid(xr + hr)
    return tf.sigmoid(xz + hz), reset, tf.tanh(xn + reset * hn)


def _scan(
    step: Callable[[_Tensors, _Tensors], _Tensors],
    sequences: _Tensors,
    state: _Tensors,
    backwards: bool = False,
) -> _Tensors:
    """Repeats `state = step(each sequence at this time, state)`, and stacks each of its parts."""
    length = tf.shape(sequences[0])[0]

    def one_time(
        count: tf.Tensor, so_far: tuple[_Tensors, list[tf.TensorArray]]
    ) -> tuple[_Tensors, list[tf.TensorArray]]:
        time = length - 1 - count if backwards else count
        now = step([sequence[time] for sequence in sequences], so_far[0])
        now = tuple(tf.ensure_shape(new, old.shape) for new, old in zip(now, state))
        return now, [stack.write(time, part) for stack, part in zip(so_far[1], now)]

    stacks = [tf.TensorArray(tf.float32, length, element_shape=part.shape) for part in state]
    _, stacks = loop(0, length, one_time, (state, stacks))
    return [
        tf.ensure_shape(stack.stack(), [sequences[0].shape[0], *part.shape])
        for stack, part in zip(stacks, state)
    ]


def _earlier(sequence: tf.Tensor) -> tf.Tensor:
    """Shifts a sequence one step later in time, and puts zeros first."""
    return tf.concat([tf.zeros_like(sequence[:1]), sequence[:-1]], axis=0)


def _rows(sequence: tf.Tensor) -> tf.Tensor:
    return tf.reshape(sequence, [-1, sequence.shape[-1]])
