"""Clients' SGD on a chain of dense layers, as loops that Numba compiles to machine code.

For small steps TensorFlow spends more time on calling its operations than on arithmetic. Here a
block's steps are one call, which reads the examples where they lie and does not hold the GIL.

A kernel is kept as (units, inputs), so every inner loop runs along memory, a vector at a time.
The three products take five rows and two units at a time, which then stay in registers. Padding,
which always holds zeros, makes the shapes fit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedtrain.backends.federated.fast import vectors
from fedtrain.backends.federated.fast.arithmetic import (
    ROWS_AT_ONCE,
    Five,
    each_plus_product,
    exp,
    five_repeated,
    five_vectors,
    sigmoid,
)
from fedtrain.backends.federated.fast.compiling import compiled
from fedtrain.backends.federated.fast.vectors import (
    GROUP,
    GROUPS,
    load,
    load_in_each_group,
    load_of_rows,
    plus_product,
    repeated,
    store,
)

UNITS_AT_ONCE = 2
ACTIVATIONS = ("linear", "relu", "tanh", "sigmoid")
_LINEAR, _RELU, _TANH, _SIGMOID = range(len(ACTIVATIONS))
TASKS = ("classification", "regression", "multilabel")
_CLASSIFICATION, _REGRESSION, _MULTILABEL = range(len(TASKS))

_ZERO, _ONE = np.float32(0), np.float32(1)
_ROWS_PER_TILE = 4 * ROWS_AT_ONCE  # So many rows stay in the cache while a kernel passes by.


class Layers(NamedTuple):
    """The shapes and activations of the chain. Each array has an entry for each layer.

    Attributes:
      units: the real units, without padding.
      widths: the padded width of the model's input, and then that of each layer's output.
      starts: where a layer's kernel starts among the flat weights, and at last where they end.
      bias_starts: where its bias starts, which is where its kernel ends.
    """

    units: np.ndarray
    widths: np.ndarray
    starts: np.ndarray
    bias_starts: np.ndarray
    activations: np.ndarray
    has_bias: np.ndarray


class Rows(NamedTuple):
    """The whole data set. Of `pixels` and `values`, and of `classes` and `targets`, one is empty.

    Attributes:
      places: for each stored value of a table's row, the input that it fills or counts from.
      is_index: which stored values are indices, which put a 1 at their place.
      is_bits: which are whole numbers whose bits fill the inputs from their place on.
      row_width: the number of inputs that one stored row fills.
      window: the number of consecutive rows in one example, which is named after the last.
      label_places: where in a window's row the numeric labels are. Each has its missing indicator
        next.
    """

    pixels: np.ndarray
    pixel_scale: np.float32
    values: np.ndarray
    places: np.ndarray
    is_index: np.ndarray
    is_bits: np.ndarray
    row_width: int
    window: int
    label_places: np.ndarray
    classes: np.ndarray
    targets: np.ndarray


class Rule(NamedTuple):
    """The loss and the settings of a step. A `clip_norm` of 0 stands for none."""

    task: int
    class_weights: np.ndarray
    has_row_weights: bool
    rate: np.float32
    stability_guard: bool
    clip_norm: np.float32
    weight_decay: np.float32


class Clients(NamedTuple):
    """The work of a block, as `messages.Block` describes it.

    Attributes:
      starts: the flat weights that each client starts from, or one row for all.
      slopes: by client, layer, and kernel or bias: the factor of (weight - start) in the gradient.
      offsets: what is added to each client's every gradient. Without any it has no rows.
      ends: takes each client's weights after its steps. Without rows, only their sum is formed.
    """

    batches: np.ndarray
    batch_sizes: np.ndarray
    first_steps: np.ndarray
    weights: np.ndarray
    flips_labels: np.ndarray
    starts: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray
    ends: np.ndarray


class Workspace(NamedTuple):
    """The scratch buffers and the results of a call of `train`. They start as zeros.

    Attributes:
      values: a batch's input and each layer's output, each as wide as the widest.
      deltas: the gradient by each of those, times -rate. So a kernel's gradient can be added
        straight to the kernel, and need not be formed.
      scores: the batch's outputs end to end, for the softmax.
      change: where a step is gathered if it must be clipped. Otherwise this is `weights`.
      total: takes the weighted sum of the finite updates.
      losses: takes each client's summed loss.
      examples: takes the number of examples in each client's steps.
      is_finite: takes whether each client's update and loss are finite.
    """

    values: np.ndarray
    deltas: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    change: np.ndarray
    total: np.ndarray
    losses: np.ndarray
    examples: np.ndarray
    is_finite: np.ndarray


_vectorised, _in_order, _inlined = compiled(may_reorder=True), compiled(), compiled(inline=True)


@_in_order
def _forward(
    x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, out: np.ndarray, rows: int
) -> None:
    """out = x @ kernel.T + bias"""
    zero = repeated(_ZERO)
    for tile in range(0, rows, _ROWS_PER_TILE):
        for next_unit in range(0, len(kernel), 2 * GROUPS):
            # Each register has a unit in each group. At the end, both may have the same units.
            units = next_unit, min(next_unit + GROUPS, len(kernel) - GROUPS)
            for r in range(tile, min(tile + _ROWS_PER_TILE, rows), ROWS_AT_ONCE):
                a = b = (zero, zero, zero, zero, zero)
                for i in range(0, kernel.shape[1], GROUP):
                    inputs = _five_in_each_group(x, r, i)
                    a = each_plus_product(a, inputs, load_of_rows(kernel, (units[0], i)))
                    b = each_plus_product(b, inputs, load_of_rows(kernel, (units[1], i)))
                for k in range(ROWS_AT_ONCE):
                    totals = vectors.sums(a[k], b[k])
                    for place in range(2 * GROUPS):
                        j = units[place // GROUPS] + place % GROUPS
                        out[r + k, j] = totals[place] + bias[j]


@_in_order
def _five_in_each_group(matrix: np.ndarray, r: int, i: int) -> Five:
    return (
        load_in_each_group(matrix, (r, i)), load_in_each_group(matrix, (r + 1, i)),
        load_in_each_group(matrix, (r + 2, i)), load_in_each_group(matrix, (r + 3, i)),
        load_in_each_group(matrix, (r + 4, i)),
    )  # fmt: skip


@_in_order
def _backward(deltas: np.ndarray, kernel: np.ndarray, out: np.ndarray, rows: int) -> None:
    """out = deltas @ kernel"""
    for r in range(0, rows, ROWS_AT_ONCE):
        for row in range(r, r + ROWS_AT_ONCE):
            _fill(out[row, : kernel.shape[1]], _ZERO)
        for j in range(0, len(kernel), UNITS_AT_ONCE):
            a, b = five_repeated(deltas, r, j), five_repeated(deltas, r, j + 1)
            for i in range(0, kernel.shape[1], vectors.WIDTH):
                totals = each_plus_product(five_vectors(out, r, i), a, load(kernel, (j, i)))
                totals = each_plus_product(totals, b, load(kernel, (j + 1, i)))
                for k in range(ROWS_AT_ONCE):
                    store(out, (r + k, i), totals[k])


@_in_order
def _add_product(deltas: np.ndarray, x: np.ndarray, kernel: np.ndarray, rows: int) -> None:
    """kernel += deltas.T @ x"""
    for tile in range(0, rows, _ROWS_PER_TILE):
        for j in range(0, len(kernel), UNITS_AT_ONCE):
            for r in range(tile, min(tile + _ROWS_PER_TILE, rows), ROWS_AT_ONCE):
                a, b = five_repeated(deltas, r, j), five_repeated(deltas, r, j + 1)
                for i in range(0, kernel.shape[1], vectors.WIDTH):
                    inputs = five_vectors(x, r, i)
                    _add_five_products(kernel, (j, i), a, inputs)
                    _add_five_products(kernel, (j + 1, i), b, inputs)


@_in_order
def _add_rows(deltas: np.ndarray, bias: np.ndarray, rows: int) -> None:
    """bias += deltas.sum(axis=0)"""
    for j in range(0, len(bias), vectors.WIDTH):
        total = repeated(_ZERO)
        for r in range(rows):
            total = plus_product(total, load(deltas, (r, j)), repeated(_ONE))
        store(bias, (j,), plus_product(load(bias, (j,)), total, repeated(_ONE)))


@_in_order
def _add_five_products(kernel: np.ndarray, index: tuple[int, int], a: Five, b: Five) -> None:
    """Adds five products to the kernel. They are summed first, so the weight is rounded once."""
    total = repeated(_ZERO)
    for k in range(ROWS_AT_ONCE):
        total = plus_product(total, a[k], b[k])
    store(kernel, index, plus_product(load(kernel, index), total, repeated(_ONE)))


@_in_order
def _fill(values: np.ndarray, value: np.float32) -> None:
    for i in range(len(values)):
        values[i] = value


@_in_order
def _add_scaled(total: np.ndarray, factor: np.float32, values: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@_in_order
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@_vectorised
def _sum_of_squares(values: np.ndarray) -> np.float32:
    total = _ZERO
    for i in range(len(values)):
        total += values[i] * values[i]
    return total


@_inlined
def _read_example(data: Rows, row: int, inputs: np.ndarray) -> None:
    """Does for one example what `encoding.expand` does in a graph."""
    if len(data.pixels):
        for i in range(data.pixels.shape[1]):
            inputs[i] = np.float32(data.pixels[row, i]) * data.pixel_scale
        return
    if not len(data.places):
        for i in range(data.values.shape[1]):
            inputs[i] = data.values[row, i]
        return
    _fill(inputs, _ZERO)
    for position in range(data.window):
        start, source = position * data.row_width, row - data.window + 1 + position
        for i in range(len(data.places)):
            value = data.values[source, i]
            if data.is_bits[i]:
                bits, place = int(value), start + data.places[i]
                while bits:
                    inputs[place] = bits & 1
                    bits, place = bits >> 1, place + 1
            elif not data.is_index[i]:
                inputs[start + data.places[i]] = value
            elif value >= 0:
                inputs[start + data.places[i] + int(value)] = _ONE
    last = (data.window - 1) * data.row_width
    for place in data.label_places:
        for start in range(last, -1, -data.row_width):
            if not inputs[start + place + 1]:
                inputs[last + place] = inputs[start + place]
                break


@_in_order
def _activate(values: np.ndarray, rows: int, units: int, activation: int) -> None:
    for r in range(rows):
        if activation == _RELU:
            for j in range(units):
                values[r, j] = _ZERO if values[r, j] < 0 else values[r, j]
        elif activation == _TANH:
            for j in range(units):
                values[r, j] = np.tanh(values[r, j])
        elif activation == _SIGMOID:
            for j in range(units):
                values[r, j] = sigmoid(values[r, j])


@_in_order
def _through_activation(
    deltas: np.ndarray, values: np.ndarray, rows: int, units: int, activation: int
) -> None:
    """Multiplies by the activation's derivative, which follows from its own `values`."""
    for r in range(rows):
        if activation == _RELU:
            for j in range(units):
                deltas[r, j] = deltas[r, j] if values[r, j] > 0 else _ZERO
        elif activation == _TANH:
            for j in range(units):
                deltas[r, j] *= _ONE - values[r, j] * values[r, j]
        elif activation == _SIGMOID:
            for j in range(units):
                deltas[r, j] *= values[r, j] * (_ONE - values[r, j])


@_in_order
def _softmax_loss(
    data: Rows, rule: Rule, workspace: Workspace, batch: np.ndarray, count: int, flips: bool
) -> float:
    """Returns the batch's summed cross entropy, and puts its gradients in the last deltas."""
    outputs, deltas = workspace.values[-1], workspace.deltas[-1]
    scores, loss = workspace.scores, 0.0
    for r in range(len(batch)):
        largest = outputs[r, 0]
        for j in range(count):
            largest = outputs[r, j] if outputs[r, j] > largest else largest
        for j in range(count):
            scores[r * count + j] = outputs[r, j] - largest
        loss -= float(scores[r * count + _class_of(data, rule, batch[r], count, flips)])
    for i in range(len(batch) * count):
        scores[i] = exp(scores[i])
    for r in range(len(batch)):
        total = _ZERO
        for j in range(count):
            total += scores[r * count + j]
        for j in range(count):
            deltas[r, j] = scores[r * count + j] * (_ONE / total)
        deltas[r, _class_of(data, rule, batch[r], count, flips)] -= _ONE
        loss += float(np.log(total))
    return loss


@_inlined
def _class_of(data: Rows, rule: Rule, row: int, count: int, flips: bool) -> int:
    label = int(data.targets[row, 0]) if rule.has_row_weights else int(data.classes[row])
    if not 0 <= label < count:  # Nothing else here checks an index.
        raise ValueError("A training row has a class that the model lacks.")
    return count - 1 - label if flips else label


@_in_order
def _loss_of_each_output(
    data: Rows, rule: Rule, workspace: Workspace, batch: np.ndarray, count: int, flips: bool
) -> float:
    """Like `_softmax_loss`, for the mean squared error or the mean cross entropy of labels."""
    outputs, deltas, loss = workspace.values[-1], workspace.deltas[-1], 0.0
    for r in range(len(batch)):
        for j in range(count):
            output, target = outputs[r, j], data.targets[batch[r], j]
            if np.isnan(target):  # This label is not known.
                deltas[r, j] = _ZERO
            elif rule.task == _REGRESSION:
                error = output + target if flips else output - target
                loss += float(error * error)
                deltas[r, j] = (error + error) / np.float32(count)
            else:
                target = _ONE - target if flips else target
                loss += float((_ZERO if output < 0 else output) - output * target)
                loss += float(np.log1p(exp(-abs(output))))
                deltas[r, j] = (sigmoid(output) - target) / np.float32(count)
    return loss / count


@_in_order
def _add_affine_terms(
    weights: np.ndarray, start: np.ndarray, decay: np.float32, slope: np.float32
) -> None:
    """Adds decay * weight + slope * (weight - start). Both factors come multiplied by -rate.

    Merged into one factor of the weight, they would lose their digits.
    """
    for i in range(len(weights)):
        weights[i] += decay * weights[i] + slope * (weights[i] - start[i])


@_inlined
def _kernel(flat: np.ndarray, layers: Layers, k: int) -> np.ndarray:
    inputs, size = layers.widths[k], layers.bias_starts[k] - layers.starts[k]
    return flat[layers.starts[k] : layers.bias_starts[k]].reshape((size // inputs, inputs))


@_inlined
def _bias(flat: np.ndarray, layers: Layers, k: int) -> np.ndarray:
    return flat[layers.bias_starts[k] : layers.starts[k + 1]]


@_in_order
def _find_deltas(
    data: Rows, layers: Layers, rule: Rule, workspace: Workspace, batch: np.ndarray, flips: bool
) -> float:
    """Runs the forward and backward pass over the rows of `batch`. Returns their summed loss."""
    depth, size, values, deltas = len(layers.units), len(batch), workspace.values, workspace.deltas
    for r in range(size):
        _read_example(data, batch[r], values[0, r, : layers.widths[0]])
    for r in range(size, -(-size // ROWS_AT_ONCE) * ROWS_AT_ONCE):
        _fill(values[0, r], _ZERO)
        _fill(deltas[depth, r], _ZERO)
    for k in range(depth):
        kernel, bias = _kernel(workspace.weights, layers, k), _bias(workspace.weights, layers, k)
        _forward(values[k], kernel, bias, values[k + 1], size)
        _activate(values[k + 1], size, layers.units[k], layers.activations[k])

    factor, count = -rule.rate / np.float32(size), layers.units[-1]
    if rule.stability_guard:
        squares = _ZERO
        for r in range(size):
            weight = data.targets[batch[r], -1] if rule.has_row_weights else _ONE
            squares += weight * _sum_of_squares(values[0, r, : layers.widths[0]])
        factor /= max(np.float32(2) * rule.rate * squares / np.float32(size), _ONE)
    if rule.task == _CLASSIFICATION:
        loss = _softmax_loss(data, rule, workspace, batch, count, flips)
    else:
        loss = _loss_of_each_output(data, rule, workspace, batch, count, flips)
    for r in range(size):
        share = factor * data.targets[batch[r], -1] if rule.has_row_weights else factor
        if len(rule.class_weights):
            share *= rule.class_weights[_class_of(data, rule, batch[r], count, flips)]
        for j in range(count):
            deltas[depth, r, j] *= share
    for k in range(depth - 1, -1, -1):
        units, activation = layers.units[k], layers.activations[k]
        _through_activation(deltas[k + 1], values[k + 1], size, units, activation)
        if k:
            _backward(deltas[k + 1], _kernel(workspace.weights, layers, k), deltas[k], size)
    return loss


@_in_order
def _move_weights(
    layers: Layers, rule: Rule, workspace: Workspace, clients: Clients, client: int, size: int
) -> None:
    """Applies a step, as `LocalTraining.step` does. The affine terms see the old weights."""
    weights, start = workspace.weights, clients.starts[client % len(clients.starts)]
    for k in range(len(layers.units)):
        bounds = (layers.starts[k], layers.bias_starts[k], layers.starts[k + 1])
        for part in range(2):
            decay, slope = rule.weight_decay, clients.slopes[client, k, part]
            if decay or slope:
                a, b = bounds[part], bounds[part + 1]
                _add_affine_terms(weights[a:b], start[a:b], -rule.rate * decay, -rule.rate * slope)
        _add_product(
            workspace.deltas[k + 1], workspace.values[k], _kernel(workspace.change, layers, k), size
        )
        if layers.has_bias[k]:
            _add_rows(workspace.deltas[k + 1], _bias(workspace.change, layers, k), size)
    if rule.clip_norm:
        norm = np.sqrt(_sum_of_squares(workspace.change)) / rule.rate if rule.rate else _ZERO
        _add_scaled(weights, rule.clip_norm / np.maximum(norm, rule.clip_norm), workspace.change)
        _fill(workspace.change, _ZERO)
    if len(clients.offsets):
        _add_scaled(weights, -rule.rate, clients.offsets[client])


@_in_order
def train(data: Rows, layers: Layers, rule: Rule, clients: Clients, workspace: Workspace) -> None:
    """Trains each client in turn. The results are in `workspace` and in `clients.ends`."""
    for client in range(len(clients.weights)):
        start, loss, examples = clients.starts[client % len(clients.starts)], 0.0, 0
        _copy(start, workspace.weights)
        for step in range(clients.first_steps[client], clients.first_steps[client + 1]):
            batch = clients.batches[step, : clients.batch_sizes[step]]
            loss += _find_deltas(data, layers, rule, workspace, batch, clients.flips_labels[client])
            _move_weights(layers, rule, workspace, clients, client, len(batch))
            examples += len(batch)
        if len(clients.ends):
            _copy(workspace.weights, clients.ends[client])

        update = workspace.weights
        _add_scaled(update, -_ONE, start)
        workspace.losses[client], workspace.examples[client] = loss, examples
        workspace.is_finite[client] = np.isfinite(
            np.sqrt(_sum_of_squares(update)) + workspace.losses[client]
        )
        if workspace.is_finite[client]:
            _add_scaled(workspace.total, clients.weights[client], update)
        else:  # The next client must find zeros in the padding, and not NaN.
            _fill(workspace.values.reshape(-1), _ZERO)
            _fill(workspace.deltas.reshape(-1), _ZERO)
