"""Segmentation: a class for each position of an image, a volume or a signal."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Part, Stays, Sums
from fedtrain.errors import UserError, listing
from fedtrain.tasks import intervals, small_counts
from fedtrain.tasks.base import Task
from fedtrain.tasks.classification import log_softmax, probabilities
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.metric_sums import MetricSums
from fedtrain.tasks.metrics import Metrics, finite

if TYPE_CHECKING:
    from fedtrain.bridge import tf

log = logging.getLogger(__name__)

UNLABELLED = -1
_MOST_CLASSES_WITH_INTERVALS = 32  # Their covariances grow with the square of the number.


@dataclasses.dataclass(frozen=True)
class Segmentation(Task):
    """Predicts a mask. An example's loss is the mean cross-entropy over its labelled positions.

    An encoded mask has each class's index, `UNLABELLED` where no label was given, and the number
    of classes for one that training lacked. That counts as wrong, and is left out of the loss.

    Attributes:
      shape: that of one mask.
    """

    name = "segmentation"
    title = "segmentation"
    label_kind = "mask"
    headline = "dice"
    higher_is_better = True
    takes_example_losses = True

    shape: tuple[int, ...] = ()

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Segmentation:
        classes = sorted(int(name) for name, count in labels.counts.items() if count)
        if len(classes) < 2:
            raise UserError("The training masks have fewer than two classes; check them.")
        return cls(tuple(classes), labels.shape)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return labels.shape == self.shape and set(map(int, labels.counts)) <= set(self.classes)

    def _needs_classes(self, flag: str) -> UserError:
        remedy = "Weigh the positions in a --loss of your own" if "weights" in flag else "Remove it"
        return UserError(f"{flag} needs one class for each example, and not a mask. {remedy}.")

    @property
    def num_outputs(self) -> int:
        return len(self.classes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.num_outputs)

    @property
    def averaged_classes(self) -> slice:
        """The classes that Dice and IoU average over. Of two, that is only the foreground."""
        return slice(1, None) if len(self.classes) == 2 else slice(None)

    def encode(self, labels: Labels) -> np.ndarray:
        if labels.shape[1:] != self.shape:
            raise UserError(f"The masks have shape {labels.shape[1:]}; expected {self.shape}.")
        # The last entry serves UNLABELLED, which as an index counts from the end.
        indices = np.full(np.iinfo(labels.dtype).max + 2, self.num_outputs, np.int32)
        indices[list(self.classes)], indices[UNLABELLED] = range(self.num_outputs), UNLABELLED
        return indices[labels]

    def report_unseen(self, labels: Labels, subject: str) -> None:
        counts = LabelStatistics.of(labels).counts
        if not (unseen := [name for name in counts if int(name) not in self.classes]):
            return
        message = (
            f"The masks of {subject} have {listing(unseen)}, and the model {listing(self.classes)}"
        )
        if len(counts) - len(unseen) < 2:
            raise UserError(f"{message}; write them alike, or match them with --label_map.")
        log.warning("%s. Those positions count as wrong.", message)

    def class_counts(self, labels: LabelStatistics) -> np.ndarray:
        """Returns the number of masks in which each class occurs."""
        return np.array([labels.counts[str(name)] for name in self.classes], np.int64)

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y.max(axis=_positions(y))

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, *self.shape], tf.int32)

    def _has_class(self, y: tf.Tensor | np.ndarray) -> tf.Tensor | np.ndarray:
        return (y >= 0) & (y < self.num_outputs)

    def position_weights(self, y: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        counts = tf.cast(self._has_class(y), tf.float32)
        return tf.math.divide_no_nan(counts, tf.reduce_sum(counts, _positions(y), keepdims=True))

    def filled_in(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.where(self._has_class(y), y, tf.argmax(outputs, -1, output_type=tf.int32))

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        weights, truth = self.position_weights(y)[..., None], tf.one_hot(y, self.num_outputs)
        logs = tf.nn.log_softmax(outputs)
        losses = -tf.reduce_sum(weights * truth * logs, _positions(outputs))
        return losses, weights * (tf.exp(logs) - truth)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.where(self._has_class(y), self.num_outputs - 1 - y, y)

    def _counts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns each class's hits, true positions and predicted positions, in each example."""
        predicted, width = outputs.argmax(axis=-1), self.num_outputs + 1
        rows = width * np.arange(len(y)).reshape(-1, *[1] * len(self.shape))
        is_labelled = y != UNLABELLED
        chosen = (
            (rows + y)[y == predicted],
            (rows + y)[is_labelled],
            (rows + predicted)[is_labelled],
        )
        counts = [np.bincount(each, minlength=width * len(y)) for each in chosen]
        return np.reshape(counts, (3, len(y), width))[..., :-1]

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> SegmentationSums:
        has_class, axes = self._has_class(y), _positions(y)
        logs = np.take_along_axis(log_softmax(outputs), (y * has_class)[..., None], axis=-1)[..., 0]
        losses = -np.where(has_class, logs, 0).sum(axes) / has_class.sum(axes).clip(1)
        hits, true, predicted = counts = self._counts(y, outputs)
        each = [losses, hits.sum(axis=1), predicted.sum(axis=1)]
        if self.num_outputs <= _MOST_CLASSES_WITH_INTERVALS:
            each += [hits[:, self.averaged_classes], (true + predicted)[:, self.averaged_classes]]
        spread = Covariances.of(np.column_stack(each))
        return SegmentationSums(
            self, len(y), float(losses.sum()), counts.sum(axis=1), (true > 0).sum(axis=0), spread
        )

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        hits, true, predicted = self._counts(y, outputs)[..., self.averaged_classes]
        return np.column_stack([2 * hits, true + predicted, np.ones(len(y))])

    def headline_from_ratios(self, ratios: pd.DataFrame) -> pd.Series:
        half = ratios.shape[1] // 2
        return (ratios.iloc[:, :half] / ratios.iloc[:, half:].to_numpy()).mean(axis=1)

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y, probabilities(outputs)

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        counts = sum(np.bincount(m[self._has_class(m)], minlength=self.num_outputs) for m in y)
        return np.log(np.clip(counts, 1e-9, None))

    @property
    def predicted_from(self) -> tuple[str, tuple[int, ...]]:
        return "prediction", self.shape

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each row's mask as an array, and the share of its positions in each class."""
        masks, column = (
            outputs.astype(np.min_scalar_type(max(self.classes))),
            np.empty(len(outputs), object),
        )
        for row, mask in enumerate(masks):
            column[row] = mask
        shares = {
            f"share_{name}": (masks == name).mean(axis=_positions(masks)) for name in self.classes
        }
        return {"prediction": column, **shares}

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        class_id = tf.argmax(outputs, axis=-1)
        return {
            "logits": outputs,
            "probabilities": tf.nn.softmax(outputs),
            "class_id": class_id,
            "prediction": tf.gather(np.array(self.classes, np.int64), class_id),
        }


def _positions(values: tf.Tensor | np.ndarray) -> tuple[int, ...]:
    """Returns all axes but the first."""
    return tuple(range(1, len(values.shape)))


@dataclasses.dataclass(frozen=True)
class SegmentationSums(MetricSums):
    """A segmentation's metric sums. Accuracy, Dice and IoU pool the positions of all examples.

    Attributes:
      counts: for each class its hits, its true positions and its predicted positions.
      masks_with_class: the examples in which each class occurs.
      spread: how an example's loss and counts vary. Its positions are not independent, so the
        intervals count in examples.
      hidden_below: the fewest masks that a class needs for figures of its own.
    """

    task: Annotated[Segmentation, Stays()]
    rows: Annotated[int, Sums()]
    loss_sum: Annotated[float, Sums()]
    counts: Annotated[np.ndarray, Sums()]
    masks_with_class: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None
    hidden_below: Annotated[int, Stays()] = 1

    def merge(self, other: SegmentationSums) -> SegmentationSums:
        return SegmentationSums(
            self.task,
            self.rows + other.rows,
            self.loss_sum + other.loss_sum,
            self.counts + other.counts,
            self.masks_with_class + other.masks_with_class,
            self.spread.merge(other.spread),
        )

    def cells(self) -> np.ndarray:
        return np.append(self.masks_with_class, self.rows - self.masks_with_class)

    def rounded(self, min_count: int) -> SegmentationSums:
        return dataclasses.replace(self, hidden_below=min_count)

    def fewest_rows_behind(self) -> dict[str, int]:
        present = self.masks_with_class[self.masks_with_class > 0]
        return dict.fromkeys(("dice", "iou"), int(present.min(initial=self.rows)))

    def metrics(self) -> Metrics:
        hits, true, predicted = self.counts.astype(float)
        with np.errstate(all="ignore"):  # A class that is neither true nor predicted has no score.
            scores = {
                "dice": 2 * hits / (true + predicted),
                "iou": hits / (true + predicted - hits),
                "precision": hits / predicted,
                "recall": hits / true,
            }
            accuracy = finite(hits.sum() / predicted.sum())
        means = {
            n: finite(pd.Series(scores[n][self.task.averaged_classes]).mean())
            for n in ("dice", "iou")
        }
        support = small_counts.shown(self.masks_with_class, self.hidden_below)
        per_class = {
            str(name): {
                "support": support[k],
                **{
                    n: None if support[k] is None else finite(each[k]) for n, each in scores.items()
                },
            }
            for k, name in enumerate(self.task.classes)
        }
        loss = finite(self.loss_sum / self.rows) if self.rows else None
        return {
            "num_examples": self.rows,
            "loss": loss,
            "accuracy": accuracy,
            **means,
            "per_class": per_class,
        }

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        metrics, rows, spread = self.metrics(), self.rows / inflation, self.spread
        if not spread.count:
            return {}
        found = {
            "loss": intervals.around(metrics["loss"], spread.error_of_ratio(0, None, rows), "log"),
            "accuracy": intervals.around(
                metrics["accuracy"], spread.error_of_ratio(1, 2, rows), "logit"
            ),
        }
        hits, sizes = spread.mean[3:].reshape(2, -1)
        # Each class's Dice is 2 * hits / sizes, and its IoU hits / (sizes - hits).
        for name, factor, below in (("dice", 2, sizes), ("iou", 1, sizes - hits)):
            scale = np.divide(factor, below**2, np.zeros(len(below)), where=below > 0)
            gradient = np.concatenate([np.zeros(3), scale * sizes, -scale * hits])
            error = spread.standard_error(gradient, rows) / (np.count_nonzero(sizes) or math.nan)
            found[name] = intervals.around(metrics[name], error, "logit")
        return intervals.defined(found)
