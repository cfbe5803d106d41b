"""From what a reader returned to typed examples, for training or for a trained model."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Any

import numpy as np
import pandas as pd

from fedtrain.data import readers
from fedtrain.data.examples import Examples, Table
from fedtrain.data.readers import arrays, example_files
from fedtrain.data.reading import Reading
from fedtrain.data.schema import ARRAY_KEY, Schema
from fedtrain.data.tables import sentences
from fedtrain.data.tables.format_1 import ColumnReader
from fedtrain.data.tables.suspicions import warn_of_empty_rows
from fedtrain.errors import UserError, listing

log = logging.getLogger(__name__)

_TABLE_OPTIONS = (
    "label", "client_column", "ignore_columns", "categorical_columns", "text_columns",
)  # fmt: skip
# What a run remembers of how its files were read.
_READING_OPTIONS = (
    "label", "task", "label_map", "column_names", "client_column", "decimal", "date_order",
)  # fmt: skip


def for_training(source: Examples | Table, settings: Reading) -> tuple[Examples, dict[str, str]]:
    """Returns the examples and, for a table, the kind of each feature column."""
    if isinstance(source, Examples):
        for name in (*_TABLE_OPTIONS, "text_encoder"):
            if getattr(settings, name) and (name, getattr(settings, name)) not in _ARRAY_NAMES:
                raise UserError(f"--{name} would be ignored: the data is not a table. Remove it.")
        return _shaped(source, settings), {}

    if not len(source):
        raise UserError("The data has a header but no rows; check --data.")
    if settings.label is None:
        raise UserError(f"Set --label to the column to predict: {listing(source.frame.columns)}.")
    roles = {name: _as_tuple(getattr(settings, name)) for name in _TABLE_OPTIONS}
    source = source.named_like(name for names in roles.values() for name in names)
    reader = ColumnReader(source, settings)
    for flag, named in roles.items():
        reader.require(named, f"--{flag}")
    if manifest := example_files.from_manifest(source, settings):
        return _shaped(manifest, settings), {}
    left_out = {*roles["label"], *roles["client_column"], *roles["ignore_columns"]}
    names = [name for name in source.frame.columns if name not in left_out]
    if not names:
        raise UserError("No column is left as a feature; check --data and --ignore_columns.")
    if settings.input_shape:
        raise UserError("--input_shape would be ignored: it is for arrays, not tables. Remove it.")
    kinds = {name: reader.kind(name) for name in names}
    if settings.text_encoder:
        if "text" not in kinds.values():
            raise UserError(
                "--text_encoder would be ignored: no column is text. Set --text_columns."
            )
        kinds = {name: "embedding" if kind == "text" else kind for name, kind in kinds.items()}
    return _from_table(source, reader, kinds, settings), kinds


_ARRAY_NAMES = (("label", "y"), ("client_column", "client"))


def _as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


def _shaped(examples: Examples, settings: Reading) -> Examples:
    x = examples.features
    shape = settings.input_shape or arrays.natural_shape(x.shape[1:])
    return dataclasses.replace(examples, features=arrays.reshaped(x, shape, "--input_shape"))


def _from_table(
    table: Table, reader: ColumnReader, kinds: dict[str, str], settings: Reading, owned: bool = True
) -> Examples:
    features = pd.DataFrame({name: reader.read(name, kind) for name, kind in kinds.items()})
    warn_of_empty_rows(features, table)
    clients = None
    if owned and settings.client_column in table.frame:
        clients = arrays.client_names(reader.cells(settings.client_column))
    labels = table.frame.get(settings.label)
    return Examples(features, labels, clients, table.files, table.locate, table.test)


def remembered(settings: Reading) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _READING_OPTIONS}


def for_model(data: object, schema: Schema, settings: Reading, labelled: bool) -> Examples:
    """Reads `data` with the kinds and shape that training found.

    Of data that brings a test set, that set is taken.
    """
    if isinstance(data, Examples | Table):
        source = data
    else:
        source = readers.read(data, settings)
        source = source.test or source
    if isinstance(source, Table):
        names = [column.name for column in schema.columns]
        source = source.named_like([*names, settings.label, settings.client_column])
    if isinstance(source, Table) and not schema.is_table:
        source = example_files.from_manifest(source, settings) or source
    if isinstance(source, Table) != schema.is_table:
        trained_on = "a table" if schema.is_table else "arrays"
        raise UserError(f"The model was trained on {trained_on}; give it data of that kind.")
    if isinstance(source, Examples):
        return _like_training_arrays(source, schema)
    reader = ColumnReader(source, settings)
    reader.require(tuple(column.name for column in schema.columns), "a feature of the model")
    if labelled:
        reader.require(_as_tuple(settings.label), "the label")
    if labelled and settings.label is None:
        raise UserError("Set --label to the column that holds the labels.")
    kinds = {column.name: column.kind for column in schema.columns}
    examples = _from_table(source, reader, kinds, settings, owned=labelled)
    for column in (column for column in schema.columns if column.kind == "category"):
        if unseen := {*examples.features[column.name].cat.categories} - {"", *column.vocabulary}:
            log.warning(
                "Training never saw %s in column %r; that counts as missing.",
                listing(sorted(unseen), 3), column.name,
            )  # fmt: skip
    return examples


def _like_training_arrays(examples: Examples, schema: Schema) -> Examples:
    x = examples.features
    if (
        examples.labels is None
        and x.shape[1:] != schema.shape
        and x.size == math.prod(schema.shape)
    ):
        x = x[None]  # This is one example without a batch axis.
    x = arrays.reshaped(x, schema.shape, "the model")
    if x.dtype != schema.dtype:
        # uint8 is scaled by 1/255 and floats are not, so which was meant is a guess.
        raise UserError(
            f"The model was trained on {schema.dtype} values, but these are not; convert them "
            f"with astype({np.dtype(schema.dtype).name!r}), on the training data's scale."
        )
    return dataclasses.replace(examples, features=x)


def raw_inputs(features: Any, schema: Schema, for_export: bool = False) -> dict[str, Any]:
    """Typed features by tensor name. Text is embedded, unless the export will do that itself."""
    if not schema.is_table:
        return {ARRAY_KEY: features}
    raw = {column.key: features[column.name].values for column in schema.columns}
    for column in schema.columns:
        if column.encoder and not (for_export and column.encoder_is_exported):
            texts = raw[column.key].remove_unused_categories()
            raw[column.key] = sentences.embed(column.encoder, list(texts.categories))[texts.codes]
    return raw
