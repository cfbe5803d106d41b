"""Chooses where the Estimator runs, and exports what it trained."""

from __future__ import annotations

import shutil

import pandas as pd

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.job import Job, refuse_closures
from fedtrain.backends.cluster.supervisor import run_tasks
from fedtrain.backends.estimator.model import ModelFn, ModelFnSettings, warm_start_columns
from fedtrain.backends.estimator.serving import PredictionGraph
from fedtrain.backends.estimator.training import Training
from fedtrain.bridge import tf
from fedtrain.bridge.estimator import without_deprecation_warnings
from fedtrain.data.model_inputs import raw_inputs
from fedtrain.data.schema import ARRAY_KEY
from fedtrain.data.tables.encoding import raw_specs
from fedtrain.errors import UserError, first_line
from fedtrain.federation.base import Federation
from fedtrain.federation.local_model import LocalModel
from fedtrain.runs.archives import from_groups
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder
from fedtrain.serving.export import Servable
from fedtrain.system import paths
from fedtrain.system.signals import StopSignals
from fedtrain.trainer import Backend


class EstimatorBackend(Backend):
    @without_deprecation_warnings()
    def __init__(self, federation: Federation) -> None:
        config, data = federation.config, federation.data
        cluster = spec.from_environment(config)
        if not cluster and (config.num_workers or config.num_ps):
            config = config.with_defaults(num_workers=1, num_ps=1)
            spec.check_local_ports(config)
        self._in_process = not (cluster or config.num_workers or config.mirrored)
        if not self._in_process:
            refuse_closures(config)
        if not data.schema.is_flat_table and config.crosses:
            found = "a sequence" if data.schema.is_sequence else "not a table"
            raise UserError(f"--crosses would be ignored: the data is {found}. Remove it.")
        self.config, self._data = config, data
        try:
            self._model_fn = ModelFn(
                config.select(ModelFnSettings), data.schema, data.class_weights
            )
            self.checks = self._model_fn.check_model(data)
            self._graph = PredictionGraph(self._model_fn, data.schema)
            if config.model_fn:
                self._try_training_graph()
        except UserError:
            raise
        except Exception as error:
            if not config.model_fn and config.feature_columns is None:
                raise
            raise UserError(
                f"--{'model_fn' if config.model_fn else 'feature_columns'} raised "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error
        if config.warm_start:
            self._check_columns_match(config.warm_start)

    def _try_training_graph(self) -> None:
        """Builds the graph once, so that a mistake in a user's model_fn shows before training."""
        v1, y = tf.compat.v1, self._data.y
        with tf.Graph().as_default():
            v1.train.get_or_create_global_step()
            specs = raw_specs(self._data.schema)
            raw = {key: v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()}
            labels = v1.placeholder(y.dtype, [None, *y.shape[1:]])
            self._model_fn.spec(raw, labels, tf.estimator.ModeKeys.TRAIN)

    def _check_columns_match(self, run_dir: str) -> None:
        ours = self._graph.values()
        for name, value in warm_start_columns(run_dir, self._data.schema).items():
            if name not in ours or ours[name].shape != value.shape:
                raise UserError(
                    f"{run_dir} has other feature columns ({name}); use the same flags."
                )

    @without_deprecation_warnings()
    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        job = self._job(run, start)
        if not self._in_process:
            return run_tasks(job, recorder, signals, evaluator=bool(len(self._data.validation)))
        shutil.rmtree(run.cluster, ignore_errors=True)
        scratch = RunDirectory(paths.for_tensorflow(run.path)).cluster
        try:
            with signals.held():
                should_stop = lambda: recorder.stop_requested or signals.pending  # noqa: E731
                Training(job, recorder, self._model_fn, scratch, should_stop).run()
        finally:
            shutil.rmtree(run.cluster, ignore_errors=True)

    def _job(self, run: RunDirectory, start: int) -> Job:
        data = self._data
        arrays = {"y": data.y, "train": data.train, "validation": data.validation}
        arrays |= {"targets": data.targets, "class_weights": data.class_weights}
        texts, features = {}, data.examples.features
        raw = (
            raw_inputs(features, data.schema) if data.schema.is_flat_table else {ARRAY_KEY: data.x}
        )
        for key, values in raw.items():
            if isinstance(values, pd.Categorical):
                texts[key], values = list(values.categories), values.codes
            arrays[f"raw/{key}"] = values
        return Job(
            f"{__package__}.training:run_task", self.config, data.schema, run, start, arrays, texts
        )

    @without_deprecation_warnings()
    def trained_model(
        self, run: RunDirectory, checkpoint: Checkpoint
    ) -> tuple[Servable, LocalModel]:
        self._graph.load(from_groups(checkpoint.groups))
        servable = self._graph.servable()
        return servable, LocalModel(run, servable)
