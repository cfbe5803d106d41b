"""A trained model as it is sent to real sites: its weights, from which each builds its own copy."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING

import numpy as np

from fedtrain.config import Config
from fedtrain.data.rows import Part
from fedtrain.data.schema import Schema
from fedtrain.federation.client import Client
from fedtrain.federation.evaluation import Model
from fedtrain.system import kernels

if TYPE_CHECKING:
    from fedtrain.serving.export import Servable

# An evaluation asks several questions about the same outputs.
_LAST: weakref.WeakKeyDictionary[Client, tuple[tuple[np.ndarray, ...], Part, np.ndarray]]
_LAST = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class TrainedWeights(Model):
    """The weights of the Keras model that the study's options describe.

    Attributes:
      offsets: for each client that has an intercept of its own, what that adds to the outputs.
    """

    round: int
    weights: tuple[np.ndarray, ...]
    offsets: tuple[np.ndarray, ...] = ()

    def of(self, client: Client) -> TrainedWeights:
        """Returns the model with a site's own intercept, which is the last of the weights."""
        if not self.offsets or client.is_held_out:
            return self
        *others, bias = self.weights
        return TrainedWeights(self.round, (*others, bias + self.offsets[client.number]))

    def servable(self, config: Config, schema: Schema) -> Servable:
        kernels.choose_kernels(config.model, schema.input_shape)  # That must precede TensorFlow.
        from fedtrain import models
        from fedtrain.bridge import layers
        from fedtrain.runs.checkpoints import check_shapes
        from fedtrain.serving.export import Servable

        model = models.new_model(config.select(models.ModelSettings), schema)
        check_shapes(self.weights, layers.variables(model), "the coordinator's model")
        layers.set_weights(model, self.weights)
        return Servable.of_keras(model, schema)

    def outputs(self, client: Client, part: Part) -> np.ndarray:
        own, last = self.of(client), _LAST.get(client)
        if not (last and last[1] == part and all(map(np.array_equal, last[0], own.weights))):
            examples, rows = client.rows.part(part)
            data = dataclasses.replace(client.data, examples=examples)
            outputs = own.servable(client.config, client.schema).outputs(data, rows)
            _LAST[client] = (own.weights, part, outputs)
        return _LAST[client][2]
