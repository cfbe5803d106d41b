"""The models that belong to single clients: with --local_layers, or by an algorithm's `personal`.

FedPer (Arivazhagan et al., 2019) keeps the head local, and FedBN (Li et al., 2021) the BatchNorm
layers. A client's copy of them is the end of its record in `ClientStates`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fedtrain import models
from fedtrain.backends.federated.client import Setup
from fedtrain.bridge import Arrays, layers, tf
from fedtrain.bridge.network import Network
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.models.forward import Forward
from fedtrain.runs.client_states import ClientStates

Layers = list[tf.keras.layers.Layer]


def find_layers(
    names: Sequence[str], network: Network, settings: models.ModelSettings, schema: Schema
) -> Layers:
    """Returns the layers that --local_layers names. A real name wins over `head` or `batchnorm`."""
    model, found = network.model, []
    weighted = [layer for layer in layers.all_layers(model)[1:] if layer.weights]
    for name in names:
        chosen = [layer for layer in weighted if layer.name == name]
        if not chosen and name == "head":
            chosen = models.head_layers(model, settings, schema)
        elif not chosen and name == "batchnorm":
            chosen = layers.batch_norms(model)
        if not chosen:
            known = [layer.name for layer in weighted]
            raise UserError(
                f"--local_layers names {name!r}, but the model has no such layer with weights; it "
                f"has {listing(known)}.{suggestion(name, known)}"
            )
        found += [layer for layer in chosen if layer not in found]
    if set(range(network.num_trainable)) <= indices(found, network):
        raise UserError(
            "--local_layers leaves no trainable layer for the clients to share; name fewer layers, "
            "or use a deeper --model such as mlp."
        )
    return found


def indices(local: Layers, network: Network) -> set[int]:
    """Returns the indices of the layers' variables among the network's."""
    wanted = {id(variable) for layer in local for variable in layers.variables(layer)}
    return {index for index, variable in enumerate(network.variables) if id(variable) in wanted}


class Models:
    """Each client's own model. Without local layers or personal weights, all are one model."""

    def __init__(
        self,
        setup: Setup,
        forward: Forward,
        weights: Arrays,
        states: ClientStates,
        client_weights: np.ndarray,
        personal: Callable[[int, Arrays], Arrays] | None = None,
    ) -> None:
        """`personal` turns the weights of a client with its own layers into its personal ones."""
        self._setup, self._forward, self._local = setup, forward, setup.variables.local
        self._states, self._personal = states if self._local else None, personal
        self._with_layers = set(self._states.clients.tolist()) if self._states else set()
        self._owners = (
            set(np.flatnonzero(client_weights).tolist()) if personal else self._with_layers
        )
        # This is what the export holds, and what serves a client that has no model of its own.
        self.averaged = self._with_mean_layers(weights, client_weights)

    def _with_mean_layers(self, weights: Arrays, client_weights: np.ndarray) -> Arrays:
        if not self._states or not self._with_layers:
            return weights
        total = client_weights[self._states.clients].sum(dtype=float)
        means = [np.zeros(weight.shape) for weight in self._local.of(weights)]
        for clients, parts in self._states.pieces():
            for mean, part in zip(means, parts[-len(self._local) :], strict=True):
                mean += np.tensordot(client_weights[clients].astype(float) / total, part, 1)
        weights = self._local.replaced(weights, [mean.astype(np.float32) for mean in means])
        return tuple(map(np.asarray, self._setup.network.constrained(weights)))

    def of(self, client: int) -> Arrays:
        weights = self.averaged
        if self._states and client in self._with_layers:
            parts = self._states.read([client])[-len(self._local) :]
            weights = self._local.replaced(weights, [part[0] for part in parts])
        return (
            self._personal(client, weights)
            if self._personal and client in self._owners
            else weights
        )

    def outputs(self, x: np.ndarray, rows: np.ndarray, clients: np.ndarray) -> np.ndarray:
        """Returns each row's output under the model of its client."""
        clients = np.where(np.isin(clients, list(self._owners)), clients, -1)
        if not self._owners:
            self._setup.network.set_weights(self.averaged)
            return self._forward.outputs(x, rows)
        outputs = np.empty((len(rows), *self._setup.schema.task.output_shape), np.float32)
        for client, positions in by_client(clients).items():
            self._setup.network.set_weights(self.of(client))
            outputs[positions] = self._forward.outputs(x, rows[positions])
        return outputs


def by_client(clients: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the positions at which each number occurs."""
    order = np.argsort(clients, kind="stable")
    numbers, starts = np.unique(clients[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, starts[1:]), strict=False))
