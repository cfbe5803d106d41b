"""The training loss, shared by every backend."""

from __future__ import annotations

import numpy as np

from fedtrain.bridge import tf
from fedtrain.tasks.base import Task


class Loss:
    """The task's loss. Class weights enter what is minimised, but not what is reported."""

    def __init__(self, task: Task, class_weights: np.ndarray) -> None:
        self._task = task
        self._class_weights = np.array(class_weights)  # empty if there are none
        self.scale = task.loss_scale  # from the loss as it is trained to the loss as it is recorded

    def per_example(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return self._task.loss(y, outputs)[0]

    def with_gradients(
        self, y: tf.Tensor, outputs: tf.Tensor, shares: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's loss, and the gradient by `outputs` of sum(share * weight * loss)."""
        losses, gradients = self._task.loss(y, outputs)
        return losses, gradients * tf.reshape(self.weighted(y, shares), [-1, 1])

    def weighted(self, y: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Multiplies one value per example, or one for all, by the examples' class weights."""
        if not len(self._class_weights):
            return values
        return values * tf.gather(self._class_weights, y)
