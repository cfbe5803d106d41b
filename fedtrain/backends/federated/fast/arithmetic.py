"""The small compiled functions that `dense_sgd` and `lstm_loops` share."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from fedtrain.backends.federated.fast.compiling import compiled
from fedtrain.backends.federated.fast.vectors import Vector, load, plus_product, repeated

ROWS_AT_ONCE = 5
Five: TypeAlias = tuple[Vector, Vector, Vector, Vector, Vector]

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_LOG2_E = np.float32(1 / math.log(2))
_LOG_2_HIGH = np.float32(355 / 512)  # It has so few digits that its multiples are exact.
_LOG_2_LOW = np.float32(math.log(2) - 355 / 512)
_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
# Smaller probabilities count as 0. They would lead to subnormal numbers, which are very slow.
_LEAST_LOG_PROBABILITY = np.float32(-50)


@compiled()
def five_vectors(matrix: np.ndarray, r: int, i: int) -> Five:
    return (
        load(matrix, (r, i)), load(matrix, (r + 1, i)), load(matrix, (r + 2, i)),
        load(matrix, (r + 3, i)), load(matrix, (r + 4, i)),
    )  # fmt: skip


@compiled()
def five_repeated(matrix: np.ndarray, r: int, j: int) -> Five:
    return (
        repeated(matrix[r, j]), repeated(matrix[r + 1, j]), repeated(matrix[r + 2, j]),
        repeated(matrix[r + 3, j]), repeated(matrix[r + 4, j]),
    )  # fmt: skip


@compiled()
def each_plus_product(totals: Five, values: Five, factor: Vector) -> Five:
    return (
        plus_product(totals[0], values[0], factor), plus_product(totals[1], values[1], factor),
        plus_product(totals[2], values[2], factor), plus_product(totals[3], values[3], factor),
        plus_product(totals[4], values[4], factor),
    )  # fmt: skip


@compiled(inline=True)
def exp(value: np.float32) -> np.float32:
    """Returns e^value for a value up to 0. Unlike the library's, it becomes vector code.

    With value = n log 2 + r, the result is 2^n e^r. Eight terms of the series give e^r in full.
    """
    is_in_range = value > _LEAST_LOG_PROBABILITY
    n = np.floor(value * _LOG2_E + _HALF) if is_in_range else _ZERO
    r, series = value - n * _LOG_2_HIGH - n * _LOG_2_LOW, _ZERO
    for coefficient in _SERIES:
        series = series * r + coefficient
    power_of_two = np.int32((np.int32(n) + 127) << 23).view(np.float32)
    return _ZERO if value <= _LEAST_LOG_PROBABILITY else series * power_of_two


@compiled(inline=True)
def sigmoid(value: np.float32) -> np.float32:
    small = exp(-abs(value))
    return (_ONE if value > 0 else small) / (_ONE + small)


@compiled(inline=True)
def tanh(value: np.float32) -> np.float32:
    small = exp(-abs(value + value))
    size = (_ONE - small) / (_ONE + small)
    return size if value > 0 else -size
