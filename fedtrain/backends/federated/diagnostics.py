"""Computes a simulated round's traffic, validation and tracked metrics."""

from __future__ import annotations

import dataclasses

import numpy as np

from fedtrain.algorithms.properties import bytes_of
from fedtrain.backends.federated.learner import Learner
from fedtrain.backends.federated.messages import Broadcast
from fedtrain.backends.federated.personal import Models
from fedtrain.backends.federated.plans import Round
from fedtrain.backends.federated.variables import Subset
from fedtrain.bridge import graphs, layers, tf
from fedtrain.bridge.randomness import FixedDraws
from fedtrain.data.tables.encoding import expand
from fedtrain.runs.callbacks import Record
from fedtrain.runs.client_states import ClientStates
from fedtrain.tasks.metrics import finite

COMPRESSED_ABOVE = 256  # A tensor with no more values than this, such as a bias, is not compressed.


@dataclasses.dataclass(frozen=True)
class DiagnosticsSettings:
    track_global_loss: bool
    track_dissimilarity: bool
    tff_aggregator: object


class Diagnostics:
    """The `Observer` of a simulation."""

    def __init__(self, learner: Learner, settings: DiagnosticsSettings) -> None:
        self._learner = learner
        self._settings = settings
        self._bytes_down, self._bytes_up = self._bytes_per_client()
        if settings.track_dissimilarity:
            block = learner.blocks.block_spec
            self._gradient = graphs.trace(self._summed_gradient, block.x, block.y)

    def figures_of(self, plan: Round, stated_bytes: int | None) -> Record:
        """Returns the guard's metrics, and the bytes of payload that real clients would send."""
        up = stated_bytes
        if up is None and self._bytes_up is not None:
            up = self._bytes_up * len(plan.work)
        traffic = {"bytes_down": self._bytes_down * plan.sampled, "bytes_up": up}
        return {"train": {**self._learner.guard_record(plan.work, plan.learning_rate), **traffic}}

    def validation_of(self, number: int, broadcast: Broadcast, states: ClientStates) -> Record:
        record: Record = {}
        models = self._learner.personal_models(number, broadcast, states)
        if len(self._learner.data.validation):
            record["validation"] = self._learner.validate(models)
        if tracked := self._tracked(models):
            record["global"] = tracked
        return record

    def _bytes_per_client(self) -> tuple[int, int | None]:
        properties, aggregator = self._learner.setup.properties, self._settings.tff_aggregator
        sent = self._sent_variables()
        up = bytes_of(sent)
        if aggregator == "compression":  # A byte for each value, and two floats for their range.
            sizes = [spec.shape.num_elements() for spec in sent]
            up = sum(size + 8 if size > COMPRESSED_ABOVE else 4 * size for size in sizes)
        up += bytes_of(properties.extra) + 4 * properties.reports_weight
        is_known = aggregator in (None, "compression", "secure_sum")
        return bytes_of(sent) + bytes_of(properties.shared), up if is_known else None

    def _sent_variables(self) -> tuple[tf.Variable, ...]:
        """Returns the variables that travel. A frozen layer never changes, so it is left out."""
        learner, setup = self._learner, self._learner.setup
        x = expand(setup.schema, tf.constant(learner.examples(learner.clients.rows[:8])[0]))
        changing = setup.network.changing_statistics(x) & {*setup.variables.statistics.indices}
        return Subset((*setup.variables.shared.indices, *sorted(changing))).of(
            setup.network.variables
        )

    def _tracked(self, models: Models) -> dict[str, float | None]:
        """Returns the FedProx paper's two metrics, over all clients.

        With p_k a client's share of the examples, the loss is f = sum of p_k F_k, and the
        dissimilarity is the sum of p_k |grad F_k - grad f|^2.
        """
        learner, settings, figures = self._learner, self._settings, {}
        if settings.track_global_loss:
            figures["loss"] = learner.training_loss(models)
        if settings.track_dissimilarity:
            figures["dissimilarity"] = finite(self._dissimilarity(models))
        return figures

    def _dissimilarity(self, models: Models) -> float:
        learner = self._learner
        clients, size = learner.clients, learner.schema.batch_rows
        mean, mean_square = 0.0, 0.0
        for client, share in enumerate(clients.sizes / len(clients.rows)):
            if not client or learner.has_personal_models:
                learner.network.set_weights(models.of(client))
            batches = np.split(clients[client], range(size, len(clients[client]), size))
            total = sum(self._gradient(*learner.examples(rows)).numpy() for rows in batches)
            gradient = np.asarray(total, np.float64) / len(clients[client])
            mean, mean_square = mean + share * gradient, mean_square + share * gradient @ gradient
        return max(0.0, mean_square - np.dot(mean, mean))

    def _summed_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        setup = self._learner.setup
        with tf.GradientTape() as tape:
            outputs = layers.call(setup.network.model, expand(setup.schema, x), False, FixedDraws())
            losses = setup.loss.per_example(y, outputs)
        gradients = tape.gradient(losses, setup.variables.shared.of(setup.network.variables))
        return tf.concat([tf.reshape(g, [-1]) for g in gradients if g is not None], axis=0)
