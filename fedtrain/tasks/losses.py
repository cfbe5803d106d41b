"""The training loss, shared by every backend."""

from __future__ import annotations

import dataclasses

import numpy as np

from fedtrain.bridge import tf


@dataclasses.dataclass(frozen=True)
class Loss:
    """Softmax cross-entropy for class indices, and mean squared error for float targets."""

    class_weights: np.ndarray  # empty if there are none

    def per_example(self, labels: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's loss, and its derivative by the logits. Neither is class-weighted."""
        if labels.dtype.is_integer:
            return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)
        errors = logits - labels
        return tf.reduce_mean(errors * errors, axis=1), errors * (2 / labels.shape[1])

    def weighted(self, labels: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Multiplies one value per example, or one for all, by the examples' class weights."""
        if not len(self.class_weights):
            return values
        return values * tf.gather(np.array(self.class_weights), labels)
