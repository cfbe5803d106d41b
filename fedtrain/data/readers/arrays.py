"""NumPy arrays, in memory or in files. Nothing is ever unpickled."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.data import limits, named_inputs
from fedtrain.data.examples import Examples, Table
from fedtrain.data.named_inputs import NamedInput
from fedtrain.data.readers import files, frames
from fedtrain.data.reading import Reading
from fedtrain.data.tables.cells import WHOLE_NUMBER, Cells
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.system.refusals import refuse_in_a_new_run

log = logging.getLogger(__name__)

_NAMES = ("x", "y", "client", "w")


@overridable
def read_npz(path: Path, settings: Reading) -> Examples | Table:
    files.check_archive(path)
    with np.load(path, allow_pickle=False) as archive:
        return from_arrays({name: archive[name] for name in archive.files}, str(path))


def read_npy(path: Path, settings: Reading) -> Examples | Table:
    return from_arrays({"x": np.load(path, mmap_mode="r", allow_pickle=False)}, str(path))


def from_arrays(arrays: Mapping[str, object], source: str) -> Examples | Table:
    """Reads `x`, and optionally `y`, `client` and weights `w`. A structured `x` is a table.

    Several inputs come as a dict under `x`, or each as `x_NAME`.
    """
    arrays, inputs = _with_packed_inputs(arrays, source)
    if "x" not in arrays:
        raise UserError(f"{source} must hold x, y and optionally client, not {listing(arrays)}.")
    if others := [name for name in arrays if name not in _NAMES]:
        log.warning("Of %s, only x, y, client and w are read, and not %s.", source, listing(others))
    try:
        x, y, clients, weights = (
            None if arrays.get(name) is None else np.asanyarray(arrays[name]) for name in _NAMES
        )
    except ValueError:
        raise UserError(f"The examples in {source} differ in shape; give them one.") from None
    if x is None or not x.ndim or not x.size:
        raise UserError(f"x in {source} holds no examples; check --data.")
    given = (("y", y), ("client", clients), ("w", weights))
    for name, values in given:
        if values is not None and values.shape[:1] != x.shape[:1]:
            raise UserError(f"{name} in {source} has shape {values.shape}; x has {len(x)} rows.")

    def locate(row: int) -> str:
        return f"{source}, example {row + 1}"

    if x.dtype.names:
        if x.ndim > 1:
            raise UserError(f"The structured array in {source} must have one axis; flatten it.")
        extra = {name: values for name, values in given if values is not None}
        table = frames.from_frame(pd.DataFrame({**frames.fields(x), **extra}), source)
        return dataclasses.replace(
            table, defaults={} if weights is None else {"weight_column": "w"}
        )
    labels = y if y is None or y.size != len(y) else pd.Series(frames.native(y.ravel()))
    owners = None
    if clients is not None:
        if clients.size != len(x):
            raise UserError(f"client in {source} must hold one name per example.")
        owners = client_names(Cells.of("client", pd.Series(frames.native(clients.ravel())), locate))
        if clients.dtype.kind == "f" and (clients % 1).any():
            refuse_in_a_new_run(
                f"The third array of {source} names the clients, but holds fractions. Give whole "
                "numbers or text, or if they are weights, save them as w in an .npz file."
            )
    if weights is not None:
        if weights.size != len(x) or weights.dtype.kind not in "biuf":
            raise UserError(f"w in {source} must hold one number per example, as its weight.")
        weights = weights.ravel().astype(np.float64)
    return Examples(
        as_features(x, source), labels, owners, locate=locate, weights=weights, inputs=inputs
    )


def _with_packed_inputs(
    arrays: Mapping[str, object], source: str
) -> tuple[Mapping[str, object], tuple[NamedInput, ...]]:
    """Replaces several inputs by one `x`, in which they lie end to end in the order of names."""
    x, others = arrays.get("x"), dict(arrays)
    # The arrays x_train and x_test are two sets of examples, and not two inputs.
    if x is None and "x_train" not in arrays:
        x = {name[2:]: others.pop(name) for name in arrays if str(name).startswith("x_")}
    if not (isinstance(x, Mapping) and x):
        return arrays, ()
    given = {}
    for name in sorted(x, key=str):
        if not (isinstance(name, str) and name) or "/" in name:  # Keras refuses that in a name.
            raise UserError(f"An input of {source} is named {name!r}; give it a text without /.")
        try:
            values = np.asanyarray(x[name])
        except ValueError:
            raise UserError(
                f"The examples of {name!r} in {source} differ in shape; give them one."
            ) from None
        if not values.ndim or not values.size:
            raise UserError(f"The input {name!r} of {source} holds no examples; check --data.")
        given[name] = as_features(values, f"The input {name!r} of {source}")
    if len(set(map(len, given.values()))) > 1:
        counts = ", ".join(f"{name!r} has {len(values)}" for name, values in given.items())
        raise UserError(f"The inputs of {source} differ in their numbers of rows: {counts}.")
    inputs = tuple(NamedInput(name, v.shape[1:], v.dtype.name) for name, v in given.items())
    return {**others, "x": named_inputs.packed(inputs, given)}, inputs


def clients_in(table: Table, settings: Reading) -> pd.Categorical | None:
    if (name := settings.client_column) is None or name not in table.frame:
        return None
    return client_names(Cells.of(name, table.frame[name], table.locate))


def subjects_in(table: Table, settings: Reading) -> pd.Categorical | None:
    if (name := settings.subject_column) is None or name not in table.frame:
        return None
    return client_names(Cells.of(name, table.frame[name], table.locate), "subject")


def client_names(column: Cells, role: str = "client") -> pd.Categorical:
    """Returns each row's client, sorted as numbers if all are. "NA" is a name here."""
    names = column.categorical(column.distinct.str.replace(*WHOLE_NUMBER, regex=True))
    if "" in names.categories:
        row = int((names == "").argmax())
        raise UserError(f"{column.locate(row)} has no {role} in {column.name!r}; fill it in.")
    numbers = pd.to_numeric(names.categories, errors="coerce")
    return names.reorder_categories(names.categories[np.argsort(numbers, kind="stable")])


def as_features(x: np.ndarray, source: object) -> np.ndarray:
    """Checks an array and casts it to float32. uint8 stays, to be scaled a batch at a time."""
    if x.dtype.kind not in "biuf":
        raise UserError(f"{source} holds {x.dtype} values, not real numbers; store it as a table.")
    limits.EXAMPLE_VALUES.check(math.prod(x.shape[1:]), source)
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        if not (np.isfinite(x.min()) and np.isfinite(x.max())):
            raise UserError(f"{source} holds NaN or infinite values; replace them.")
    return x[:, None] if x.ndim == 1 else x


def reshaped(x: np.ndarray, shape: tuple[int, ...], wanted_by: str) -> np.ndarray:
    """Gives each example `shape`, unless that would mix up its axes."""

    def axes(sizes: tuple[int, ...]) -> list[int]:
        return [size for size in sizes if size != 1]

    have = x.shape[1:]
    is_flat = min(len(axes(have)), len(axes(shape))) <= 1
    if math.prod(have) != math.prod(shape) or not (is_flat or axes(have) == axes(shape)):
        raise UserError(f"The examples have shape {have}, but {wanted_by} needs {shape}.")
    return x.reshape(len(x), *shape)


def natural_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drops axes of length 1; a picture or spectrogram then gets one channel."""
    axes = tuple(size for size in shape if size != 1) or (1,)
    return (*axes, 1) if len(axes) == 2 else axes
