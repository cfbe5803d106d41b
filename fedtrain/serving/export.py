"""Writes a SavedModel that takes raw inputs and needs nothing but TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedtrain.bridge import layers, tf
from fedtrain.bridge.randomness import FreshDraws
from fedtrain.data.dataset import Dataset
from fedtrain.data.model_inputs import raw_inputs
from fedtrain.data.schema import ARRAY_KEY, Schema
from fedtrain.data.tables.encoding import Encoder, raw_specs
from fedtrain.data.tables.sentences import SavedModelEncoder
from fedtrain.runs import storage
from fedtrain.runs.archives import GivenGroups, write_arrays
from fedtrain.serving import inputs
from fedtrain.serving.batches import in_batches
from fedtrain.serving.exported import (
    PRECISE_SIGNATURE,
    SCHEMA_FILE,
    TOKENS_SIGNATURE,
    WEIGHTS_FILE,
    Notes,
)
from fedtrain.serving.inputs import Tensors
from fedtrain.system import paths


@dataclasses.dataclass(frozen=True)
class Servable:
    """A trained model: from the tensors of `raw_specs` to logits, and what to save with it.

    Attributes:
      weights: the weights from which a later run's --warm_start begins.
      local_layers: the names of the layers that hold a mean over the clients.
    """

    logits: Callable[[Tensors], tf.Tensor]
    resources: list[object]
    weights: GivenGroups
    local_layers: tuple[str, ...] = ()

    @classmethod
    def of_keras(cls, model: tf.keras.Model, schema: Schema) -> Servable:
        encoder = Encoder(schema)
        # Tracking the variables, not the model, spares Keras' slow tracing of every layer.
        return cls(
            lambda raw: layers.call_for_export(model, encoder(raw), FreshDraws()),
            [encoder, *layers.variables(model)],
            {"weights": layers.get_weights(model)},
        )

    def outputs(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        """Returns the logits for some of the run's own rows, without needing an export."""
        schema, specs = data.schema, raw_specs(data.schema)
        logits = tf.function(self.logits, [specs], autograph=False)

        def run(batch: np.ndarray) -> tf.Tensor:
            if not schema.is_flat_table:
                return logits({ARRAY_KEY: schema.take(data.x, batch)})
            raw = raw_inputs(data.examples.features.take(batch), schema)
            return logits(
                {key: tf.constant(np.asarray(raw[key]), specs[key].dtype) for key in specs}
            )

        return in_batches(run, rows, schema)


def write_export(folder: Path, servable: Servable, schema: Schema, notes: Notes) -> None:
    """Writes the SavedModel, its weights and its fedtrain.json, replacing `folder` as a whole."""
    specs = inputs.input_specs(schema, tf.float32)
    embedded = {
        column.key: column.encoder for column in schema.columns if column.encoder_is_exported
    }
    encoders = {name: SavedModelEncoder(name) for name in set(embedded.values())}
    encoder = Encoder(schema)

    @tf.function(autograph=False)
    def from_columns(given: Tensors) -> Tensors:
        raw = inputs.raw_columns(schema, given)
        vectors = {key: encoders[name](raw[key]) for key, name in embedded.items()}
        raw |= vectors
        if schema.is_sequence:
            raw = {ARRAY_KEY: tf.reshape(encoder.stored(raw), [-1, *schema.stored_shape])}
        return schema.task.exported(lambda: encoder(raw), servable.logits(raw))

    @tf.function(autograph=False)
    def from_tokens(given: Tensors) -> Tensors:
        return {"logits": servable.logits(given)}

    @tf.function(autograph=False)
    def from_examples(examples: tf.Tensor) -> Tensors:
        return from_columns(_parsed(examples, specs, schema))

    root = tf.Module()
    root.resources = [*servable.resources, *(each.loaded for each in encoders.values())]
    root.encoder = encoder if schema.is_sequence or schema.task.reconstructs else None
    signatures = {
        "serving_default": from_columns.get_concrete_function(specs),
        "examples": from_examples.get_concrete_function(
            tf.TensorSpec([None], tf.string, "examples")
        ),
    }
    if any(column.kind == "number" and column.origin for column in schema.columns):
        precise = inputs.input_specs(schema, tf.float64)
        signatures[PRECISE_SIGNATURE] = from_columns.get_concrete_function(precise)
    if schema.task.continues_text:
        signatures[TOKENS_SIGNATURE] = from_tokens.get_concrete_function(raw_specs(schema))
    with storage.replacing_folder(folder) as partial:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, paths.for_tensorflow(partial), signatures, options)
        (partial / SCHEMA_FILE).parent.mkdir()
        write_arrays(partial / WEIGHTS_FILE, servable.weights)
        content = {"schema": schema.to_dict(), **dataclasses.asdict(notes)}
        storage.write_json(partial / SCHEMA_FILE, content, storage.SCHEMA_FORMAT)


def _parsed(examples: tf.Tensor, specs: dict[str, tf.TensorSpec], schema: Schema) -> Tensors:
    """Reads tf.Examples. `tf.io.parse_example` would add operations for each column's default."""
    names = schema.input_names or {ARRAY_KEY: ARRAY_KEY}  # A feature has its column's own name.
    missing = {tf.string: tf.constant(""), tf.float32: tf.constant(np.nan)}
    defaults = [
        missing[spec.dtype]
        if spec.shape.rank == 1
        else tf.constant([], tf.int64 if spec.dtype == tf.uint8 else spec.dtype)  # It is required.
        for spec in specs.values()
    ]
    none = tf.constant([], tf.string)
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=examples,
        dense_keys=[names[key] for key in specs],
        dense_defaults=defaults,
        dense_shapes=[spec.shape[1:] for spec in specs.values()],
        names=none, sparse_keys=none, ragged_keys=none,
        num_sparse=0, sparse_types=[], ragged_value_types=[], ragged_split_types=[],
    ).dense_values  # fmt: skip
    return {key: tf.cast(v, spec.dtype) for (key, spec), v in zip(specs.items(), parsed)}
