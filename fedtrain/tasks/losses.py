"""The training loss, shared by every backend."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fedtrain.bridge import graphs, keras_settings, tf
from fedtrain.system import mistakes, references
from fedtrain.tasks.base import Task

LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_REFERENCE_ROWS = 16


class Loss:
    """The task's loss, or --loss. Weights of classes and rows enter the gradient, not the records.

    Its methods take `targets`: the encoded labels, or what `with_row_weights` has made of them.
    """

    def __init__(
        self,
        task: Task,
        class_weights: np.ndarray,
        custom: str | LossFunction | None = None,
        has_row_weights: bool = False,
    ) -> None:
        self._task = task
        self.class_weights = np.array(class_weights)  # This is empty if the classes count alike.
        self.has_row_weights = has_row_weights
        self.custom = references.load(custom, "--loss") if custom else None
        # This takes the loss to the labels' own units. How a user's loss scales is not known.
        self.scale = 1.0 if self.custom else task.loss_scale
        if self.custom:
            self._try_out()

    @property
    def targets_spec(self) -> tf.TensorSpec:
        labels = self._task.label_spec()
        if not self.has_row_weights:
            return labels
        return tf.TensorSpec([None, labels.shape[1:].num_elements() + 1])

    def labels(self, targets: tf.Tensor) -> tf.Tensor:
        if not self.has_row_weights:
            return targets
        spec = self._task.label_spec()
        return tf.cast(tf.reshape(targets[:, :-1], [-1, *spec.shape[1:]]), spec.dtype)

    def flipped(self, targets: tf.Tensor) -> tf.Tensor:
        wrong = self._task.flipped(self.labels(targets))
        if not self.has_row_weights:
            return wrong
        wrong = tf.cast(tf.reshape(wrong, [-1, targets.shape[1] - 1]), tf.float32)
        return tf.concat([wrong, targets[:, -1:]], axis=1)

    def per_example(self, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y = self.labels(targets)
        if not self.custom:
            return self._task.loss(y, outputs)[0]
        with mistakes.explaining_errors(self.custom, "--loss"), keras_settings.standard():
            losses = self.custom(self._task.filled_in(y, outputs), outputs)
        weights, places = self._task.position_weights(y), outputs.shape[:-1]
        if self._task.takes_example_losses and tf.is_tensor(losses) and losses.shape.rank == 1:
            weights, places = None, outputs.shape[:1]
        if not tf.is_tensor(losses) or not _has_one_value_each(losses.shape, places):
            found = f"shape {losses.shape}" if tf.is_tensor(losses) else f"{losses!r:.40}"
            each = "example" if weights is None else "position of each example"
            raise mistakes.wrong_result(
                self.custom, "--loss", f"returned {found}, not one value for each {each}"
            )
        losses = tf.reshape(tf.cast(losses, tf.float32), tf.shape(outputs)[: len(places)])
        return losses if weights is None else tf.reduce_sum(losses * weights, range(1, len(places)))

    def with_gradients(
        self, targets: tf.Tensor, outputs: tf.Tensor, shares: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's loss, and the gradient by `outputs` of sum(share * weight * loss)."""
        shares = self.weighted(targets, shares)
        if not self.custom:
            losses, gradients = self._task.loss(self.labels(targets), outputs)
            return losses, gradients * tf.reshape(shares, [-1, *[1] * len(self._task.output_shape)])
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = self.per_example(targets, outputs)
            objective = tf.reduce_sum(losses * shares)
        gradients = tape.gradient(objective, outputs)
        if gradients is None:
            raise mistakes.wrong_result(self.custom, "--loss", "has no gradient by the outputs")
        return losses, tf.convert_to_tensor(gradients)

    def weighted(self, targets: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Multiplies one value per example, or one for all, by the examples' weights."""
        if self.has_row_weights:
            values = values * targets[:, -1]
        if not len(self.class_weights):
            return values
        return values * tf.gather(self.class_weights, self.labels(targets))

    def _try_out(self) -> None:
        """Traces a user's loss with a batch size that no other axis has, to expose wrong axes."""
        spec, rows = self.targets_spec, max(self._task.output_shape) + 5
        graphs.trace(
            lambda targets, outputs: self.with_gradients(targets, outputs, tf.constant(1.0)),
            tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype),
            tf.TensorSpec([rows, *self._task.output_shape]),
        )


def has_unbounded_gradients(task: Task, custom: str | LossFunction) -> bool:
    """Whether the gradient of a user's loss keeps growing as the outputs move away from the labels.

    That of the squared error does. Those of the absolute error and of cross-entropy level off.
    """
    loss, spec = Loss(task, np.zeros(0), custom), task.label_spec()
    y = tf.ones([_REFERENCE_ROWS, *spec.shape[1:]], spec.dtype)
    directions = np.random.default_rng(0).normal(size=(_REFERENCE_ROWS, *task.output_shape))

    def steepest(scale: float) -> float:
        outputs = tf.constant(scale * directions, tf.float32)
        return float(np.abs(loss.with_gradients(y, outputs, tf.constant(1.0))[1]).max())

    return not steepest(1e4) <= 2 * steepest(1e2)  # One that overflows is unbounded too.


def _has_one_value_each(shape: tf.TensorShape, places: tf.TensorShape) -> bool:
    return shape.is_compatible_with(places) or shape.is_compatible_with([*places, 1])
