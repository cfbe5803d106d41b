"""A model_fn's prediction graph, built once: it validates each checkpoint and makes the export."""

from __future__ import annotations

import tempfile

import numpy as np

from fedtrain.backends.estimator.model import COLUMNS_SCOPE, KERAS_SCOPE, ModelFn
from fedtrain.backends.estimator.variables import GraphVariables, Values
from fedtrain.bridge import tf
from fedtrain.data.schema import Schema
from fedtrain.data.tables.encoding import raw_specs
from fedtrain.runs.archives import GivenGroups, as_groups
from fedtrain.serving.export import Servable

v1 = tf.compat.v1


class PredictionGraph:
    def __init__(self, model_fn: ModelFn, schema: Schema) -> None:
        with tf.Graph().as_default() as graph:
            v1.train.get_or_create_global_step()
            self._inputs = {
                key: v1.placeholder(spec.dtype, spec.shape, key)
                for key, spec in raw_specs(schema).items()
            }
            spec = model_fn.spec(dict(self._inputs), None, tf.estimator.ModeKeys.PREDICT)
            self._logits = spec.predictions["logits"]
            self._variables = GraphVariables()
            self._start = tf.group(v1.tables_initializer(), v1.local_variables_initializer())
            self._session = v1.Session(graph=graph)
            self._session.run([self._start, v1.global_variables_initializer()])

    def load(self, values: Values) -> None:
        self._variables.write(self._session, values)

    def values(self) -> dict[str, np.ndarray]:
        return self._variables.read(self._session)

    def logits(self, raw: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run(
            self._logits, {self._inputs[key]: raw[key] for key in self._inputs}
        )

    def servable(self) -> Servable:
        """Returns the model to export. Only a v1 SavedModel can carry a graph's tables over."""
        saving = v1.saved_model
        with tempfile.TemporaryDirectory() as folder:
            with self._session.graph.as_default():
                signature = saving.predict_signature_def(self._inputs, {"logits": self._logits})
                builder = saving.Builder(folder)
                builder.add_meta_graph_and_variables(
                    self._session, [saving.SERVING], {"predict": signature}, main_op=self._start
                )
                builder.save()
            loaded = tf.saved_model.load(folder)
        predict = loaded.signatures["predict"]
        return Servable(lambda raw: predict(**raw)["logits"], [loaded], self._warm_start_weights())

    def _warm_start_weights(self) -> GivenGroups:
        values = self.values()
        keras = [values[name] for name in sorted(values) if name.startswith(f"{KERAS_SCOPE}/")]
        columns = {name: v for name, v in values.items() if name.startswith(f"{COLUMNS_SCOPE}/")}
        return {"weights": keras, **as_groups(columns)}
