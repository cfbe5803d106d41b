"""The federated backend of a coordinator, which knows its clients' sizes but has no rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedtrain import tasks
from fedtrain.algorithms import catalog
from fedtrain.algorithms.privacy import PrivacySettings
from fedtrain.backends.federated import compatibility, stored
from fedtrain.backends.federated.learner import ClientSizes, Learner
from fedtrain.backends.federated.loop import LoopSettings, RoundLoop
from fedtrain.backends.federated.remote.engine import RemoteEngine, shared_weights
from fedtrain.backends.federated.remote.ledger import PrivacyWithLedger
from fedtrain.backends.federated.remote.private_engine import BudgetSpent, PrivateEngine
from fedtrain.backends.federated.remote.questions import BuildModel, ExportModel, SharedWeights
from fedtrain.config import Config
from fedtrain.data import defaults
from fedtrain.data.schema import Schema
from fedtrain.errors import RunError, UserError
from fedtrain.federation.base import Federation
from fedtrain.federation.private.noisy_question import spent_at_sites
from fedtrain.models import ModelSettings, checks
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.client_states import ClientStates
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.identity import is_code
from fedtrain.runs.recorder import Recorder
from fedtrain.serving import exported
from fedtrain.serving.export import Servable
from fedtrain.system import references
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.system.signals import StopSignals
from fedtrain.tasks.metrics import Metrics
from fedtrain.trainer import Backend

log = logging.getLogger(__name__)


class RemoteLearner(Learner):
    """The coordinator's `Learner`. A client's state is just the round in which it last counted."""

    def __init__(self, config: Config, schema: Schema, clients: ClientSizes) -> None:
        config = dataclasses.replace(config, engine="compiled", fast_paths=False)
        super().__init__(config, schema, clients)

    @functools.cached_property
    def privacy(self) -> PrivacyWithLedger | None:
        if not self._config.protects_clients:
            return None
        settings = self._config.select(PrivacySettings)
        return PrivacyWithLedger(settings, self.population, self.secret_draws)

    def client_states(
        self, folder: Path | None = None, weights: Sequence[np.ndarray] | None = None
    ) -> ClientStates:
        return ClientStates((np.zeros((), np.int32),) * self.clients_keep_states, self.population)


class RemoteBackend(Backend):
    export_holds = "their first values, and each site's export its own"

    def __init__(self, federation: Federation) -> None:
        self.config, self._federation, study = federation.config, federation, federation.study
        assert study.client_sizes is not None
        clients = ClientSizes(study.client_sizes, study.class_weights, np.array(study.mean_weights))
        self._learner = learner = RemoteLearner(self.config, federation.schema, clients)
        self.algorithm_name = catalog.name_of(learner.setup.algorithm.algorithm)
        settings = self.config.select(ModelSettings)
        self.checks = checks.check_without_rows(learner.network.model, settings, federation.schema)
        refuse_in_a_new_run(*self.checks.problems)
        # The sites build their models while this process traces its own.
        federation.begin(
            BuildModel(learner.network.get_weights(), self.checks.reference_outputs["outputs"])
        )
        learner.check()

    def problems(self) -> Iterator[str]:
        return compatibility.problems(self._learner.combination, self._learner.setup)

    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        learner, privacy = self._learner, self._learner.privacy
        if privacy:
            privacy.open_ledger(run)
        kind = PrivateEngine if self.config.protects_rows else RemoteEngine
        engine, settings = kind(learner, self._federation, run), self.config.select(LoopSettings)
        try:
            RoundLoop(learner, engine, settings, run, start, recorder, engine).run(signals.held)
            is_spent = bool(privacy and privacy.is_exhausted)
        except BudgetSpent:
            is_spent = True
        reached = recorder.history[-1]["step"] if recorder.history else start
        if is_spent and reached < self.config.rounds:
            problem = (
                f"--target_epsilon is spent after round {reached}. Rounds that a crash undid count "
                "too."
            )
            if not reached:
                raise RunError(f"{problem} No checkpoint was saved, so there is no model.")
            log.warning("%s The run ends here.", problem)

    def trained_model(
        self, run: RunDirectory, checkpoint: Checkpoint
    ) -> tuple[Servable, SharedWeights]:
        learner, broadcast = self._learner, stored.broadcast_in(checkpoint)
        with contextlib.closing(learner.client_states()) as states:
            if learner.has_personal_models:
                checkpoint.load_client_states(states)
            model = shared_weights(learner, checkpoint.step, broadcast, states)
        return learner.servable(broadcast.weights), model

    def privacy_spent(self, run: RunDirectory, step: int) -> Metrics:
        if (privacy := self._learner.privacy) is None:
            return spent_at_sites(self._federation)
        privacy.open_ledger(run)
        return privacy.record(step)

    def hand_over(self, run: RunDirectory, checkpoint: Checkpoint) -> None:
        model = self.trained_model(run, checkpoint)[1]
        thresholds = exported.read_schema(run.export).task.thresholds_in_use
        is_private = bool(exported.read_notes(run.path).private)
        self._federation.deliver(run, ExportModel(model, thresholds, is_private))


def check_before_waiting(config: Config, sites: int) -> bool:
    """Holds the algorithm against the other flags on a stand-in model, before any site is there.

    Returns whether the algorithm chooses each round's clients itself.
    """
    for name in ("model", "loss", "metrics"):
        if isinstance(code := getattr(config, name), str) and (name != "model" or ":" in code):
            references.load(code, f"--{name}")
    catalog.create(config.select(catalog.AlgorithmChoice))
    stand_in = Config.from_applicable(
        **{
            **config.applicable(),
            **dict.fromkeys(("warm_start", "loss", "metrics", "hidden_units", "sequence_length")),
            "model": "mlp",
            "stability_guard": False,
        }
    )
    local_layers = ("head",) * bool(config.local_layers)
    stand_in = dataclasses.replace(stand_in, hidden_units=(2,), local_layers=local_layers)
    if config.protects_rows:
        stand_in = stand_in.with_defaults(rounds=1, horizon=1, batch_size=0, clip_norm=1.0)
        # A model that mixes rows had better be refused before the profile has spent anything.
        if is_code("model", config.model):
            options = stand_in.applicable() | {"model": config.model, "local_layers": None}
            _check_stand_in(Config.from_applicable(**options), sites)
    return _check_stand_in(stand_in, sites)


def _check_stand_in(config: Config, sites: int) -> bool:
    schema = Schema(tasks.of_classes("01"), shape=(2,))
    clients = ClientSizes(np.ones(sites, int), np.zeros(0, np.float32))
    try:
        learner = RemoteLearner(defaults.with_step_size(config, schema), schema, clients)
    except UserError:  # The code may be written for the real model or data, and is checked later.
        return False
    if learner.has_personal_models and (config.test_clients or config.split == "clients"):
        raise UserError(
            "--algorithm has personal models, so each tested site must have trained. Remove "
            "--test_clients or --split=clients."
        )
    compatibility.check(learner.combination, learner.setup)
    refuse_in_a_new_run(*compatibility.problems(learner.combination, learner.setup))
    return "sample" in learner.setup.properties.overridden
