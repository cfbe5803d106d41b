"""The model_fn: feature columns into a Keras model, or a user's own."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.algorithms import stability
from fedtrain.backends.central import OptimizerSettings, guarded, make_optimizer
from fedtrain.backends.estimator.columns import ColumnSettings, features_of, make_columns
from fedtrain.bridge import keras_settings, layers, tf
from fedtrain.bridge.graphs import ConcreteFunction, trace
from fedtrain.bridge.installed import keras
from fedtrain.bridge.randomness import FreshDraws
from fedtrain.bridge.rebinding import call_on
from fedtrain.data.dataset import Dataset
from fedtrain.data.schema import ARRAY_KEY, Schema
from fedtrain.errors import UserError
from fedtrain.models import ModelSettings, build_model, cause_of, checks
from fedtrain.runs.archives import from_groups
from fedtrain.serving import exported, warm_start
from fedtrain.system import references
from fedtrain.tasks.losses import Loss

v1 = tf.compat.v1
Modes = tf.estimator.ModeKeys

# Graph collections. Each replica adds (sum of its batch's losses, its batch's size) to the first.
# Under the stability guard it adds its batch's mean squared row norm to the second.
BATCH_SUMS, BATCH_NORMS = "fedtrain_batch_sums", "fedtrain_batch_norms"
KERAS_SCOPE, COLUMNS_SCOPE = "keras", "columns"


@dataclasses.dataclass(frozen=True)
class ModelFnSettings:
    model_fn: str | Callable[..., object] | None
    loss: str | Callable[..., object] | None
    batch_size: int
    model: ModelSettings
    columns: ColumnSettings
    optimizer: OptimizerSettings


def warm_start_columns(run_dir: str | None, schema: Schema) -> dict[str, np.ndarray]:
    """Returns the feature columns' weights of a warm start. A new head drops their linear part."""
    if run_dir is None:
        return {}
    values = from_groups(exported.read_weights(run_dir))
    if warm_start.needs_new_head(run_dir, schema):
        linear = f"{COLUMNS_SCOPE}/linear_model/"
        return {name: value for name, value in values.items() if not name.startswith(linear)}
    return values


class ModelFn:
    """A run's model_fn. Make it outside any graph; Estimator calls `spec` in each of its own."""

    def __init__(
        self, settings: ModelFnSettings, schema: Schema, class_weights: np.ndarray
    ) -> None:
        self._settings = settings
        self._schema = schema
        self.loss = Loss(schema.task, class_weights, settings.loss, schema.weighs_rows)
        self._own = references.load(settings.model_fn, "--model_fn") if settings.model_fn else None
        self._takes_columns = schema.is_flat_table or settings.columns.feature_columns is not None
        width = make_columns(settings.columns, schema).width
        self.initial_weights: dict[str, np.ndarray] = {}
        if self._own is None:
            self._shape = shape = (width,) if self._takes_columns else schema.input_shape
            self._keras = build_model(settings.model, schema, shape)
            self._passes = {training: self._trace(training) for training in (False, True)}
            self.initial_weights = {
                f"{KERAS_SCOPE}/{index:04d}": value
                for index, value in enumerate(layers.get_weights(self._keras))
            }

    def check_model(self, data: Dataset) -> checks.ModelChecks:
        if self._own is not None:
            return checks.of_no_users_model()
        return checks.check_model(
            self._keras, self._settings.model, data, self.loss, False, self._shape
        )

    def _trace(self, training: bool) -> ConcreteFunction:
        def forward(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if not self._takes_columns:
                # Estimator differentiates a function by all its inputs, which augmentation layers
                # do not allow. Unlike tf.stop_gradient, a detour through integers hides the path.
                x = tf.bitcast(tf.bitcast(x, tf.int32), tf.float32)
            if training:
                outputs = layers.call(self._keras, x, True, FreshDraws())
            else:
                outputs = layers.call_for_export(self._keras, x, FreshDraws())
            return outputs, tf.add_n([0.0, *layers.penalties(self._keras)])

        try:
            return trace(forward, tf.TensorSpec([None, *self._shape]))
        except Exception as error:
            raise UserError(f"--model cannot be trained in a graph: {cause_of(error)}") from error

    def spec(
        self,
        features: dict[str, tf.Tensor],
        labels: tf.Tensor | None,
        mode: str,
        config: tf.estimator.RunConfig | None = None,
    ) -> tf.estimator.EstimatorSpec:
        """Builds Estimator's graph for a mode. `features` are those of `encoding.raw_specs`."""
        features = features_of(self._schema, features)
        if self._own is not None:
            return self._own_spec(
                self._own, features=features, labels=labels, mode=mode, config=config
            )
        logits, penalty = self._logits(features, training=mode == Modes.TRAIN)
        if mode == Modes.PREDICT:
            return tf.estimator.EstimatorSpec(mode, {"logits": logits})
        losses = self.loss.per_example(labels, logits)
        loss, train_op = tf.reduce_mean(losses), None
        if mode == Modes.TRAIN:
            _note_batch(loss, labels)
            objective = tf.reduce_mean(self.loss.weighted(labels, losses)) + penalty
            train_op = self._train_op(
                objective / tf.distribute.get_strategy().num_replicas_in_sync, features, labels
            )
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def _logits(
        self, features: dict[str, tf.Tensor], training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        columns = make_columns(self._settings.columns, self._schema)
        with v1.variable_scope(COLUMNS_SCOPE, use_resource=True):
            # One call for all would sort them by name; this keeps the other backends' order.
            parts = [v1.feature_column.input_layer(features, [c]) for c in columns.dense]
            is_joined = self._takes_columns or self._schema.inputs
            x = tf.concat(parts, axis=1) if is_joined else features[ARRAY_KEY]
            outputs, wide = self._schema.task.num_outputs, 0.0
            if columns.sparse:
                # The warning is about a method that TensorFlow itself calls.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "`layer.add_variable`")
                    wide = v1.feature_column.linear_model(features, columns.sparse, outputs)
        trainable = {weight.ref() for weight in self._keras.trainable_weights}
        variables = [
            # The values are loaded later, so that they do not become constants of the graph.
            v1.get_variable(
                name, weight.shape, weight.dtype, v1.zeros_initializer(), use_resource=True,
                trainable=weight.ref() in trainable, constraint=weight.constraint,
            )
            for name, weight in zip(self.initial_weights, self._keras.weights, strict=True)
        ]  # fmt: skip
        handles = [variable.handle for variable in variables]
        logits, penalty = call_on(self._passes[training], [x], self._keras.weights, handles)
        return logits + wide, penalty

    def _optimizer(self, features: dict[str, tf.Tensor], labels: tf.Tensor) -> keras.Optimizer:
        optimizer = make_optimizer(self._settings.optimizer)
        if not self._settings.optimizer.stability_guard:
            return optimizer
        norms = make_columns(self._settings.columns, self._schema).squared_norms(features)
        norms = stability.curvatures(self._schema, norms, labels)
        v1.add_to_collection(BATCH_NORMS, tf.reduce_mean(norms))
        return guarded(optimizer, norms)

    def _train_op(
        self, objective: tf.Tensor, features: dict[str, tf.Tensor], labels: tf.Tensor
    ) -> tf.Operation:
        optimizer, variables = self._optimizer(features, labels), v1.trainable_variables()
        optimizer.iterations = v1.train.get_global_step()
        return optimizer.apply_gradients(zip(tf.gradients(objective, variables), variables))

    @keras_settings.standard()
    def _own_spec(
        self, function: Callable[..., object], **arguments: Any
    ) -> tf.estimator.EstimatorSpec:
        settings, task = self._settings, self._schema.task
        columns = make_columns(settings.columns, self._schema)
        arguments["params"] = {
            "feature_columns": columns.dense,
            "sparse_columns": columns.sparse,
            "num_outputs": task.num_outputs,
            "learning_rate": settings.optimizer.schedule.learning_rate,
            "batch_size": settings.batch_size,
            "make_optimizer": lambda: self._optimizer(arguments["features"], arguments["labels"]),
        }
        accepted = inspect.signature(function).parameters
        spec = function(**{name: value for name, value in arguments.items() if name in accepted})
        if not isinstance(spec, tf.estimator.EstimatorSpec):
            raise UserError("--model_fn must return a tf.estimator.EstimatorSpec.")
        if spec.mode == Modes.TRAIN:
            _note_batch(spec.loss, arguments["labels"])
        if spec.mode != Modes.PREDICT:
            return spec
        predictions = spec.predictions
        logits = predictions.get("logits") if isinstance(predictions, dict) else predictions
        if logits is None or not logits.shape.is_compatible_with([None, *task.output_shape]):
            shape = ", ".join(map(str, task.output_shape))
            raise UserError(f'--model_fn must predict "logits" of shape (batch, {shape}).')
        return spec._replace(predictions={"logits": logits})


def _note_batch(mean_loss: tf.Tensor, labels: tf.Tensor) -> None:
    size = tf.cast(tf.shape(labels)[0], tf.float32)
    v1.add_to_collection(BATCH_SUMS, tf.stack([tf.cast(mean_loss, tf.float32) * size, size]))
