"""Checks another format of a model against its SavedModel's outputs on random rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.bridge.randomness import FixedDraws
from fedtrain.data.named_inputs import as_the_model_takes
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.tables import dates
from fedtrain.data.tables.encoding import Encoder, expand
from fedtrain.data.tables.sentences import SavedModelEncoder
from fedtrain.errors import RunError
from fedtrain.models import named_inputs
from fedtrain.serving import inputs
from fedtrain.serving.predictor import ExportedModel
from fedtrain.tasks import tokens
from fedtrain.tasks.metric_sums import NamedArrays

TOLERANCE = 1e-5
_ROWS = 32


class Reference(NamedTuple):
    """Inputs of the SavedModel, the same rows as the Keras model takes them, and the outputs."""

    given: NamedArrays
    encoded: np.ndarray
    expected: NamedArrays

    @classmethod
    def of(cls, model: ExportedModel) -> Reference:
        schema = model.schema
        given, specs = _random_inputs(schema), inputs.input_specs(schema, tf.float32)
        raw = inputs.raw_columns(schema, {k: tf.constant(given[k], specs[k].dtype) for k in specs})
        for column in (column for column in schema.columns if column.encoder_is_exported):
            raw[column.key] = SavedModelEncoder(column.encoder)(raw[column.key])
        stored = Encoder(schema).stored(raw) if schema.is_table else raw[ARRAY_KEY]
        encoded = expand(schema, tf.reshape(stored, [-1, *schema.stored_shape])).numpy()
        return cls(given, encoded, model.serve(given, "serving_default"))

    def check(self, found: Mapping[str, np.ndarray], subject: str) -> None:
        """Raises a RunError unless the outputs `found` for `subject` equal the expected ones.

        The tolerance is relative for numbers above 1. One decision may differ, as at a near tie.
        """
        for name, values in found.items():
            expected = self.expected[name]
            if values.shape != expected.shape:
                problem = f"the shape {values.shape} for {name}"
            elif expected.dtype.kind == "f":
                difference = np.abs(values - expected).max() / max(1, np.abs(expected).max())
                problem = f"{name} that differ by {difference:.2g}" * (not difference <= TOLERANCE)
            else:
                as_bytes = [v.encode() if isinstance(v, str) else v for v in values.ravel()]
                problem = f"another {name}" * bool(
                    np.mean(expected.ravel() != np.array(as_bytes, object)) > 1 / _ROWS
                )
            if problem:
                raise RunError(
                    f"{subject} gives {problem}, unlike the SavedModel, so it is not used."
                )


def outputs_of(
    schema: Schema, model: tf.keras.Model, x: tf.Tensor | dict[str, tf.Tensor]
) -> dict[str, tf.Tensor]:
    """Computes the SavedModel's numeric outputs with the Keras model, from its encoded input."""
    given = named_inputs.arranged(model, x) if isinstance(x, dict) else x
    outputs = schema.task.exported(lambda: x, layers.call_for_export(model, given, FixedDraws()))
    return {name: values for name, values in outputs.items() if values.dtype != tf.string}


def check_keras_model(model: ExportedModel, keras: tf.keras.Model, subject: str) -> None:
    reference = Reference.of(model)
    x = as_the_model_takes(model.schema.inputs, tf.constant(reference.encoded))
    outputs = outputs_of(model.schema, keras, x)
    reference.check({name: values.numpy() for name, values in outputs.items()}, subject)


def _random_inputs(schema: Schema) -> NamedArrays:
    rng = np.random.default_rng(0)
    if not schema.is_table:
        # Values from 0 to 1 are valid as amounts, and as tokens once they are cut to whole numbers.
        given = {}
        for key, spec in inputs.input_specs(schema, tf.float32).items():
            most = 255 if spec.dtype == tf.uint8 and schema.scales_bytes else 1
            values = np.minimum(rng.uniform(0, 1.5 * most, (_ROWS, *spec.shape[1:])), most)
            given[key] = values.astype(spec.dtype.name)
        return given
    shape = (_ROWS, schema.window.length) if schema.window else (_ROWS,)
    return {c.input_key: _values(c, shape, rng) for c in reversed(schema.columns)}


def _values(column: Column, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draws values like a column's in training, with some that are missing or unknown."""
    if column.kind == "embedding" and not column.encoder_is_exported:
        return rng.normal(0, column.scale, (*shape, column.size)).astype(np.float32)
    if column.kind in ("number", "date") or column.format.source:
        numbers = rng.normal(column.mean, 1000 if column.format.source else column.scale, shape)
        numbers[rng.random(shape) < 0.1] = np.nan
        if column.kind == "number":
            return numbers.astype(np.float32)
        return dates.in_iso(86400 * numbers.ravel()).to_numpy(object).reshape(shape)
    if column.kind == "tokens":
        lengths = rng.integers(0, 2 * column.format.length, shape)
        words = np.array(column.vocabulary, object)
        return np.array(
            [tokens.joined(rng.choice(words, n), column.format.tokens) for n in lengths], object
        )
    known = ("true", "false", "Yes", "no") if column.kind == "boolean" else column.vocabulary
    return rng.choice(np.array([*known, "", "some other words"], object), shape)
