"""Features and feature columns, made from the data's schema."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fedtrain.algorithms import stability
from fedtrain.bridge import tf
from fedtrain.bridge.estimator import FeatureColumn
from fedtrain.data.named_inputs import as_the_model_takes
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.tables import encoding
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system import memory, references

fc = tf.feature_column
_DEFAULT_BUCKETS = 10  # A number in a feature cross gets this many when --num_buckets is 0.


def features_of(schema: Schema, raw: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Returns a model_fn's features: imputed numbers in their own units, and categories as text."""
    if schema.inputs:
        by_name = as_the_model_takes(schema.inputs, raw[ARRAY_KEY])
        return {key: by_name[name] for key, name in schema.input_names.items()}
    if not schema.is_flat_table:
        return {ARRAY_KEY: encoding.expand(schema, raw[ARRAY_KEY])}
    features = {}
    for column in schema.columns:
        values = raw[column.key]
        if column.is_scalar:
            values, missing = encoding.imputed([column], encoding.as_in_training(column, values))
            if column.missing:
                features[_missing_key(column, schema)] = missing
            if column.origin:
                features[_centred_key(column, schema)] = values
                values += np.float32(column.origin)
        elif column.kind in ("text", "embedding"):
            alone = dataclasses.replace(schema, columns=(column,))
            values = encoding.expand(alone, encoding.store_without_vocabulary(column, values))
        else:
            values = encoding.as_in_training(column, values)
        features[column.key] = values
    return features


def _missing_key(column: Column, schema: Schema) -> str:
    return _unused(f"{column.key}__missing", schema)


def _centred_key(column: Column, schema: Schema) -> str:
    """Returns the name of the feature that holds a scalar less its `origin`."""
    return _unused(f"{column.key}__centred", schema) if column.origin else column.key


def _unused(key: str, schema: Schema) -> str:
    while any(column.key == key for column in schema.columns):
        key += "_"
    return key


@dataclasses.dataclass(frozen=True)
class ColumnSettings:
    model: object
    feature_columns: object
    num_buckets: int
    crosses: tuple[str, ...]
    cross_buckets: int
    embedding_width: int


@dataclasses.dataclass(frozen=True)
class Columns:
    """A run's feature columns.

    Attributes:
      dense: the columns that, side by side, are the Keras model's input.
      sparse: the columns of a linear model whose logits are added to the Keras model's.
    """

    dense: list[FeatureColumn]
    sparse: list[FeatureColumn]

    @property
    def width(self) -> int:
        return sum(column.variable_shape.num_elements() for column in self.dense)

    def squared_norms(self, features: dict[str, tf.Tensor]) -> tf.Tensor:
        """Returns each row's squared norm. A column with weights of its own counts as 1."""
        fixed = [column for column in self.dense if not hasattr(column, "dimension")]
        one_hot = float(len(self.dense) - len(fixed) + len(self.sparse))
        if not fixed:
            return tf.constant([one_hot])
        return one_hot + stability.squared_norms(
            tf.compat.v1.feature_column.input_layer(features, fixed)
        )


def make_columns(settings: ColumnSettings, schema: Schema) -> Columns:
    """Returns the feature columns that the flags and the schema call for.

    Call it inside the model_fn: a strategy would rebuild columns in `params` as plain tuples.
    """
    if schema.inputs:
        if settings.feature_columns is not None:
            raise UserError(
                "--feature_columns cannot take several inputs; use a --model of your own."
            )
        pairs = zip(schema.input_names, schema.inputs, strict=True)
        return Columns([fc.numeric_column(key, each.shape) for key, each in pairs], [])
    if settings.feature_columns is not None:
        return _own_columns(settings.feature_columns)
    if not schema.is_flat_table:
        return Columns([fc.numeric_column(ARRAY_KEY, schema.input_shape)], [])
    _check_size(settings, schema)
    dense, sparse = [], []
    for column in schema.columns:
        if column.is_scalar:
            standardise = lambda x, c=column: encoding.standardised([c], x)  # noqa: E731
            dense.append(fc.numeric_column(_centred_key(column, schema), normalizer_fn=standardise))
            if column.missing:
                dense.append(fc.numeric_column(_missing_key(column, schema)))
            if settings.num_buckets > 1 and column.kind != "boolean":
                sparse.append(_bucketized(column, schema, settings.num_buckets))
        elif column.kind in ("text", "embedding"):
            dense.append(fc.numeric_column(column.key, column.size))
        elif settings.embedding_width:
            dense.append(fc.embedding_column(_categorical(column), settings.embedding_width))
            sparse += [_categorical(column)] * (settings.model == "wide_deep")
        else:
            dense.append(fc.indicator_column(_categorical(column)))
    sparse += [_crossed(cross, settings, schema) for cross in settings.crosses]
    return Columns(dense, sparse)


def _check_size(settings: ColumnSettings, schema: Schema) -> None:
    categories = sum(c.width for c in schema.columns if c.kind in ("category", "hashed"))
    crossed = len(settings.crosses) * settings.cross_buckets * schema.task.num_outputs
    memory.check_weights_fit(categories * settings.embedding_width, "lower --embedding_width")
    memory.check_weights_fit(crossed, "lower --cross_buckets")
    # Working out a column's cuts takes three arrays of doubles.
    memory.check_fits(24 * settings.num_buckets, "Cutting a column", "lower --num_buckets")


def _categorical(column: Column) -> FeatureColumn:
    if column.kind == "hashed":
        return fc.categorical_column_with_hash_bucket(column.key, column.size)
    return fc.categorical_column_with_vocabulary_list(column.key, column.vocabulary)


def _bucketized(column: Column, schema: Schema, buckets: int) -> FeatureColumn:
    levels = np.linspace(0, 1, len(column.quantiles))
    quantiles = np.array(column.quantiles) - column.origin
    cuts = np.interp(np.arange(1, buckets) / buckets, levels, quantiles).astype(np.float32)
    # A bucket holds its lower bound, so a cut at the minimum, as in a column of mostly zeros, would
    # part nothing.
    lowest = quantiles[0]
    cuts = np.maximum(cuts, np.float32(lowest + 1e-6 * max(column.scale, abs(lowest))))
    return fc.bucketized_column(
        fc.numeric_column(_centred_key(column, schema)), np.unique(cuts).tolist()
    )


def _crossed(cross: str, settings: ColumnSettings, schema: Schema) -> FeatureColumn:
    usable = [column for column in schema.columns if column.kind not in ("text", "embedding")]
    known = {name: column for column in usable for name in (column.key, column.name)}
    keys = []
    for name in map(str.strip, cross.split(":")):
        if name not in known:
            hint = suggestion(name, known) or f" There are {listing(c.name for c in usable)}."
            raise UserError(f"--crosses names {name!r}, which is no number or category.{hint}")
        column, buckets = known[name], settings.num_buckets or _DEFAULT_BUCKETS
        keys.append(
            _bucketized(column, schema, max(buckets, 2)) if column.is_scalar else column.key
        )
    return fc.crossed_column(keys, settings.cross_buckets)


def _own_columns(given: Any) -> Columns:
    is_list = isinstance(given, list | tuple)
    columns = list(given if is_list else references.load(given, "--feature_columns")())
    dense = [column for column in columns if hasattr(column, "variable_shape")]
    if not dense:
        raise UserError("--feature_columns needs a numeric, indicator or embedding column.")
    return Columns(dense, [column for column in columns if not hasattr(column, "variable_shape")])
