"""Chooses where the rounds run, and exports what they trained."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from fedtrain.algorithms import catalog
from fedtrain.algorithms.base import Algorithm
from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.job import Job, refuse_closures
from fedtrain.backends.cluster.supervisor import run_tasks
from fedtrain.backends.federated import baselines, compatibility, finetuning, personal, stored
from fedtrain.backends.federated.baselines import BaselineSettings
from fedtrain.backends.federated.engines.base import Engine
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.backends.federated.loop import LoopSettings, RoundLoop
from fedtrain.backends.federated.private_rounds import PrivateDiagnostics
from fedtrain.config import Config
from fedtrain.errors import UserError
from fedtrain.federation.base import Federation
from fedtrain.federation.local_model import ClientOutputs, LocalModel
from fedtrain.federation.private.noisy_question import simulated_accounts
from fedtrain.runs import noise_key
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder
from fedtrain.serving.export import Servable
from fedtrain.system.signals import StopSignals
from fedtrain.tasks.metrics import Metrics
from fedtrain.trainer import Backend


class FederatedBackend(Backend):
    def __init__(self, federation: Federation) -> None:
        config, data = federation.config, federation.data
        cluster = spec.from_environment(config)
        self._on_cluster = bool(cluster or config.num_workers)
        if self._on_cluster:
            refuse_closures(_portable(config))
        if config.num_workers and not cluster:
            spec.check_local_ports(config)
        self._data, self._federation = data, federation
        if config.baselines and (data.test_owners is None or not len(data.test)):
            raise UserError("--baselines needs a test set whose rows belong to clients.")
        self.learner = Learner(config, data.schema, FederatedData.of(data), self._on_cluster)
        self.algorithm_name = catalog.name_of(self.learner.setup.algorithm.algorithm)
        self.checks = self.learner.check_model(data)
        self.learner.check()
        self.config = dataclasses.replace(config, engine=self.learner.engine)
        if self.config.engine == "tff":
            from fedtrain.backends.federated.engines.tff_engine import Computations, TffSettings

            self._computations = Computations(self.learner, config.select(TffSettings))

    def problems(self) -> Iterator[str]:
        return compatibility.problems(self.learner.combination, self.learner.setup)

    def open_noise(self, run: RunDirectory) -> None:
        noise_key.load_or_store(run, self.learner.secret_draws)
        if self.config.protects_rows:
            simulated_accounts(self._federation).draws = self.learner.secret_draws

    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        config, learner = self.config, self.learner
        if self._on_cluster:
            entry, arrays = f"{__package__}.engines.cluster:run_task", learner.data._asdict()
            job = Job(entry, _portable(config), learner.schema, run, start, arrays)
            return run_tasks(job, recorder, signals)
        observer = (
            PrivateDiagnostics(learner, self._federation, run) if config.protects_rows else None
        )
        with contextlib.closing(self.engine()) as engine:
            settings = config.select(LoopSettings)
            RoundLoop(learner, engine, settings, run, start, recorder, observer).run(signals.held)

    def privacy_spent(self, run: RunDirectory, step: int) -> Metrics:
        if not self.config.protects_rows:
            return {}
        return PrivateDiagnostics(self.learner, self._federation, run).spent(step)

    def engine(self) -> Engine:
        if self.config.engine == "compiled":
            return CompiledEngine(self.learner)
        from fedtrain.backends.federated.engines.tff_engine import TffEngine

        return TffEngine(self.learner, self._computations)

    def trained_model(
        self, run: RunDirectory, checkpoint: Checkpoint
    ) -> tuple[Servable, LocalModel]:
        learner, data = self.learner, self._data
        with contextlib.closing(learner.client_states(run.checkpoints)) as states:
            if learner.has_personal_models:
                checkpoint.load_client_states(states)
            models = learner.personal_models(
                checkpoint.step, stored.broadcast_in(checkpoint), states
            )
            by_client = self._client_outputs(models)
        servable, settings = learner.servable(models.averaged), self.config.select(BaselineSettings)
        train_baselines = functools.partial(baselines.scores, learner, data, settings)
        return servable, LocalModel(run, servable, by_client, train_baselines, checkpoint.step)

    def _client_outputs(self, models: personal.Models) -> ClientOutputs:
        data, test, validation, finetuned = self._data, None, None, None
        if self.learner.has_personal_models:
            clients = data.client_numbers(data.test_owners, len(data.test))
            test = models.outputs(data.test_x, data.test, clients)
            owners = self.learner.data.validation_clients
            validation = models.outputs(data.x, data.validation, owners)
        if self.config.finetune_epochs and data.test_owners is not None:
            finetuned = finetuning.outputs(self.learner, data, models)
        return ClientOutputs(test, validation, finetuned)


def _portable(config: Config) -> Config:
    """Replaces an algorithm's instance by flags, from which another process can rebuild it."""
    flags = catalog.as_flags(config.algorithm) if isinstance(config.algorithm, Algorithm) else None
    if flags is None or config.algorithm_args:
        return config
    return dataclasses.replace(config, algorithm=flags[0], algorithm_args=flags[1])
