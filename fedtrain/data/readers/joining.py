"""Lays what was read from several files end to end."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd

from fedtrain.data import large_frames, named_inputs
from fedtrain.data.examples import Examples, Table, joined_locator, repeated
from fedtrain.errors import UserError, listing


def joined(parts: list[Examples | Table], paths: list[Path]) -> Examples | Table:
    first = parts[0]
    if len(parts) == 1:
        return (
            dataclasses.replace(first, folder=paths[0].parent)
            if isinstance(first, Table)
            else first
        )
    tables = [part for part in parts if isinstance(part, Table)]
    if len(tables) == len(parts):
        tables = _with_the_same_names(tables)
        parts = [*tables]
    for path, part in zip(paths, parts, strict=True):
        if odd := _form(part) ^ _form(parts[0]):
            raise UserError(
                f"{path} and {paths[0]} differ in {listing(sorted(odd))}; files of one set "
                "must agree."
            )
    root = os.path.commonpath([path.absolute() for path in paths])
    lengths = [len(part) for part in parts]
    origin = repeated([os.path.relpath(path, root) for path in paths], lengths)
    locate = joined_locator([part.locate for part in parts], lengths)
    if not tables:
        examples = _joined_arrays([part for part in parts if isinstance(part, Examples)])
        return dataclasses.replace(examples, files=origin, locate=locate)
    starts = np.cumsum([0, *lengths]).tolist()
    return Table(
        large_frames.joined([table.frame for table in tables]),
        locate,
        origin,
        folder=Path(root),
        spans=tuple(range(a, b) for a, b, table in zip(starts, starts[1:], tables) if table.spans),
        absent_is_zero=tables[0].absent_is_zero,
        defaults=tables[0].defaults,
    )


def _with_the_same_names(tables: list[Table]) -> list[Table]:
    if all(table.absent_is_zero for table in tables):
        names = list(dict.fromkeys(name for table in tables for name in table.frame))
        return [table.with_zeros_for(names) for table in tables]
    return [table.named_like(tables[0].frame.columns) for table in tables]


def _form(part: Examples | Table) -> set[str]:
    if isinstance(part, Table):
        return {f"column {name}" for name in part.frame.columns}
    return {
        f"{part.features.dtype} of shape {part.features.shape[1:]}",
        named_inputs.described(part.inputs),
        "no y" if part.labels is None else f"y of shape {part.labels.shape[1:]}",
        "no client" if part.clients is None else "client",
        "no w" if part.weights is None else "w",
    }


def _joined_arrays(parts: list[Examples]) -> Examples:
    first, labels, clients = parts[0], None, None
    if first.labels is not None:
        join = np.concatenate if isinstance(first.labels, np.ndarray) else pd.concat
        labels = join([part.labels for part in parts])
    if first.clients is not None:
        clients = pd.api.types.union_categoricals([part.clients for part in parts])
    weights = None if first.weights is None else np.concatenate([part.weights for part in parts])
    features = np.concatenate([part.features for part in parts])
    return Examples(features, labels, clients, weights=weights, inputs=first.inputs)
