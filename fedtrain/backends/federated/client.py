"""One client's round, as the papers have it: its steps, and then its report."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple, cast

from fedtrain.algorithms import base, fedprox, stability
from fedtrain.algorithms.checked import CheckedAlgorithm, FlatReport
from fedtrain.algorithms.optimizers import CLIENT_OPTIMIZERS
from fedtrain.algorithms.properties import ROUND_METHODS, Properties
from fedtrain.backends.federated.messages import Broadcast, Outcome, Totals
from fedtrain.backends.federated.passes import BatchPasses, ClientRows, RowPasses, blank_batch
from fedtrain.backends.federated.variables import Variables
from fedtrain.bridge import MOMENTUM, Weights, tf
from fedtrain.bridge.network import Network, TrainingPass
from fedtrain.bridge.randomness import KeyedDraws, stateless_seed
from fedtrain.data.schema import Schema
from fedtrain.tasks.losses import Loss


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """The options of a client's steps. A field unknown to `fast/native.py` disables that path."""

    seed: int
    optimizer: str
    clip_norm: float
    stability_guard: bool
    weight_decay: float
    proximal: bool
    protects_clients: bool
    protects_rows: bool
    update_clip_norm: float
    faulty_clients: float
    fault: str
    fault_scale: float


@dataclasses.dataclass(frozen=True)
class Setup:
    """The parts of a run that are the same for every client and round."""

    settings: StepSettings
    schema: Schema
    network: Network
    variables: Variables
    loss: Loss
    algorithm: CheckedAlgorithm
    properties: Properties


class Assignment(NamedTuple):
    """One client's part in a round. A field that the algorithm cannot read may be empty.

    Attributes:
      start: the weights from which it trains, unless those are the global ones.
    """

    broadcast: Broadcast
    round: tf.Tensor
    learning_rate: tf.Tensor
    client: tf.Tensor
    weight: tf.Tensor
    faulty: tf.Tensor
    steps: tf.Tensor
    size: tf.Tensor = ()
    initial_loss: tf.Tensor = ()
    state: Weights = ()
    local_layers: Weights = ()
    rows: ClientRows | tuple[()] = ()
    start: Weights = ()

    @property
    def first_weights(self) -> Weights:
        return self.start or self.broadcast.weights


class Batch(NamedTuple):
    """One step's examples, which may be followed by padding.

    Attributes:
      shares: each example's share in the batch's mean, or one share for all.
    """

    x: tf.Tensor
    y: tf.Tensor
    size: tf.Tensor
    shares: tf.Tensor

    @classmethod
    def of(cls, x: tf.Tensor, y: tf.Tensor, size: tf.Tensor) -> Batch:
        size = tf.cast(size, tf.float32)
        return cls(x, y, size, 1 / size)


class LocalModel(NamedTuple):
    """A client in training.

    Attributes:
      slots: the state of its optimiser.
      loss: the sum of the losses of the examples so far.
      state: the algorithm's state, if its `step_state` changes that.
    """

    weights: Weights
    slots: Weights
    loss: tf.Tensor
    examples: tf.Tensor
    state: Weights = ()


class LocalTraining:
    """Takes a client's optimiser steps, and makes its report."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._optimizer = CLIENT_OPTIMIZERS[setup.settings.optimizer]

    def assigned(self, assignment: Assignment) -> Assignment:
        """Fills in what the algorithm needs before a client's first step."""
        assignment = self.with_initial_loss(assignment, *ROUND_METHODS)
        if "start" not in self.setup.properties.overridden:
            return assignment
        start = self.setup.algorithm.start(self.as_algorithm_sees(assignment, 0))
        weights = self.setup.variables.shared.replaced(assignment.broadcast.weights, start)
        return assignment._replace(start=weights)

    def with_initial_loss(self, assignment: Assignment, *methods: str) -> Assignment:
        """Computes the client's loss at the global weights, if one of the methods reads that."""
        if "client.initial_loss" not in self.setup.properties.used(*methods):
            return assignment
        weights = self.setup.variables.shared.of(assignment.broadcast.weights)
        return assignment._replace(initial_loss=self._row_passes(assignment).mean_loss(weights))

    def start(
        self, weights: Weights, local_layers: Weights = (), state: Weights = ()
    ) -> LocalModel:
        """Returns the given weights with the client's own layers, and a fresh optimiser."""
        weights = self.setup.variables.local.replaced(weights, local_layers)
        slots = self._optimizer.init(weights[: self.setup.network.num_trainable])
        state = state if "step_state" in self.setup.properties.overridden else ()
        return LocalModel(weights, slots, tf.constant(0.0), tf.constant(0.0), state)

    def step(
        self, local: LocalModel, batch: Batch, assignment: Assignment, step: tf.Tensor
    ) -> LocalModel:
        """Takes one step of the client's optimiser on a batch. `step` counts from 0."""
        setup, shared, overridden = (
            self.setup,
            self.setup.variables.shared,
            self.setup.properties.overridden,
        )
        assignment = assignment._replace(state=local.state or assignment.state)
        batch = self.counted(batch._replace(y=self.labels(batch.y, assignment)), assignment)
        losses, gradients, after, outputs = self.training_pass(
            local.weights, batch, assignment, step
        )
        weights, statistics = after[: len(gradients)], after[len(gradients) :]
        client = functools.partial(self.stepping, assignment, step, batch, local.weights, outputs)

        gradients = self._conditioned(batch, assignment.learning_rate, gradients, weights)
        corrected = shared.of(gradients)
        if setup.settings.proximal:
            corrected = fedprox.with_proximal_term(
                corrected,
                shared.of(weights),
                shared.of(assignment.first_weights),
                assignment.broadcast.mu,
            )
        if "gradients" in overridden:
            corrected = setup.algorithm.gradients(corrected, shared.of(weights), client())
        gradients = shared.replaced(gradients, corrected)

        weights, slots = self._optimizer.apply(
            weights, gradients, local.slots, assignment.learning_rate, step + 1
        )
        weights, state = setup.network.constrained(weights), local.state
        if "step_state" in overridden:
            state = setup.algorithm.step_state(shared.of(weights), client())
        return LocalModel(
            (*weights, *statistics),
            slots,
            local.loss + batch.size * tf.reduce_sum(losses * batch.shares),
            local.examples + batch.size,
            state,
        )

    def _conditioned(
        self, batch: Batch, rate: tf.Tensor, gradients: Weights, weights: Weights
    ) -> Weights:
        """Applies the stability guard, clipping and weight decay to a batch's gradients."""
        settings, schema = self.setup.settings, self.setup.schema
        if settings.stability_guard:
            norms = stability.curvatures(schema, stability.squared_norms(batch.x), batch.y)
            mean_squared_norm = tf.reduce_sum(norms * batch.shares)
            gradients = _times(stability.factor(mean_squared_norm, rate), gradients)
        if settings.clip_norm and not settings.protects_rows:  # There each row's is clipped.
            norm = tf.maximum(self.norm(gradients), settings.clip_norm)
            gradients = _times(settings.clip_norm / norm, gradients)
        if settings.weight_decay:
            gradients = tuple(g + settings.weight_decay * w for g, w in zip(gradients, weights))
        return gradients

    def counted(self, batch: Batch, assignment: Assignment) -> Batch:
        """Returns the batch with the size by which its sums are divided."""
        return batch

    def training_pass(
        self, weights: Weights, batch: Batch, assignment: Assignment, step: tf.Tensor
    ) -> TrainingPass:
        """Computes the gradient of the batch's mean loss and of the algorithm's penalty."""
        setup = self.setup

        def loss(outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return setup.loss.with_gradients(batch.y, outputs, batch.shares)

        def penalty(outputs: tf.Tensor, trainable: Weights) -> tf.Tensor:
            watched = (*trainable, *weights[len(trainable) :])
            client = self.stepping(assignment, step, batch, watched, outputs)
            return setup.algorithm.penalty(setup.variables.shared.of(trainable), client)

        has_penalty = "penalty" in setup.properties.overridden
        return setup.network.training_pass(
            weights,
            batch.x,
            self._draws_of(assignment, step),
            loss,
            penalty if has_penalty else None,
        )

    def _draws_of(self, assignment: Assignment, step: tf.Tensor) -> KeyedDraws:
        return KeyedDraws(self.setup.settings.seed, (assignment.round, assignment.client, step))

    def labels(self, y: tf.Tensor, assignment: Assignment) -> tf.Tensor:
        """Returns the labels on which this client trains, flipped if it has that fault."""
        if not (self.setup.settings.faulty_clients and self.setup.settings.fault == "flip_labels"):
            return y
        return tf.where(assignment.faulty, self.setup.loss.flipped(y), y)

    def finish(
        self, totals: Totals, local: LocalModel, assignment: Assignment
    ) -> tuple[Totals, Outcome]:
        """Adds the report of a client that has taken all its steps, unless it has diverged."""
        setup, settings, variables = self.setup, self.setup.settings, self.setup.variables
        changes = tuple(w - start for w, start in zip(local.weights, assignment.first_weights))
        update, statistics = variables.shared.of(changes), variables.statistics.of(changes)
        if settings.faulty_clients and settings.fault == "scale_update":
            update = _times(tf.where(assignment.faulty, settings.fault_scale, 1.0), update)
        norm = self.norm(variables.shared.replaced(changes, update))
        is_finite = tf.math.is_finite(norm + local.loss)
        if settings.update_clip_norm:
            update = self._clipped(update)

        assignment = assignment._replace(state=local.state or assignment.state)
        report = FlatReport(update, assignment.state)
        if "report" in setup.properties.overridden:
            client = vars(self.as_algorithm_sees(assignment, assignment.steps))
            mean_loss = local.loss / local.examples
            report = setup.algorithm.report(update, base.ReportingClient(**client, loss=mean_loss))
            # The noise is sized for a bounded update, whatever the algorithm has made of it.
            update = self._clipped(report.update) if settings.protects_clients else report.update
        if setup.properties.overridden & {"report", "step_state"}:
            is_finite &= _is_usable(report)

        sent, weight = (*update, *statistics), report.weight
        weight = assignment.weight if weight is None else weight
        added = lambda: Totals(  # noqa: E731
            tuple(total + weight * part for total, part in zip(totals.update, sent, strict=True)),
            tuple(total + weight * part for total, part in zip(totals.extra, report.extra)),
            totals.weight + weight,
            totals.sampled_weight + assignment.weight,
            totals.loss + local.loss,
            totals.examples + local.examples,
            totals.diverged,
            tuple(map(tf.add, totals.logs, _logged(report))),
        )
        return (
            tf.cond(is_finite, added, lambda: totals._replace(diverged=totals.diverged + 1)),
            Outcome(is_finite, weight, sent, (*report.state, *variables.local.of(local.weights))),
        )

    def norm(self, tensors: Weights) -> tf.Tensor:
        return tf.linalg.global_norm(tensors)

    def _clipped(self, update: Weights) -> Weights:
        bound = self.setup.settings.update_clip_norm
        return _times(bound / tf.maximum(self.norm(update), bound), update)

    def stepping(
        self,
        assignment: Assignment,
        step: tf.Tensor,
        batch: Batch,
        weights: Weights,
        outputs: tf.Tensor,
    ) -> base.SteppingClient:
        """Returns the client in a step that began at `weights`, under which it had `outputs`."""
        if "batch" in self.setup.properties.used():
            draws = functools.partial(self._draws_of, assignment, step)
            conditioned = functools.partial(self._conditioned, batch, assignment.learning_rate)
            seen = BatchPasses(self.setup, weights, batch.x, batch.y, draws, conditioned).batch(
                outputs
            )
        else:
            seen = blank_batch(self.setup)
        client = self.as_algorithm_sees(assignment, step)
        return base.SteppingClient(**vars(client), batch=seen)

    def _row_passes(self, assignment: Assignment) -> RowPasses:
        local = self.setup.variables.local
        weights = local.replaced(assignment.broadcast.weights, assignment.local_layers)
        labels = functools.partial(self.labels, assignment=assignment)
        return RowPasses(self.setup, weights, cast(ClientRows, assignment.rows), labels)

    def as_algorithm_sees(self, assignment: Assignment, step: tf.Tensor | int) -> base.Client:
        broadcast, has_momentum = assignment.broadcast, self.setup.settings.optimizer == "momentum"
        passes = self._row_passes(assignment)
        return base.Client(
            global_weights=self.setup.variables.shared.of(broadcast.weights),
            shared=broadcast.shared,
            state=assignment.state,
            number=assignment.client,
            seed=stateless_seed(
                self.setup.settings.seed, (assignment.round, assignment.client, step)
            ),
            size=tf.cast(assignment.size, tf.float32),
            weight=assignment.weight,
            round=tf.cast(assignment.round, tf.float32),
            step=tf.cast(step, tf.float32),
            steps=tf.cast(assignment.steps, tf.float32),
            learning_rate=assignment.learning_rate,
            mu=broadcast.mu,
            momentum=tf.constant(MOMENTUM if has_momentum else 0.0),
            initial_loss=assignment.initial_loss,
            mean_loss=passes.mean_loss,
            mean_gradients=passes.mean_gradients,
        )


def _times(factor: tf.Tensor, tensors: Weights) -> Weights:
    return tuple(factor * tensor for tensor in tensors)


def _logged(report: FlatReport) -> Weights:
    """Returns the logs' values and their counts. A value that is not finite is left out."""
    if not report.logs:
        return ()
    values = tf.stack(list(report.logs.values()))
    is_finite = tf.math.is_finite(values)
    return tf.where(is_finite, values, tf.zeros_like(values)), tf.cast(is_finite, tf.float64)


def _is_usable(report: FlatReport) -> tf.Tensor:
    """Returns whether the report is finite throughout, and its weight is not negative."""
    weight = () if report.weight is None else (report.weight,)
    tensors = (*report.update, *report.state, *report.extra, *weight)
    finite = [tf.reduce_all(tf.math.is_finite(t)) for t in tensors if t.dtype.is_floating]
    return tf.reduce_all([*finite, *(value >= 0 for value in weight)])
