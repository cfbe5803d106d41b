"""Prepares the job for the cluster, and exports what it trained."""

from __future__ import annotations

import numpy as np

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.job import Job, Rows, refuse_closures
from fedtrain.backends.cluster.supervisor import run_tasks
from fedtrain.bridge import layers
from fedtrain.federation.base import Federation
from fedtrain.federation.local_model import LocalModel
from fedtrain.models import ModelSettings, build_model
from fedtrain.models.checks import check_model
from fedtrain.runs import step_outputs
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder
from fedtrain.serving.export import Servable
from fedtrain.system import references, seeds
from fedtrain.system.signals import StopSignals
from fedtrain.tasks.losses import Loss
from fedtrain.trainer import Backend


class ParameterServerBackend(Backend):
    def __init__(self, federation: Federation) -> None:
        config, data = federation.config, federation.data
        refuse_closures(config)
        if config.step_fn:
            references.load(config.step_fn, "--step_fn")
        if not spec.from_environment(config):
            config = config.with_defaults(num_workers=2, num_ps=1)
            spec.check_local_ports(config)
        self.config, self._data = config, data
        # Sharded variables cannot be loaded without a cluster, so the export is made from this one.
        settings = config.select(ModelSettings)
        self._model = build_model(settings, data.schema)
        loss = Loss(data.schema.task, data.class_weights, config.loss, data.schema.weighs_rows)
        self.checks = check_model(self._model, settings, data, loss)

    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        config, data = self.config, self._data
        step_outputs.forget_after(run.path, start)
        rows = data.train
        # A worker shuffles within a buffer, which may hold only part of the file.
        if config.shuffle:
            rows = seeds.generator(config.seed, seeds.BATCHES).permutation(rows)
        arrays: dict[str, object] = {
            "x": Rows(data.x, rows),
            "y": data.targets[rows],
            "rows": Rows(data.x, data.validation),
            "validation": np.arange(len(data.validation)),
            "validation_y": data.y[data.validation],
            "class_weights": data.class_weights,
        }
        # Windows overlap, so the tasks get the rows once, and their numbers.
        if data.schema.window:
            arrays |= {"x": rows, "rows": data.x, "validation": data.validation}
        job = Job(f"{__package__}.coordinator:run_task", config, data.schema, run, start, arrays)
        run_tasks(job, recorder, signals)

    def trained_model(
        self, run: RunDirectory, checkpoint: Checkpoint
    ) -> tuple[Servable, LocalModel]:
        layers.set_weights(self._model, checkpoint.groups["weights"])
        servable = Servable.of_keras(self._model, self._data.schema)
        return servable, LocalModel(run, servable)
