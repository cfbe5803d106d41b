"""Several yes-or-no labels for each example: a sigmoid and a binary cross-entropy for each."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from scipy import special

from fedtrain.answers import Part, Stays, Sums
from fedtrain.errors import UserError
from fedtrain.tasks import calibration, intervals, rankings, small_counts, thresholds
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.metric_sums import (
    ClassName,
    MetricSums,
    per_class_scores,
    per_class_table,
    right_rows,
)
from fedtrain.tasks.metrics import Metrics, finite, mean
from fedtrain.tasks.noisy_scoring import NoisyScoring, OfSeveralLabels
from fedtrain.tasks.rankings import Histogram, Scores

if TYPE_CHECKING:
    from fedtrain.bridge import tf


@dataclasses.dataclass(frozen=True)
class Multilabel(Task):
    """Predicts several yes-or-no labels. `classes` names them, and each is 0, 1 or NaN."""

    name = "multilabel"
    title = "multi-label classification"
    label_kind = "marks"
    headline = "micro_f1"
    higher_is_better = True
    unbounded_labels = slice(0)

    thresholds: tuple[float, ...] = ()

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Multilabel:
        numbers = tuple(range(len(labels.moments.mean)))
        return cls(labels.names or numbers)

    @property
    def scored_classes(self) -> list[int]:
        return list(range(len(self.classes)))

    @property
    def decided_classes(self) -> tuple[ClassName, ...]:
        return self.classes

    @property
    def thresholds_in_use(self) -> tuple[float, ...]:
        return self.thresholds or (thresholds.USUAL,) * len(self.classes)

    def with_thresholds(self, thresholds: tuple[float, ...]) -> Multilabel:
        return dataclasses.replace(self, thresholds=thresholds)

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs >= thresholds.as_logits(self.thresholds_in_use)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return np.shape(labels.moments.mean) == (len(self.classes),)

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.classes if isinstance(name, str))

    @property
    def num_outputs(self) -> int:
        return len(self.classes)

    def encode(self, labels: Labels) -> np.ndarray:
        if labels.shape[1] != len(self.classes):
            raise UserError(f"There are {labels.shape[1]} labels; expected {len(self.classes)}.")
        return labels.astype(np.float32)

    def class_counts(self, labels: LabelStatistics) -> np.ndarray:
        return labels.ones

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Returns a hash of each row's combination of labels, which is the same in any data."""
        return pd.util.hash_pandas_object(pd.DataFrame(y), index=False).to_numpy()

    def class_weights(self, setting: tuple[str, ...], counts: np.ndarray) -> np.ndarray:
        if setting:
            raise UserError(
                "--class_weights needs one class for each row. For several labels, use --threshold "
                "or --weight_column."
            )
        return super().class_weights(setting, counts)

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, len(self.classes)])

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        is_known, y = ~tf.math.is_nan(y), self.filled_in(y, outputs)
        losses = tf.where(is_known, tf.nn.sigmoid_cross_entropy_with_logits(y, outputs), 0.0)
        return tf.reduce_mean(losses, axis=1), (tf.sigmoid(outputs) - y) / len(self.classes)

    def filled_in(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.where(tf.math.is_nan(y), tf.stop_gradient(tf.sigmoid(outputs)), y)

    def noisy_scoring(self) -> NoisyScoring:
        return OfSeveralLabels(self)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        return 1 - y

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> MultilabelSums:
        is_known, logits = ~np.isnan(y), outputs.astype(np.float64)
        truth, guess = y > 0, self.predicted(outputs) & is_known

        def of_label(column: int) -> tuple[np.ndarray, np.ndarray]:
            return y[:, column], special.expit(outputs[:, column].astype(np.float64))

        with np.errstate(all="ignore"):
            losses = np.where(is_known, np.logaddexp(0, np.where(truth, -logits, logits)), 0).mean(
                1
            )
        squares = np.where(is_known, (special.expit(logits) - truth) ** 2, 0).mean(axis=1)
        figures = [losses, squares, self.headline_parts(y, outputs), is_known.mean(axis=1)]
        return MultilabelSums(
            self,
            rows=np.array([len(y), (truth == guess).all(axis=1).sum()]),
            known=is_known.sum(axis=0),
            outcomes=np.sum([truth & guess, ~truth & guess, truth & ~guess], axis=1),
            sums=np.array([losses.sum(), squares.sum()]),
            spread=Covariances.of(np.column_stack(figures)),
            ranking=Scores(len(self.classes), (of_label,)),
        )

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        truth, guess = y > 0, self.predicted(outputs) & ~np.isnan(y)
        return np.stack([2 * (truth & guess).sum(1), truth.sum(1) + guess.sum(1)], axis=1)

    def outputs_for(self, y: np.ndarray) -> np.ndarray:
        return 200 * y - 100

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = y.copy() if np.isnan(y).any() else y.astype(np.int32)
        return labels, special.expit(outputs.astype(np.float64))

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return special.logit(np.nanmean(y, axis=0, dtype=np.float64).clip(1e-9, 1 - 1e-9))

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        kinds = {
            "prediction": self.predicted(outputs).astype(np.int64),
            "probability": special.expit(outputs.astype(np.float64)),
        }
        return {
            f"{kind}_{name}": values[:, k]
            for kind, values in kinds.items()
            for k, name in enumerate(self.classes)
        }

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        is_given = outputs >= thresholds.as_logits(self.thresholds_in_use)
        return {
            "logits": outputs,
            "probabilities": tf.sigmoid(outputs),
            "prediction": tf.cast(is_given, tf.int64),
        }


@dataclasses.dataclass(frozen=True)
class MultilabelSums(MetricSums):
    """The metric sums of a multi-label task.

    All metrics but `accuracy` and `micro_f1` are means over the labels.

    Attributes:
      rows: how many there are, and in how many all known labels are right.
      known: for each label, the rows in which it is known. Only those count for it.
      outcomes: each label's true positives, false positives and false negatives.
      sums: the sums of the rows' losses and of their Brier scores.
      spread: the covariances of those two, the two parts of `micro_f1` and the share that is known.
      rounded_to: the k of `small_counts`.
    """

    task: Annotated[Multilabel, Stays()]
    rows: Annotated[np.ndarray, Sums()]
    known: Annotated[np.ndarray, Sums()]
    outcomes: Annotated[np.ndarray, Sums()]
    sums: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[Scores | Histogram, Part()]
    rounded_to: Annotated[int, Stays()] = 1

    def merge(self, other: MultilabelSums) -> MultilabelSums:
        return MultilabelSums(
            self.task,
            self.rows + other.rows,
            self.known + other.known,
            self.outcomes + other.outcomes,
            self.sums + other.sums,
            self.spread.merge(other.spread),
            self.ranking.merge(other.ranking),  # type: ignore[arg-type, union-attr]
        )

    def cells(self) -> np.ndarray:
        rows, right = self.rows
        return np.array(
            [right, rows - right, *self.outcomes.flat, *self.known - self.outcomes.sum(0)]
        )

    def rounded(self, min_count: int) -> MultilabelSums:
        return dataclasses.replace(self, rounded_to=min_count)

    def metrics(self) -> Metrics:
        task, (count, right) = self.task, self.rows.tolist()
        right = right_rows(right, count, self.rounded_to)
        outcomes = small_counts.blurred(self.outcomes, self.rounded_to)
        table = per_class_table(task.classes, self.known, self.outcomes, self.rounded_to)
        for scores, threshold in zip(table.values(), task.thresholds_in_use, strict=True):
            scores["threshold"] = threshold
        by_label = per_class_scores(*outcomes)
        pooled = per_class_scores(*outcomes.sum(axis=1))
        return {
            "num_examples": count,
            "loss": finite(self.sums[0] / self.known.mean()) if count else None,
            "micro_f1": float(pooled["f1"]) if count else None,
            "accuracy": right / count if count else None,
            **{
                name: mean(values[self.known > 0]) if count else None
                for name, values in by_label.items()
            },
            **rankings.areas(self.ranking, task.scored_classes),
            "brier": finite(self.sums[1] / self.known.mean()) if count else None,
            "ece": calibration.expected_error(self.ranking.calibration()),
            "per_class": table,
        }

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        metrics, rows = self.metrics(), self.rows[0] / inflation
        right = right_rows(self.rows[1], self.rows[0], self.rounded_to) / inflation
        error = self.spread.error_of_ratio
        found = {
            "loss": intervals.around(metrics["loss"], error(0, 4, rows), "log"),
            "micro_f1": intervals.around(metrics["micro_f1"], error(2, 3, rows), "logit"),
            "accuracy": intervals.of_share(right, rows),
            "brier": intervals.around(metrics["brier"], error(1, 4, rows), "log"),
        }
        return intervals.defined(found)
