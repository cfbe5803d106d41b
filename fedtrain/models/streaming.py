"""Classification metrics that accumulate inside a graph."""

from __future__ import annotations

from numpy.typing import ArrayLike

from fedtrain.bridge import tf

_SCORES = ("accuracy", "precision", "recall", "f1")


class StreamingMetrics:
    """Accuracy, precision, recall and F1 over all the batches so far, as `metrics` defines them.

    Works eagerly, in `tf.function` and in v1 graphs, where the counts are a local variable. A score
    whose denominator is zero is 0.

    Args:
      num_classes: labels and predictions are class indices below this.
      positive_class: the class that precision, recall and F1 describe. By default that is 1 of two
        classes, and otherwise they are the mean over the classes seen.
    """

    def __init__(self, num_classes: int = 2, positive_class: int | None = None) -> None:
        if num_classes < 2 or not 0 <= (positive_class or 0) < num_classes:
            raise ValueError(f"Bad num_classes={num_classes} or positive_class={positive_class}.")
        self._classes = num_classes
        self._positive = 1 if positive_class is None and num_classes == 2 else positive_class
        keys = tf.compat.v1.GraphKeys
        self._counts = tf.compat.v1.Variable(
            # It is flat, so that it is not sharded.
            lambda: tf.zeros([num_classes**2], tf.float64),
            trainable=False,
            use_resource=True,
            collections=[keys.LOCAL_VARIABLES, keys.METRIC_VARIABLES],
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
            name="confusion_matrix",
        )

    def update(self, labels: ArrayLike, predictions: ArrayLike) -> dict[str, tf.Tensor]:
        """Adds a batch, and returns `result()` with that batch included."""
        indices = (tf.reshape(tf.cast(values, tf.int64), [-1]) for values in (labels, predictions))
        batch = tf.math.confusion_matrix(*indices, num_classes=self._classes, dtype=tf.float64)
        # In a v1 graph nothing but this dependency orders the read after the write.
        with tf.control_dependencies([self._counts.assign_add(tf.reshape(batch, [-1]))]):
            return self.result()

    def result(self) -> dict[str, tf.Tensor]:
        """The four scores, `confusion_matrix` (rows are true), per-class tp, fp, tn and fn."""
        counts = tf.reshape(self._counts.read_value(), [self._classes] * 2)
        total, tp = tf.reduce_sum(counts), tf.linalg.diag_part(counts)
        support, claimed = tf.reduce_sum(counts, axis=1), tf.reduce_sum(counts, axis=0)
        if self._positive is None:
            reported = tf.cast(support + claimed > 0, tf.float64)
        else:
            reported = tf.one_hot(self._positive, self._classes, dtype=tf.float64)
        ratio = tf.math.divide_no_nan

        def averaged(scores: tf.Tensor) -> tf.Tensor:
            return ratio(tf.reduce_sum(scores * reported), tf.reduce_sum(reported))

        whole = {
            "confusion_matrix": counts,
            "tp": tp,
            "fp": claimed - tp,
            "tn": total - support - claimed + tp,
            "fn": support - tp,
        }
        return {
            "accuracy": ratio(tf.reduce_sum(tp), total),
            "precision": averaged(ratio(tp, claimed)),
            "recall": averaged(ratio(tp, support)),
            "f1": averaged(ratio(2 * tp, support + claimed)),
            **{name: tf.cast(values, tf.int64) for name, values in whole.items()},
        }

    def reset(self) -> tf.Variable:
        """Zeroes the counts. In a v1 graph, run what it returns."""
        return self._counts.assign(tf.zeros(self._counts.shape, tf.float64))

    def eval_metric_ops(
        self, labels: ArrayLike, predictions: ArrayLike
    ) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        """The four scores in the form that `EstimatorSpec` takes."""
        values, updated = self.result(), self.update(labels, predictions)
        return {name: (values[name], updated[name]) for name in _SCORES}
