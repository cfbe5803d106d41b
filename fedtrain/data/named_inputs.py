"""Several named inputs of one model, such as an image and a few measurements.

They are kept end to end in one row of floats, so that every backend takes them like one array. Only
a user's code and the export see them apart again.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedtrain.data import spill

if TYPE_CHECKING:
    from fedtrain.bridge import tf

_Rows = TypeVar("_Rows", np.ndarray, "tf.Tensor")


@dataclasses.dataclass(frozen=True)
class NamedInput:
    """One input. Its `dtype` is float32, or uint8 for bytes that are divided by 255."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> np.float32:
        return np.float32(1 / 255 if self.dtype == "uint8" else 1)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} of shape {self.shape})"


def described(inputs: Sequence[NamedInput]) -> str:
    return f"the inputs {', '.join(map(str, inputs))}" if inputs else "one input"


def packed(inputs: Sequence[NamedInput], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    count, width = len(arrays[inputs[0].name]), sum(each.size for each in inputs)
    parts = (
        np.hstack([arrays[each.name][rows].reshape(-1, each.size) * each.scale for each in inputs])
        for rows in spill.slices(count, width)
    )
    return spill.gathered(parts, (count, width), np.float32)


def flat_parts(inputs: Sequence[NamedInput], rows: _Rows) -> dict[str, _Rows]:
    """Returns each input's columns of some packed rows."""
    starts = itertools.accumulate((each.size for each in inputs), initial=0)
    return {each.name: rows[:, at : at + each.size] for each, at in zip(inputs, starts)}


def as_given(inputs: Sequence[NamedInput], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Undoes `packed`."""
    arrays = {}
    for each, values in zip(inputs, flat_parts(inputs, rows).values(), strict=True):
        values = np.rint(values * 255) if each.dtype == "uint8" else values
        arrays[each.name] = values.astype(each.dtype).reshape(-1, *each.shape)
    return arrays


def as_the_model_takes(
    inputs: Sequence[NamedInput], rows: tf.Tensor
) -> tf.Tensor | dict[str, tf.Tensor]:
    """Returns a dict with a tensor for each input, or `rows` itself if there are no names."""
    from fedtrain.bridge import tf

    parts = zip(inputs, flat_parts(inputs, rows).values() if inputs else (), strict=True)
    return {each.name: tf.reshape(values, [-1, *each.shape]) for each, values in parts} or rows
