"""An LSTM's two loops over time, which Numba compiles to machine code.

A library's product rearranges its kernel at each call, and for a batch's few rows that takes as
long as the arithmetic. Here it is rearranged once for all the times, into panels of columns.

Time is the first axis, and the gates are in Keras' order: input, forget, candidate and output.
"""

from __future__ import annotations

import numpy as np

from fedtrain.backends.federated.fast.arithmetic import (
    ROWS_AT_ONCE,
    each_plus_product,
    five_repeated,
    five_vectors,
    sigmoid,
    tanh,
)
from fedtrain.backends.federated.fast.compiling import compiled, logging_compilation
from fedtrain.backends.federated.fast.packing import aligned_zeros, rounded_up
from fedtrain.backends.federated.fast.vectors import WIDTH, load, store

_PANEL = 2 * WIDTH
_ONE = np.float32(1)


def forward(projected: np.ndarray, kernel: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the outputs, and then the gates and the cells as `backward` takes them."""
    (times, rows, width), units = projected.shape, len(kernel)
    padded = rounded_up(rows, ROWS_AT_ONCE)
    gates = aligned_zeros(times, padded, rounded_up(width, _PANEL))
    gates[:, :rows, :width] = projected
    outputs, cells = aligned_zeros(2, times + 1, padded, units)  # Each begins with zeros.
    _forward(_panels(kernel), gates, cells, outputs)
    return outputs[1:, :rows], gates, cells


def backward(
    upstream: np.ndarray, kernel: np.ndarray, gates: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Returns the gradient of the gates' sums, given that of the outputs."""
    (times, rows, units), padded = upstream.shape, gates.shape[1]
    of_outputs = aligned_zeros(times, padded, rounded_up(units, _PANEL))
    of_outputs[:, :rows, :units] = upstream
    of_sums, of_cells = aligned_zeros(times, padded, 4 * units), aligned_zeros(padded, units)
    _backward(_panels(kernel.T), gates, cells, of_outputs, of_cells, of_sums)
    return of_sums[:, :rows]


def load_machine_code() -> None:
    kernel = np.zeros((1, 4), np.float32)
    with logging_compilation():
        outputs, gates, cells = forward(kernel[None], kernel)
        backward(outputs, kernel, gates, cells)


def _panels(matrix: np.ndarray) -> np.ndarray:
    """Returns a matrix as (panel, row, column within the panel), padded with zeros."""
    rows, columns = matrix.shape
    panels = aligned_zeros(rounded_up(columns, _PANEL) // _PANEL, rows, _PANEL)
    for panel, first in zip(panels, range(0, columns, _PANEL), strict=True):
        panel[:, : columns - first] = matrix[:, first : first + _PANEL]
    return panels


@compiled()
def _add_product(x: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """out += x @ the matrix of these panels"""
    for p in range(len(panels)):
        left, right = p * _PANEL, p * _PANEL + WIDTH
        for r in range(0, len(x), ROWS_AT_ONCE):
            a, b = five_vectors(out, r, left), five_vectors(out, r, right)
            for i in range(panels.shape[1]):
                inputs = five_repeated(x, r, i)
                a = each_plus_product(a, inputs, load(panels, (p, i, 0)))
                b = each_plus_product(b, inputs, load(panels, (p, i, WIDTH)))
            for k in range(ROWS_AT_ONCE):
                store(out, (r + k, left), a[k])
                store(out, (r + k, right), b[k])


@compiled(inline=True)
def _split(row: np.ndarray, units: int) -> tuple[np.ndarray, ...]:
    return (
        row[:units],
        row[units : 2 * units],
        row[2 * units : 3 * units],
        row[3 * units : 4 * units],
    )


@compiled()
def _apply_sigmoid(values: np.ndarray) -> None:
    for j in range(len(values)):
        values[j] = sigmoid(values[j])


@compiled()
def _forward(panels: np.ndarray, gates: np.ndarray, cells: np.ndarray, outputs: np.ndarray) -> None:
    units = cells.shape[2]
    for t in range(len(gates)):
        _add_product(outputs[t], panels, gates[t])
        for r in range(gates.shape[1]):
            i, f, g, o = _split(gates[t, r], units)
            before, cell, output = cells[t, r], cells[t + 1, r], outputs[t + 1, r]
            _apply_sigmoid(gates[t, r, : 2 * units])
            _apply_sigmoid(o)
            for j in range(units):
                g[j] = tanh(g[j])
            for j in range(units):
                cell[j] = f[j] * before[j] + i[j] * g[j]
            for j in range(units):
                output[j] = o[j] * tanh(cell[j])


@compiled()
def _backward(
    panels: np.ndarray,
    gates: np.ndarray,
    cells: np.ndarray,
    of_outputs: np.ndarray,
    of_cells: np.ndarray,
    of_sums: np.ndarray,
) -> None:
    """Each of the short loops writes one array, since only such become vector code."""
    units = cells.shape[2]
    for t in range(len(gates) - 1, -1, -1):
        for r in range(gates.shape[1]):
            i, f, g, o = _split(gates[t, r], units)
            of_i, of_f, of_g, of_o = _split(of_sums[t, r], units)
            before, cell = cells[t, r], cells[t + 1, r]
            of_output, of_cell = of_outputs[t, r], of_cells[r]
            for j in range(units):
                of_o[j] = tanh(cell[j])  # It is kept here until its place is needed.
            for j in range(units):
                of_cell[j] += of_output[j] * o[j] * (_ONE - of_o[j] * of_o[j])
            for j in range(units):
                of_o[j] *= of_output[j] * o[j] * (_ONE - o[j])
            for j in range(units):
                of_i[j] = of_cell[j] * g[j] * i[j] * (_ONE - i[j])
            for j in range(units):
                of_f[j] = of_cell[j] * before[j] * f[j] * (_ONE - f[j])
            for j in range(units):
                of_g[j] = of_cell[j] * i[j] * (_ONE - g[j] * g[j])
            for j in range(units):
                of_cell[j] *= f[j]
        if t:
            _add_product(of_sums[t], panels, of_outputs[t - 1])
