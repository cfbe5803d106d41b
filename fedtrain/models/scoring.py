"""Runs a Keras model over stored rows, for validation."""

from __future__ import annotations

import numpy as np

from fedtrain.bridge import tf
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import expand
from fedtrain.serving.predictor import in_batches
from fedtrain.tasks.metrics import Metrics


class Scorer:
    def __init__(self, model: tf.keras.Model, schema: Schema) -> None:
        self._schema = schema
        self._forward = tf.function(
            lambda x: model(expand(schema, x), training=False), autograph=False
        ).get_concrete_function(tf.TensorSpec([None, *schema.stored_shape], schema.dtype))

    def logits(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return in_batches(lambda batch: self._forward(tf.constant(x[batch])), rows, self._schema)

    def metrics(self, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> Metrics:
        return self._schema.task.score(y[rows], self.logits(x, rows))
