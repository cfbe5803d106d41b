"""Turns typed features into the arrays that the encoding, or an export, takes."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fedtrain.data import named_inputs, spill
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.statistics import as_numbers
from fedtrain.data.tables import sentences


def raw_inputs(
    features: pd.DataFrame | np.ndarray, schema: Schema
) -> dict[str, np.ndarray | pd.Categorical]:
    """Returns features as the raw columns of `encoding.column_specs`. Texts stay Categoricals."""
    if not schema.is_table:
        return {ARRAY_KEY: features}
    raw = {}
    for column in schema.columns:
        values = features[column.name]
        if column.is_scalar:
            numbers = (as_numbers(values, column.kind) - column.origin).astype(np.float32)
            raw[column.key] = spill.by_row(numbers)
        else:
            raw[column.key] = (
                _embedded(column, values) if column.encoder else pd.Series(values, copy=False).array
            )
    return raw


def export_inputs(features: pd.DataFrame | np.ndarray, schema: Schema) -> dict[str, np.ndarray]:
    """Returns features as the export takes them. Text is embedded unless the export does that."""
    if schema.inputs:
        arrays = named_inputs.as_given(schema.inputs, np.asarray(features))
        return {key: arrays[name] for key, name in schema.input_names.items()}
    if not schema.is_table:
        return {ARRAY_KEY: np.asarray(features)}
    sources = {c.source_key: c.format.source for c in schema.columns if c.source_key}
    return {key: np.asarray(features[name]) for key, name in sources.items()} | {
        column.key: _embedded(column, features[column.name])
        if column.encoder and not column.encoder_is_exported
        else np.asarray(features[column.name])
        for column in schema.given_columns
    }


def _embedded(column: Column, values: pd.Series) -> np.ndarray:
    prose = pd.Categorical(values).remove_unused_categories()
    choice = (column.encoder_revision, column.encoder_pooling)
    return sentences.embed(column.encoder, list(prose.categories), *choice)[prose.codes]
