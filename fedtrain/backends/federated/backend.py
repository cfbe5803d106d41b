"""Chooses where the rounds run, and exports what they trained."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.job import Job, refuse_closures
from fedtrain.backends.cluster.supervisor import run_tasks
from fedtrain.backends.federated import compatibility
from fedtrain.backends.federated.engines.compiled import CompiledEngine
from fedtrain.backends.federated.federation import Arrays, Federation
from fedtrain.backends.federated.loop import Engine, RoundLoop
from fedtrain.backends.federated.plans import Planner
from fedtrain.config import Config
from fedtrain.data.dataset import Dataset
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder
from fedtrain.serving.export import Servable
from fedtrain.system.signals import StopSignals
from fedtrain.trainer import Backend


class FederatedBackend(Backend):
    def __init__(self, config: Config, data: Dataset) -> None:
        self._cluster = spec.from_environment(config)
        on_cluster = bool(self._cluster or config.num_workers)
        self.config = config = compatibility.with_engine(config, on_cluster)
        if on_cluster:
            refuse_closures(config)
        self._data = data
        self._federation = Federation(config, data.schema, Arrays.of(data, config))
        self._process = None
        if config.engine == "tff":
            from fedtrain.backends.federated.engines.tff_engine import build_learning_process

            self._process = build_learning_process(self._federation)

    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        config, federation = self.config, self._federation
        if self._cluster or config.num_workers:
            arrays = federation.data._asdict()
            job = Job(
                f"{__package__}.engines.distributed:run_task",
                config,
                federation.schema,
                run,
                start,
                arrays,
            )
            cluster = self._cluster or spec.on_this_machine(config)
            return run_tasks(job, cluster, recorder, signals)
        with contextlib.closing(self._engine()) as engine:
            RoundLoop(federation, engine, run, start, recorder).run(signals.held)

    def _engine(self) -> Engine:
        if self._process is None:
            return CompiledEngine(self._federation)
        from fedtrain.backends.federated.engines.tff_engine import TffEngine

        return TffEngine(self._federation, self._process)

    def servable(self, groups: dict[str, Any]) -> Servable:
        self._federation.network.set_weights(groups["weights"])
        return Servable.of_keras(self._federation.network.model, self._data.schema)

    def finetuned_logits(self, groups: dict[str, Any]) -> np.ndarray | None:
        """Each client trains the final model alone: no proximal term, correction or fault."""
        config, data, federation = self.config, self._data, self._federation
        if not config.finetune_epochs or data.test_owners is None:
            return None
        alone = dataclasses.replace(
            config, local_steps=None, local_epochs=config.finetune_epochs, faulty_clients=0.0,
            engine="compiled", tff_aggregator=None, update_clip_norm=0.0, noise_multiplier=None,
            target_epsilon=None, delta=Config.delta, fednova=False, scaffold=False, warm_start=None,
        )  # fmt: skip
        local = Federation(alone, federation.schema, federation.data)
        state = local.server.initial_state()._replace(
            weights=tuple(groups["weights"]), mu=np.float32(0)
        )
        logits = np.full((len(data.test), data.schema.task.num_outputs), np.nan, np.float32)
        assert data.clients is not None
        owner = data.test_owners.set_categories(data.clients.names).codes
        plan = Planner(alone, local.clients).everyone(np.unique(owner[owner >= 0]).tolist())
        with contextlib.closing(CompiledEngine(local)) as engine:
            for work in plan.work:
                totals, rows = (
                    engine.train_alone(state, plan, work),
                    np.flatnonzero(owner == work.client),
                )
                if totals.weight:
                    moved = zip(state.weights, totals.update, strict=True)
                    local.network.set_weights(tuple(w + u / totals.weight for w, u in moved))
                    logits[rows] = local.scorer.logits(data.test_x, data.test[rows])
        return logits
