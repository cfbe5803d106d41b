"""Assembles the parts of a federated run that all engines share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedtrain import models
from fedtrain.algorithms import aggregators, catalog, stability
from fedtrain.algorithms.checked import CheckedAlgorithm
from fedtrain.algorithms.privacy import Privacy, PrivacySettings
from fedtrain.algorithms.properties import BatchSpecs, find_properties, specs_of
from fedtrain.backends.federated import compatibility, fast, personal
from fedtrain.backends.federated.blocks import BlockTraining
from fedtrain.backends.federated.client import LocalTraining, Setup, StepSettings
from fedtrain.backends.federated.dp_sgd import PoissonPlanner, PrivateTraining
from fedtrain.backends.federated.fedbuff import BufferedPlanner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.personal_weights import PersonalWeights
from fedtrain.backends.federated.plans import Planner, PlanSettings, Work
from fedtrain.backends.federated.server import Server, ServerSettings
from fedtrain.backends.federated.variables import Variables
from fedtrain.bridge import Arrays, tf
from fedtrain.bridge.network import Network
from fedtrain.config import Config
from fedtrain.data.clients import Clients
from fedtrain.data.dataset import Dataset
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.models import checks
from fedtrain.models.forward import Forward
from fedtrain.privacy.budget import BudgetSettings
from fedtrain.runs.client_states import ClientStates
from fedtrain.serving.export import Servable
from fedtrain.system.secret_draws import SecretDraws
from fedtrain.tasks import Task
from fedtrain.tasks.losses import Loss
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.scoring import Scoring, ScoringSettings

# What fine-tuning takes over from its run. It has no algorithm, proximal term, fault or noise.
_FINETUNING = (
    "seed", "model", "hidden_units", "dropout", "loss", "optimizer", "learning_rate", "batch_size",
    "shuffle", "clip_norm", "stability_guard", "weight_decay", "fast_paths",
)  # fmt: skip
_TRIAL_ROWS = 8  # A fast path is tried on this many rows if batches have no fixed size.
# A baseline also takes these, so that it may train for as long as the run.
_LENGTH = ("rounds", "local_epochs", "local_steps", "schedule", "final_rate_share", "horizon")


class FederatedData(NamedTuple):
    """All that training needs of a data set, in the form that a cluster's job carries.

    Attributes:
      targets: what the loss takes for each row.
      validation_clients: the number of each validation row's client, or -1.
      mean_weights: as in `Dataset`.
    """

    x: np.ndarray
    y: np.ndarray
    targets: np.ndarray
    client_rows: np.ndarray
    client_starts: np.ndarray
    validation: np.ndarray
    validation_clients: np.ndarray
    class_weights: np.ndarray
    mean_weights: np.ndarray

    @classmethod
    def of(cls, data: Dataset) -> FederatedData:
        """The rows' weights average 1 within each client, whose own weight makes up for that."""
        assert data.clients is not None
        return cls(
            data.x,
            data.y,
            _reweighted(data.targets, data.clients, 1 / data.mean_weights),
            data.clients.rows,
            data.clients.starts,
            data.validation,
            data.client_numbers(data.validation_owners, len(data.validation)),
            data.class_weights,
            data.mean_weights,
        )


def _reweighted(targets: np.ndarray, clients: Clients, factors: np.ndarray) -> np.ndarray:
    """Returns the targets, with the weights of each client's rows multiplied by its factor."""
    if not len(factors):
        return targets
    targets = targets.copy()
    targets[clients.rows, -1] *= np.repeat(factors, clients.sizes)
    return targets


class ClientSizes(NamedTuple):
    """All that a coordinator knows of its sites' rows."""

    sizes: np.ndarray
    class_weights: np.ndarray
    mean_weights: np.ndarray = np.zeros(0)


def _blanks(data: FederatedData | ClientSizes, task: Task) -> np.ndarray:
    """Marks the rows that have no label, or one of a class that was not named."""
    if isinstance(data, ClientSizes):
        return np.zeros(0, bool)
    return ~task.is_known(data.y) | np.isnan(data.y).reshape(len(data.y), -1).all(axis=1)


class Learner:
    """Holds a federated run's model, algorithm, planner, client step and server step.

    The constructor builds the model and checks the algorithm. The client's step is traced later.

    Attributes:
      data: the rows. Like `clients`, it is there only if the learner was given them.
    """

    def __init__(
        self,
        config: Config,
        schema: Schema,
        data: FederatedData | ClientSizes,
        on_cluster: bool = False,
        first_weights: Arrays | None = None,
    ) -> None:
        """If `first_weights` are given, they replace those that the model is built with."""
        self._config, self._on_cluster = config, on_cluster
        self.schema = schema
        self.clients_per_round, self._class_weights = config.clients_per_round, data.class_weights
        if isinstance(data, FederatedData):
            self.data = FederatedData(*map(np.ascontiguousarray, data))
            names = np.arange(len(data.client_starts) - 1)
            self.clients = Clients(names, self.data.client_rows, self.data.client_starts)
        clients: Clients | np.ndarray = (
            data.sizes if isinstance(data, ClientSizes) else self.clients
        )
        self.population = len(clients)

        model_settings = config.select(models.ModelSettings)
        self.network = network = Network(models.build_model(model_settings, schema))
        if first_weights is not None:
            network.start_from(first_weights)
        self._first_weights = network.get_weights()  # Scoring puts other weights into the network.
        self.forward = Forward(network.model, schema)
        self.scoring = Scoring(schema.task, config.select(ScoringSettings))
        self.local_layers = personal.find_layers(
            config.local_layers, network, model_settings, schema
        )
        self.setup = self._setup(
            Variables.of(network, personal.indices(self.local_layers, network))
        )
        self.aggregator = aggregators.create(config.select(aggregators.AggregatorSettings))
        algorithm = self.setup.algorithm
        sample = algorithm.sample if "sample" in algorithm.overridden else None
        self.secret_draws = SecretDraws(config.noise_seed)
        arguments = (config.select(PlanSettings), clients, self.secret_draws, sample)
        self.planner: Planner
        if config.protects_rows:
            blanks = _blanks(data, schema.task)
            self.planner = PoissonPlanner(*arguments, config.select(BudgetSettings), blanks)
        else:
            kind = BufferedPlanner if config.buffer_size else Planner
            self.planner = kind(*arguments, data.mean_weights)
        self.combination = config.select(compatibility.Combination)
        self.engine = compatibility.choose_engine(self.combination, self.setup, on_cluster)

    def _setup(self, variables: Variables) -> Setup:
        config, task = self._config, self.schema.task
        weights = variables.shared.of(self.network.get_weights())
        algorithm = CheckedAlgorithm(
            catalog.create(config.select(catalog.AlgorithmChoice)), weights
        )
        batch = BatchSpecs(
            {each.name: tf.TensorSpec([None, *each.shape]) for each in self.schema.inputs}
            or tf.TensorSpec([None, *self.schema.input_shape]),
            task.label_spec(),
            tf.TensorSpec([None, *task.output_shape]),
            lambda name: self.network.hidden_layer(name, self.schema.input_shape).spec,
        )
        return Setup(
            config.select(StepSettings),
            self.schema,
            self.network,
            variables,
            Loss(task, self._class_weights, config.loss, self.schema.weighs_rows),
            algorithm,
            find_properties(algorithm, specs_of(weights), batch),
        )

    def examples(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a copy of some examples in stored form, and of their targets."""
        return self.schema.take(self.data.x, rows), self.data.targets.take(rows, axis=0)

    def guard_record(self, work: Sequence[Work], rate: float) -> dict[str, float]:
        """Returns the stability guard's metrics for a round, which follow from its plan alone."""
        if not (self._config.stability_guard and work):
            return {}
        norms = [each.batches.means_of(self._squared_norms) for each in work]
        return stability.record(np.concatenate(norms), rate)

    @functools.cached_property
    def _squared_norms(self) -> np.ndarray:
        norms, rows = np.zeros(len(self.data.x), np.float32), self.clients.rows
        norms[rows] = stability.squared_norms_of_rows(self.schema, self.data.x, rows)
        return stability.curvatures(self.schema, norms, self.data.targets)

    def check_model(self, data: Dataset) -> checks.ModelChecks:
        settings = self._config.select(models.ModelSettings)
        return checks.check_model(
            self.network.model, settings, data, self.setup.loss, is_federated=True
        )

    def check(self) -> None:
        """Refuses whatever would fail or mislead later, so that it shows before any training."""
        compatibility.check(self.combination, self.setup)
        if (self._config.buffer_size or 0) > self.population:
            raise UserError(
                f"--buffer_size is {self._config.buffer_size}, but there are {self.population} "
                "clients, and a step takes each at most once; lower it."
            )
        self.planner.cohort(1)
        self.planner.check_size("--local_steps" if self._config.local_steps else "--local_epochs")
        if self._config.finetune_epochs:
            self.planner.check_size("--finetune_epochs", self._config.finetune_epochs)
        try:
            self.blocks.prepare()
            self._personal_weights  # noqa: B018
        except UserError:
            raise
        except Exception as error:
            if isinstance(self._config.model, str) and ":" not in self._config.model:
                raise
            raise UserError(
                f"--model cannot be trained in a graph: {models.cause_of(error)}"
            ) from error
        self.server  # noqa: B018
        if self.aggregator and self._config.aggregator not in tuple(aggregators.ROBUST):
            size = sum(spec.shape.num_elements() for spec in self.blocks.totals_spec.update)
            aggregators.try_out(self.aggregator, self.clients_per_round, size)

    @functools.cached_property
    def privacy(self) -> Privacy | None:
        if not self._config.protects_clients:
            return None
        return Privacy(self._config.select(PrivacySettings), self.population, self.secret_draws)

    @functools.cached_property
    def blocks(self) -> BlockTraining:
        batch_size, each_update = self.planner.batch_size, self.aggregator is not None
        if isinstance(self.planner, PoissonPlanner):
            private = PrivateTraining(self.setup, self.planner, self.secret_draws)
            return BlockTraining(private, batch_size, each_update)
        if not self._config.fast_paths:
            return BlockTraining(LocalTraining(self.setup), batch_size, each_update)
        runs_on = "tff" if self.engine == "tff" else "cluster" if self._on_cluster else "threads"
        trial = None
        if not self._config.select(models.ModelSettings).is_built_in:
            trial = self.examples(self.clients.rows[: batch_size or _TRIAL_ROWS])
        return fast.block_training(self.setup, self.planner, each_update, runs_on, trial)

    @functools.cached_property
    def server(self) -> Server:
        settings = self._config.select(ServerSettings)
        total_weight = self.planner.weights.sum(dtype=float)
        return Server(settings, self.setup, self.blocks.totals_spec, total_weight, self.privacy)

    def client_states(
        self, folder: Path | None = None, weights: Sequence[np.ndarray] | None = None
    ) -> ClientStates:
        """Returns a store with every client at its initial state. It spills into `folder`.

        The local layers start from `weights`, or else from the model's.
        """
        layers = self.setup.variables.local.of(weights or self.server.initial_state.weights)
        return ClientStates((*self.setup.algorithm.initial_state, *layers), self.population, folder)

    @property
    def clients_keep_states(self) -> bool:
        return bool(self.setup.algorithm.initial_state or self.local_layers)

    @property
    def has_personal_models(self) -> bool:
        return bool(self.local_layers) or "personal" in self.setup.properties.overridden

    @functools.cached_property
    def _personal_weights(self) -> PersonalWeights | None:
        return PersonalWeights(self) if "personal" in self.setup.properties.overridden else None

    def servable(self, weights: Arrays) -> Servable:
        self.network.set_weights(weights)
        names = tuple(layer.name for layer in self.local_layers)
        servable = Servable.of_keras(self.network.model, self.schema)
        return dataclasses.replace(servable, local_layers=names)

    def for_finetuning(self) -> Learner:
        """Returns a learner on the same clients and model, whose round is one fine-tuning."""
        config = self._config
        options = {name: v for name, v in config.applicable().items() if name in _FINETUNING}
        alone = Config.from_options(
            engine="compiled", clients_per_round=1, local_epochs=config.finetune_epochs, **options
        )
        return Learner(alone.resolved(), self.schema, self.data)

    def for_baseline(self, pooled: bool) -> Learner:
        """Returns a learner under which each client trains alone, or one has all the rows."""
        config, data = self._config, self.data
        options = {n: v for n, v in config.applicable().items() if n in (*_FINETUNING, *_LENGTH)}
        if pooled:
            data = data._replace(
                targets=_reweighted(data.targets, self.clients, data.mean_weights),
                client_starts=np.array([0, len(data.client_rows)]),
                mean_weights=np.zeros(0),
            )
            options["local_steps"] = (
                config.local_steps and config.local_steps * config.clients_per_round
            )
        alone = Config.from_applicable(engine="compiled", clients_per_round=1, **options)
        return Learner(alone.resolved(), self.schema, data, first_weights=self._first_weights)

    def personal_models(
        self, number: int, broadcast: Broadcast, states: ClientStates
    ) -> personal.Models:
        """Returns the clients' models after a round, from what the server would send them next."""
        own = self._personal_weights
        of_client = functools.partial(own.of, number, broadcast, states) if own else None
        return personal.Models(
            self.setup, self.forward, broadcast.weights, states, self.planner.weights, of_client
        )

    def training_loss(self, models: personal.Models) -> float | None:
        """Returns the mean loss over all clients' rows."""
        data, clients = self.data, self.clients
        owners = np.repeat(np.arange(len(clients)), clients.sizes)
        outputs = models.outputs(data.x, clients.rows, owners)
        return self.scoring.objective(data.y[clients.rows], outputs)

    def validate(self, models: personal.Models) -> Metrics:
        data = self.data
        outputs = models.outputs(data.x, data.validation, data.validation_clients)
        return self.scoring.score(data.y[data.validation], outputs)
