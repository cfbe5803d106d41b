"""The training loss, shared by every backend."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fedtrain.bridge import graphs, tf
from fedtrain.system import mistakes, references
from fedtrain.tasks.base import Task

LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Loss:
    """The task's loss, or --loss. Class weights enter the gradient, but not the records."""

    def __init__(
        self, task: Task, class_weights: np.ndarray, custom: str | LossFunction | None = None
    ) -> None:
        self._task = task
        self._class_weights = np.array(class_weights)  # This is empty if the classes count alike.
        self.custom = references.load(custom, "--loss") if custom else None
        # This takes the loss to the labels' own units. How a user's loss scales is not known.
        self.scale = 1.0 if self.custom else task.loss_scale
        if self.custom:
            self._try_out()

    def per_example(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not self.custom:
            return self._task.loss(y, outputs)[0]
        with mistakes.explaining_errors(self.custom, "--loss"):
            losses = self.custom(y, outputs)
        if not tf.is_tensor(losses) or not _has_one_value_per_row(losses.shape, outputs.shape[0]):
            found = f"shape {losses.shape}" if tf.is_tensor(losses) else f"{losses!r:.40}"
            raise mistakes.wrong_result(
                self.custom, "--loss", f"returned {found}, not one value for each example"
            )
        return tf.reshape(tf.cast(losses, tf.float32), tf.shape(outputs)[:1])

    def with_gradients(
        self, y: tf.Tensor, outputs: tf.Tensor, shares: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's loss, and the gradient by `outputs` of sum(share * weight * loss)."""
        shares = self.weighted(y, shares)
        if not self.custom:
            losses, gradients = self._task.loss(y, outputs)
            return losses, gradients * tf.reshape(shares, [-1, 1])
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = self.per_example(y, outputs)
            objective = tf.reduce_sum(losses * shares)
        gradients = tape.gradient(objective, outputs)
        if gradients is None:
            raise mistakes.wrong_result(self.custom, "--loss", "has no gradient by the outputs")
        return losses, tf.convert_to_tensor(gradients)

    def weighted(self, y: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Multiplies one value per example, or one for all, by the examples' class weights."""
        if not len(self._class_weights):
            return values
        return values * tf.gather(self._class_weights, y)

    def _try_out(self) -> None:
        """Traces it for a batch whose size no other axis has, so that a wrong axis shows."""
        labels, rows = self._task.label_spec(), self._task.num_outputs + 5
        graphs.trace(
            lambda y, outputs: self.with_gradients(y, outputs, tf.constant(1.0)),
            tf.TensorSpec([rows, *labels.shape[1:]], labels.dtype),
            tf.TensorSpec([rows, self._task.num_outputs]),
        )


def _has_one_value_per_row(shape: tf.TensorShape, rows: int | None) -> bool:
    return shape.is_compatible_with([rows]) or shape.is_compatible_with([rows, 1])
