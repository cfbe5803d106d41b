"""The simulation's `Learner` for a server that knows its clients' sizes, but has no rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedtrain.algorithms import catalog
from fedtrain.algorithms.privacy import PrivacySettings
from fedtrain.backends.federated import compatibility
from fedtrain.backends.federated.learner import FederatedData, Learner
from fedtrain.backends.federated.plans import Planner, Work
from fedtrain.bridge import Arrays
from fedtrain.config import Config
from fedtrain.data import defaults
from fedtrain.data.clients import Batches
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.runs.client_states import ClientStates
from fedtrain.sites.coordinator.evaluation import Evaluation
from fedtrain.sites.coordinator.privacy import SitesPrivacy
from fedtrain.system import references
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.tasks import Classification
from fedtrain.tasks.base import with_row_weights
from fedtrain.tasks.metrics import Metrics

_TRIAL_ROWS = 8


class SitesPlanner(Planner):
    def work(self, number: int, client: int, straggles: bool) -> Work:
        """Each site draws its own batches."""
        return Work(client, Batches(*[np.zeros(0, np.int32)] * 3), straggles)


class MadeUpRows(NamedTuple):
    """What the model is vetted on here. Each site vets it again, on a batch of its own."""

    schema: Schema

    def trial_batch(self) -> tuple[np.ndarray, np.ndarray]:
        x = np.random.default_rng(0).random((_TRIAL_ROWS, *self.schema.input_shape), np.float32)
        return x, _made_up_targets(self.schema, _TRIAL_ROWS)


def _made_up_targets(schema: Schema, count: int) -> np.ndarray:
    spec = schema.task.label_spec()
    y = np.ones((count, *spec.shape[1:]), spec.dtype.as_numpy_dtype)
    return with_row_weights(y, np.ones(count) if schema.mean_weight else None)


class SitesFederation(Learner):
    """In place of a client's state it keeps the last round in which the client's report counted.

    Attributes:
      evaluation: what asks the sites for their results. It is set once they are connected.
    """

    planner_class = SitesPlanner
    evaluation: Evaluation

    def __init__(
        self, config: Config, schema: Schema, sizes: np.ndarray, class_weights: np.ndarray
    ) -> None:
        self._privacy_settings = config.select(PrivacySettings) if config.private else None
        nothing = np.zeros(0, np.int32)
        # Every row of every client is the same row of zeros, which takes no memory.
        data = FederatedData(
            np.zeros(
                (schema.window.length if schema.window else 1, *schema.row_shape), schema.dtype
            ),
            nothing,
            _made_up_targets(schema, 1),
            np.broadcast_to(np.int32(0), sizes.sum()),
            np.cumsum([0, *sizes]),
            nothing,
            nothing,
            class_weights,
        )
        super().__init__(
            dataclasses.replace(config, engine="compiled", fast_paths=False), schema, data
        )

    @functools.cached_property
    def privacy(self) -> SitesPrivacy | None:
        settings = self._privacy_settings
        return SitesPrivacy(settings, len(self.clients), self.secret_draws) if settings else None

    def guard_record(self, work: Sequence[Work], rate: float) -> dict[str, float]:
        """The sites report their factors, and the engine records those."""
        return {}

    @property
    def sites_keep_states(self) -> bool:
        return bool(self.setup.algorithm.initial_state or self.local_layers)

    def client_states(
        self, folder: Path | None = None, weights: Sequence[np.ndarray] | None = None
    ) -> ClientStates:
        return ClientStates((np.zeros((), np.int32),) * self.sites_keep_states, len(self.clients))

    @property
    def has_validation(self) -> bool:
        return True

    def validate(self, weights: Arrays, states: ClientStates | None = None) -> Metrics:
        assert states is not None
        tested = self.evaluation.on("validation", weights, states)
        return tested.metrics if tested.by_site else {}

    def training_loss(self, weights: Arrays, states: ClientStates) -> float | None:
        return self.evaluation.training_loss(weights, states)


def try_out(config: Config, sites: int) -> None:
    """Holds the algorithm against the other flags on a stand-in model, before any site is there."""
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
    schema, sizes = Schema(Classification((0, 1)), shape=(2,)), np.full(sites, _TRIAL_ROWS)
    stand_in = defaults.with_step_size(stand_in, schema)
    try:
        federation = SitesFederation(stand_in, schema, sizes, np.zeros(0, np.float32))
    except UserError:  # The algorithm may be written for its own model. It is checked with that.
        return
    compatibility.check(federation.combination, federation.setup)
    refuse_in_a_new_run(*compatibility.lapses(federation.combination, federation.setup))
