"""Puts a model's weights and a data set into the forms that `dense_sgd` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from fedtrain.backends.federated.fast import dense_sgd, vectors
from fedtrain.bridge import Arrays
from fedtrain.bridge.chains import DenseLayer
from fedtrain.data.schema import BITS_PER_VALUE, Schema
from fedtrain.data.tables.encoding import BITS, INDEX, label_inputs, stored_form

_Count = TypeVar("_Count", int, np.ndarray)
_CACHE_LINE = 64


class WeightLayout:
    """All weights in one row: for each layer its transposed, padded kernel and then its bias.

    The methods take and give the weights of several clients, stacked on a first axis.
    """

    def __init__(self, chain: Sequence[DenseLayer], shapes: Sequence[tuple[int, ...]]) -> None:
        self._chain, self._shapes = chain, shapes
        units = np.array([shapes[layer.kernel][1] for layer in chain], np.int64)
        widths = rounded_up(np.append(shapes[chain[0].kernel][0], units), vectors.WIDTH)
        kernel_sizes = rounded_up(units, dense_sgd.UNITS_AT_ONCE) * widths[:-1]
        starts = np.append(0, np.cumsum(kernel_sizes + widths[1:]))
        self.layers = dense_sgd.Layers(
            units,
            widths,
            starts,
            bias_starts=starts[:-1] + kernel_sizes,
            activations=np.array([dense_sgd.ACTIVATIONS.index(each.activation) for each in chain]),
            has_bias=np.array([layer.bias is not None for layer in chain]),
        )
        self.size = int(starts[-1])

    def packed(self, weights: Sequence[np.ndarray | float], count: int) -> np.ndarray:
        """Packs the weights into `count` rows. One without the first axis goes into each row."""
        rows = np.zeros((count, self.size), np.float32)
        for index, view in self._views(rows):
            view[...] = weights[index]
        return rows

    def unpacked(self, rows: np.ndarray) -> Arrays:
        views = dict(self._views(rows))
        return tuple(np.ascontiguousarray(views[index]) for index in range(len(views)))

    def by_layer(self, values: np.ndarray) -> np.ndarray:
        """Regroups a number for each client and weight by client, layer, and kernel or bias."""
        pairs = [(k.kernel, k.kernel if k.bias is None else k.bias) for k in self._chain]
        return np.ascontiguousarray(values[:, pairs], np.float32)

    def workspace(self, clients: int, batch_size: int, clips: bool) -> dense_sgd.Workspace:
        rows, widths = rounded_up(batch_size, dense_sgd.ROWS_AT_ONCE), self.layers.widths
        values, deltas = aligned_zeros(2, len(widths), rows, int(widths.max()))
        weights, change, total = aligned_zeros(3, self.size)
        results = *np.zeros((2, clients), np.float32), np.zeros(clients, bool)
        scores, change = np.zeros(rows * widths[-1], np.float32), change if clips else weights
        return dense_sgd.Workspace(values, deltas, scores, weights, change, total, *results)

    def _views(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each weight's index, and its part of `rows` in the model's own shape."""
        layers = self.layers
        places = zip(layers.starts.tolist(), layers.bias_starts.tolist(), layers.widths.tolist())
        for layer, (start, end, width) in zip(self._chain, places):
            inputs, units = self._shapes[layer.kernel]
            kernels = rows[:, start:end].reshape(len(rows), (end - start) // width, width)
            yield layer.kernel, kernels[:, :units, :inputs].swapaxes(1, 2)
            if layer.bias is not None:
                yield layer.bias, rows[:, end : end + units]


class RowLayout:
    """Describes how a stored row becomes the model's input."""

    def __init__(self, schema: Schema) -> None:
        columns = schema.columns
        starts = np.cumsum([0, *(column.width for column in columns)])
        places = [
            start + offset * (BITS_PER_VALUE if stored_form(column) == BITS else 1)
            for column, start in zip(columns, starts)
            for offset in range(column.stored_width)
        ]
        forms = [stored_form(column) for column in columns for _ in range(column.stored_width)]
        self._width = math.prod(schema.row_shape)
        self._without_data = dense_sgd.Rows(
            pixels=_read_only(np.zeros((0, 0), np.uint8)),
            pixel_scale=np.float32(1 / 255 if schema.scales_bytes else 1),
            values=_read_only(np.zeros((0, 0), np.float32)),
            places=np.array(places, np.int64),
            is_index=np.equal(forms, INDEX),
            is_bits=np.equal(forms, BITS),
            row_width=int(starts[-1]),
            window=schema.window.length if schema.window else 1,
            label_places=np.array([*label_inputs(schema).values()], np.int64),
            classes=_read_only(np.zeros(0, np.int32)),
            targets=_read_only(np.zeros((0, 0), np.float32)),
        )

    def rows(self, x: np.ndarray, targets: np.ndarray) -> dense_sgd.Rows:
        """Returns all stored rows and their targets as `dense_sgd` takes them, without a copy."""
        x, targets = _read_only(x.reshape(len(x), self._width)), _read_only(targets)
        rows = self._without_data
        rows = rows._replace(pixels=x) if x.dtype == np.uint8 else rows._replace(values=x)
        return (
            rows._replace(classes=targets) if targets.ndim == 1 else rows._replace(targets=targets)
        )


def rounded_up(count: _Count, multiple: int) -> _Count:
    return -(-count // multiple) * multiple


def aligned_zeros(*shape: int) -> np.ndarray:
    """Returns zeros that start at a cache line: a vector across two takes twice as long to load."""
    size = math.prod(shape)
    spare = np.zeros(size + _CACHE_LINE // 4, np.float32)
    first = -spare.ctypes.data % _CACHE_LINE // 4
    return spare[first : first + size].reshape(shape)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Returns a read-only view, so that Numba compiles once for mapped and other arrays alike."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view
