"""The parts of a federated run that no engine changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms.optimizers import Tensors
from fedtrain.algorithms.privacy import Privacy
from fedtrain.backends.federated.blocks import ClientUpdate
from fedtrain.backends.federated.plans import Block, Planner, Round, Work
from fedtrain.backends.federated.scaffold import Scaffold
from fedtrain.backends.federated.server import Server
from fedtrain.bridge import tf
from fedtrain.bridge.network import Network
from fedtrain.config import Config
from fedtrain.data.clients import Clients
from fedtrain.data.dataset import Dataset
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, first_line
from fedtrain.models import build_model
from fedtrain.models.scoring import Scorer
from fedtrain.tasks.losses import Loss
from fedtrain.tasks.metrics import Metrics


class Arrays(NamedTuple):
    """All that training needs of a data set, in the form that a cluster's job carries."""

    x: Any
    y: Any
    client_rows: Any
    client_starts: Any
    validation: Any
    class_weights: Any

    @classmethod
    def of(cls, data: Dataset, config: Config) -> Arrays:
        assert data.clients is not None
        rows, starts = data.clients.rows, data.clients.starts
        return cls(data.x, data.y, rows, starts, data.validation, data.class_weights)


class Federation:
    def __init__(self, config: Config, schema: Schema, data: Arrays) -> None:
        self.config = config
        self.schema = schema
        self.data = Arrays(*map(np.asarray, data))
        population = len(data.client_starts) - 1
        self.clients = Clients(
            np.arange(population), self.data.client_rows, self.data.client_starts
        )
        self.privacy = Privacy(config, population) if config.private else None
        self.network = network = Network(build_model(config, schema), config.seed)
        batch_norms = [
            x for x in network.layers if isinstance(x, tf.keras.layers.BatchNormalization)
        ]
        if self.privacy and any(layer.trainable for layer in batch_norms):
            raise UserError(
                "BatchNorm's statistics would leak past the noise; use GroupNormalization or "
                "LayerNormalization with differential privacy."
            )
        self.planner = Planner(config, self.clients)
        self.server = Server(config, network, self.privacy)
        self.scorer = Scorer(network.model, schema)
        trainable = network.get_weights()[: network.num_trainable]
        sizes = self.clients.sizes if config.weighting == "examples" else np.ones(population)
        self.scaffold = Scaffold(trainable, sizes) if config.scaffold else None

        try:
            self.client = ClientUpdate(
                config, schema, network, Loss(schema.task, data.class_weights), self.planner
            )
        except Exception as error:
            if isinstance(config.model, str) and ":" not in config.model:
                raise
            raise UserError(f"--model cannot be trained in a graph: {first_line(error)}") from error

    def block(self, plan: Round, work: Sequence[Work]) -> Block:
        """With the examples of `work` gathered."""
        block, rows = self.planner.block(plan, work)
        return block._replace(x=self.data.x.take(rows, axis=0), y=self.data.y.take(rows, axis=0))

    def evaluate(self, weights: Tensors, rows: np.ndarray) -> Metrics:
        self.network.set_weights(weights)
        return self.scorer.metrics(self.data.x, self.data.y, rows)
