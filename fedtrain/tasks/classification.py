"""One class for each example: softmax cross-entropy, and the metrics of a confusion matrix."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from scipy import special

from fedtrain.answers import Part, Stays, Sums
from fedtrain.config.options import as_mapping
from fedtrain.errors import UserError, listing
from fedtrain.system.overrides import overridable
from fedtrain.tasks import calibration, intervals, rankings, small_counts, thresholds
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import LabelStatistics
from fedtrain.tasks.likelihood import GeneralisedLinear, Likelihood
from fedtrain.tasks.metric_sums import (
    ClassName,
    MetricSums,
    per_class_scores,
    per_class_table,
    right_rows,
)
from fedtrain.tasks.metrics import Metrics, finite, mean
from fedtrain.tasks.noisy_scoring import NoisyScoring, OfManyClasses, OfTwoClasses
from fedtrain.tasks.rankings import Bins, Histogram, Scores

if TYPE_CHECKING:
    from fedtrain.bridge import tf

log = logging.getLogger(__name__)

_FEWEST_OF_A_CLASS = 10  # With fewer test rows, a bootstrap of a class's scores is not reliable.


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """Predicts one class. A label is encoded as its index; unseen ones come after the last."""

    name = "classification"
    title = "classification"
    label_kind = "class"
    headline = "accuracy"
    higher_is_better = True

    # The class that precision, recall, F1 and AUC describe. With None they are means over the
    # classes that occur among the labels or the predictions.
    positive: int | None = None
    threshold: float | None = None  # With None, the likeliest class is predicted.

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Classification:
        return cls.of(labels.counts)

    @classmethod
    def of(cls, labels: Iterable[str]) -> Classification:
        """Builds the task from the labels' texts. Several, such as 1 and 1.0, may be one class."""
        texts = sorted(labels)
        by_key = dict(zip(reversed(class_keys(texts)), reversed(texts), strict=True))
        if len(by_key) < 2:
            raise UserError(
                f"The label has only one class in the training data ({listing(texts)}); "
                "check --label, or add examples of another class."
            )
        classes = _typed([by_key[key] for key in sorted(by_key)])  # type: ignore[type-var]
        return cls(classes, positive=1 if len(classes) == 2 else None)

    def with_positive_class(self, label: str | None) -> Classification:
        if label is None:
            return self
        if len(self.classes) > 2:
            raise UserError("--positive_class needs a label with two classes. Remove it.")
        return dataclasses.replace(self, positive=self.index(label, "--positive_class"))

    @property
    def scored_classes(self) -> list[int]:
        return list(range(len(self.classes))) if self.positive is None else [self.positive]

    @property
    def decided_classes(self) -> tuple[ClassName, ...]:
        return () if self.positive is None else (self.classes[self.positive],)

    @property
    def thresholds_in_use(self) -> tuple[float, ...]:
        return () if self.threshold is None else (self.threshold,)

    def with_thresholds(self, thresholds: tuple[float, ...]) -> Classification:
        return dataclasses.replace(self, threshold=thresholds[0] if thresholds else None)

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        if self.threshold is None or self.positive is None:
            return outputs.argmax(axis=1)
        margin = outputs[:, self.positive] - outputs[:, 1 - self.positive]
        is_positive = margin >= thresholds.as_logits(self.thresholds_in_use)
        return np.where(is_positive, self.positive, 1 - self.positive)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return bool(self.is_known(self._indices(list(labels.counts))).all())

    @property
    def num_outputs(self) -> int:
        return len(self.classes)

    def index(self, label: str, flag: str) -> int:
        index = int(self._indices([label])[0])
        if index >= len(self.classes):
            raise UserError(f"{flag} names {label!r}; the classes are {listing(self.classes)}.")
        return index

    def encode(self, labels: pd.Series) -> np.ndarray:
        return self._indices(list(labels.cat.categories))[labels.cat.codes.to_numpy()]

    def _indices(self, texts: list[str]) -> np.ndarray:
        known = class_keys([str(name) for name in self.classes])
        indices = {key: index for index, key in enumerate(known)}
        is_typed = isinstance(known[0], float) or set(known) == {"false", "true"}
        keys = [class_keys([text])[0] if is_typed else text for text in texts]
        if isinstance(known[0], float):  # 250.10 is the class 250.1, unless that is here too.
            own = {key: str(name) for key, name in zip(known, self.classes) if str(name) in texts}
            keys = [
                t if k in own and len(_codes([t, own[k]])) > 1 else k for t, k in zip(texts, keys)
            ]
        return np.array([indices.setdefault(key, len(indices)) for key in keys], np.int32)

    def is_known(self, y: np.ndarray) -> np.ndarray:
        return y < len(self.classes)

    def report_unseen(self, labels: pd.Series, subject: str) -> None:
        unseen = ~self.is_known(self.encode(labels))
        if not unseen.any():
            return
        message = (
            f"{unseen.sum()} of the {len(unseen)} labels in {subject} were never seen in training: "
            f"{listing(labels[unseen].unique())}"
        )
        if unseen.mean() > 0.5:
            raise UserError(
                f"{message}. The classes are {listing(self.classes)}; match them with "
                "--label_map=OLD:NEW,OLD:NEW."
            )
        log.warning("%s. They count as wrong.", message)

    def class_counts(self, labels: LabelStatistics) -> np.ndarray:
        indices, counts = self._indices(list(labels.counts)), list(labels.counts.values())
        return np.bincount(indices, counts, len(self.classes)).astype(np.int64)

    def weighted_counts(self, labels: LabelStatistics) -> np.ndarray:
        indices, weights = self._indices(list(labels.weights)), list(labels.weights.values())
        return np.bincount(indices, weights, len(self.classes))

    def class_weights(self, setting: tuple[str, ...], counts: np.ndarray) -> np.ndarray:
        if not setting:
            return np.zeros(0, np.float32)
        if setting == ("balanced",):
            return (counts.sum() / (len(counts) * np.where(counts > 0, counts, 1))).astype(
                np.float32
            )
        weights = np.ones(len(self.classes), np.float32)
        for name, text in as_mapping(setting).items():
            weight = pd.to_numeric(text, errors="coerce")
            if not name or not 0 <= weight < np.inf:
                raise UserError("--class_weights must be balanced, or CLASS:WEIGHT,CLASS:WEIGHT.")
            weights[self.index(name, "--class_weights")] = weight
        return weights

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None], tf.int32)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=outputs, labels=y)

    def likelihood(self) -> Likelihood:
        if (positive := self.positive) is None:
            raise UserError(
                f"--backend=newton fits two classes, but the label has {len(self.classes)}: "
                f"{listing(self.classes, 6)}. Merge them with --label_map, set --task=regression "
                "or --task=counts for a quantity, or use another backend."
            )

        def of_rows(
            y: np.ndarray, log_odds: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            sign = np.where(y == positive, -1.0, 1.0)
            wrong = special.expit(sign * log_odds)  # This keeps its digits when it is tiny.
            losses = np.logaddexp(0, sign * log_odds)
            return losses, sign * wrong, wrong * special.expit(-sign * log_odds)

        return GeneralisedLinear(
            model="logistic regression", ratio="odds ratio", output=positive, of_rows=of_rows
        )

    def noisy_scoring(self) -> NoisyScoring:
        return OfManyClasses(self) if self.positive is None else OfTwoClasses(self)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        return len(self.classes) - 1 - y

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> ClassificationSums:
        known, log_probabilities = len(self.classes), log_softmax(outputs)
        rows, seen = max(known, int(y.max(initial=0)) + 1), y < known
        cells = y.astype(np.int64) * known + self.predicted(outputs)
        losses = np.where(seen, -log_probabilities[np.arange(len(y)), y * seen], 0)
        scored = self.scored_classes
        came_true, probability = (
            y[:, None] == np.array(scored),
            np.exp(log_probabilities[:, scored]),
        )
        squares = ((probability - came_true) ** 2).sum(axis=1)
        if self.positive is None:
            squares += ~seen  # The model gives an unseen class the probability 0.
        return ClassificationSums(
            self,
            confusion=np.bincount(cells, minlength=rows * known).reshape(rows, known),
            sums=np.array([losses.sum(), squares.sum()]),
            spread=Covariances.of(np.stack([losses, squares, seen], axis=1)),
            ranking=_scores(y, outputs, scored, log_probabilities.max(axis=1)),
        )

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.stack([self.predicted(outputs) == y, np.ones(len(y))], axis=1)

    def outputs_for(self, y: np.ndarray) -> np.ndarray:
        return np.float32(100) * (y[:, None] == np.arange(len(self.classes)))

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y.copy(), probabilities(outputs)

    def headline_and_loss(
        self, y: np.ndarray, outputs: np.ndarray, class_weights: np.ndarray
    ) -> tuple[float, float]:
        if not len(class_weights):
            return super().headline_and_loss(y, outputs, class_weights)
        y, outputs = y[self.is_known(y)], outputs[self.is_known(y)]
        weights, losses = class_weights[y], -log_softmax(outputs)[np.arange(len(y)), y]
        if not weights.any():
            return np.nan, np.nan
        accuracy, loss = np.average([self.predicted(outputs) == y, losses], 1, weights)
        return accuracy, loss

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        weights = class_weights[y] if len(class_weights) else None
        return np.log(np.bincount(y, weights, len(self.classes)).clip(1e-9))

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [f"probability_{name}" for name in self.classes]
        return {
            "prediction": pd.Series(self.classes).to_numpy()[self.predicted(outputs)],
            **dict(zip(names, probabilities(outputs).T, strict=True)),
        }

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        if self.threshold is None or self.positive is None:
            class_id = tf.argmax(outputs, axis=1)
        else:
            margin = outputs[:, self.positive] - outputs[:, 1 - self.positive]
            is_positive = margin >= thresholds.as_logits(self.thresholds_in_use)
            class_id = tf.cast(is_positive if self.positive else ~is_positive, tf.int64)
        return {
            "logits": outputs,
            "probabilities": tf.nn.softmax(outputs),
            "class_id": class_id,
            "prediction": tf.gather(self.predicted_names, class_id),
        }

    @property
    def predicted_names(self) -> list[str]:
        return [str(name) for name in self.classes]


@dataclasses.dataclass(frozen=True)
class ClassificationSums(MetricSums):
    """A classifier's metric sums. An unseen label counts as wrong, but adds no loss.

    Attributes:
      confusion: a row for each true label, unseen ones last, and a column per class.
      sums: the sums of the rows' losses and of their Brier scores.
      spread: the covariances of those two and of whether a row's label was seen in training.
      rounded_to: the k of `small_counts`.
      recalibration: the calibration's slope and intercept, if sites have fitted them.
    """

    task: Annotated[Classification, Stays()]
    confusion: Annotated[np.ndarray, Sums()]
    sums: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[Scores | Histogram, Part()]
    rounded_to: Annotated[int, Stays()] = 1
    recalibration: Annotated[dict[str, calibration.Estimate] | None, Stays()] = None

    def merge(self, other: ClassificationSums) -> ClassificationSums:
        shorter, longer = sorted((self.confusion, other.confusion), key=len)
        return ClassificationSums(
            self.task,
            longer + np.pad(shorter, ((0, len(longer) - len(shorter)), (0, 0))),
            self.sums + other.sums,
            self.spread.merge(other.spread),
            self.ranking.merge(other.ranking),  # type: ignore[arg-type, union-attr]
        )

    def for_a_total(
        self, bins: Bins, is_counted: np.ndarray, keeps_spread: bool
    ) -> ClassificationSums:
        sums = super().for_a_total(bins, is_counted, keeps_spread)
        return dataclasses.replace(sums, confusion=self.cells())

    def cells(self) -> np.ndarray:
        """Returns the confusion matrix, with one last row for all the unseen labels."""
        known = len(self.task.classes)
        return np.vstack([self.confusion[:known], self.confusion[known:].sum(axis=0)])

    def rounded(self, min_count: int) -> ClassificationSums:
        return dataclasses.replace(self, rounded_to=min_count)

    def fewest_rows_behind(self) -> dict[str, int]:
        """Returns the size of the smallest group of rows that each metric tells of.

        Where nearly all rows are of one class, every metric counts the few others.
        """
        sizes = self.confusion.sum(axis=1)
        behind = dict.fromkeys(self.metrics(), int(sizes.sum() - sizes.max()))
        if self.task.positive is not None:  # Together these give the whole matrix.
            smallest = self.confusion[self.confusion > 0].min(initial=behind["f1"])
            behind |= dict.fromkeys(
                ("precision", "recall", "f1", "specificity", "npv"), int(smallest)
            )
        return behind

    def _outcomes(self) -> np.ndarray:
        """The true positives, false positives and false negatives of each true label."""
        unseen = (0, len(self.confusion) - len(self.task.classes))
        hits = np.pad(self.confusion.diagonal(), unseen)
        predicted = np.pad(self.confusion.sum(axis=0), unseen)
        return np.array([hits, predicted - hits, self.confusion.sum(axis=1) - hits])

    def _means(self) -> tuple[float | None, float | None]:
        """The loss and the Brier score."""
        rows = [self.confusion[: len(self.task.classes)].sum(), self.confusion.sum()]
        loss, brier = (finite(total / n) if n else None for total, n in zip(self.sums, rows))
        return loss, brier

    def _of_negatives(self) -> dict[str, tuple[float, float]]:
        """For two classes, the hits and the trials of the specificity and of the NPV."""
        if (k := self.task.positive) is None:
            return {}
        tn, fn, fp = small_counts.blurred(self._outcomes(), self.rounded_to)[:, 1 - k]
        return {"specificity": (tn, tn + fp), "npv": (tn, tn + fn)}

    @functools.cached_property
    def _recalibration(self) -> dict[str, calibration.Estimate]:
        if self.task.positive is None:
            return {}
        if isinstance(self.ranking, Scores) and self.can_be_recalibrated(1):
            return calibration.slope_and_intercept(self.ranking.recalibration_sums())
        return self.recalibration or calibration.UNDEFINED

    def can_be_recalibrated(self, min_count: int) -> bool:
        return self.task.positive is not None and self.confusion[:2].sum(axis=1).min() >= min_count

    def recalibrated(self, fits: dict[str, calibration.Estimate]) -> ClassificationSums:
        return dataclasses.replace(self, recalibration=fits)

    def metrics(self) -> Metrics:
        task, count, outcomes = self.task, int(self.confusion.sum()), self._outcomes()
        tp, fp, fn = small_counts.blurred(outcomes, self.rounded_to)
        right = right_rows(int(outcomes[0].sum()), count, self.rounded_to)
        averaged = (
            np.flatnonzero(tp + fp + fn) if task.positive is None else np.array([task.positive])
        )
        occurring = [column for column, k in enumerate(task.scored_classes) if tp[k] + fn[k]]
        scores, (loss, brier) = per_class_scores(tp, fp, fn), self._means()
        return {
            "num_examples": count,
            "loss": loss,
            "accuracy": right / count if count else None,
            **{name: mean(values[averaged]) if count else None for name, values in scores.items()},
            **{name: _share(*counts) for name, counts in self._of_negatives().items()},
            **rankings.areas(self.ranking, occurring),
            "brier": brier,
            "ece": calibration.expected_error(self.ranking.calibration()),
            **{name: finite(fit.value) for name, fit in self._recalibration.items()},
            **({} if task.threshold is None else {"threshold": task.threshold}),
            "positive_class": None if task.positive is None else task.classes[task.positive],
            "per_class": per_class_table(task.classes, count, outcomes, self.rounded_to),
            "confusion_matrix": small_counts.shown(
                self.confusion[: len(task.classes)], self.rounded_to
            ),
        }

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        rows, (loss, brier) = self.confusion.sum() / inflation, self._means()
        outcomes = self._outcomes()
        tp, fp, fn = small_counts.blurred(outcomes, self.rounded_to) / inflation
        right = right_rows(outcomes[0].sum(), self.confusion.sum(), self.rounded_to)
        found = {
            "loss": intervals.around(loss, self.spread.error_of_ratio(0, 2, rows), "log"),
            "accuracy": intervals.of_share(right / inflation, rows),
            "brier": intervals.around(brier, self.spread.error_of_ratio(1, None, rows), "log"),
        }
        if (k := self.task.positive) is not None:
            found |= {
                "precision": intervals.of_share(tp[k], tp[k] + fp[k]),
                "recall": intervals.of_share(tp[k], tp[k] + fn[k]),
                "f1": intervals.of_f1(tp[k], fp[k] + fn[k]),
                **self.ranking.levels(0).intervals(inflation),
                **{
                    name: intervals.of_share(hits / inflation, trials / inflation)
                    for name, (hits, trials) in self._of_negatives().items()
                },
                **{
                    name: intervals.normal(fit.value, fit.error * inflation**0.5)
                    for name, fit in self._recalibration.items()
                },
            }
        elif (tp + fn)[tp + fp + fn > 0].min(initial=rows) >= _FEWEST_OF_A_CLASS:
            found |= self._intervals_of_means(rows)
        return intervals.defined(found)

    def _intervals_of_means(self, rows: float) -> dict[str, Interval]:
        """A bootstrap of the confusion matrix, for the means over the classes."""
        from scipy import sparse

        true, predicted = np.nonzero(self.confusion)
        occurring, are_hits = np.unique(true), true == predicted

        def belonging(classes: np.ndarray, counted: np.ndarray) -> sparse.csc_array:
            """Has a 1 where a cell, by its row, counts for a class, by its column."""
            shape, cells = (len(true), len(self.confusion)), np.arange(len(true))
            return sparse.csc_array((counted.astype(int), (cells, classes)), shape)[:, occurring]

        kinds = (
            belonging(true, are_hits),
            belonging(predicted, ~are_hits),
            belonging(true, ~are_hits),
        )
        samples = intervals.resampled(self.confusion[true, predicted], rows)
        tp, fp, fn = np.concatenate([[part @ kind for kind in kinds] for part in samples], axis=1)
        scores = per_class_scores(tp, fp, fn)
        return {name: intervals.of_resamples(each.mean(axis=1)) for name, each in scores.items()}


def _share(hits: float, trials: float) -> float | None:
    return float(hits / trials) if trials else None


def _scores(y: np.ndarray, logits: np.ndarray, scored: list[int], likeliest: np.ndarray) -> Scores:
    """Returns the scores as `predict` gives them. `likeliest` is each row's top log probability."""
    largest = logits.max(axis=1)

    def of_column(column: int) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            if column == len(scored):
                return logits.argmax(axis=1) == y, np.exp(likeliest)
            shifted = logits[:, scored[column]].astype(np.float64) - largest
            return y == scored[column], np.exp(shifted + likeliest)

    return Scores(len(scored), (of_column,), has_likeliest=len(scored) > 1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Softmax in double precision, so that confident predictions keep their order."""
    return np.exp(log_softmax(logits))


def class_keys(texts: list[str]) -> list[float] | list[str]:
    """Returns the keys that labels are compared by: 1 and 1.0 are equal, as are TRUE and True.

    If two differ only in other zeros, as 042 and 0042 do, all are codes and count by their text.
    """
    numbers = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce")
    if (numbers.abs() < 2**53).all() and len(set(numbers)) >= len(_codes(texts)):
        return numbers.astype(float).tolist()
    lowered = [text.lower() for text in texts]
    return lowered if set(lowered) <= {"true", "false"} else texts


@overridable
def _codes(texts: list[str]) -> set[str]:
    """Returns the texts that surely differ. Some programs save 3 as 3.0."""
    return {text.removesuffix(".0") for text in texts}


def _typed(texts: list[str]) -> tuple[ClassName, ...]:
    """Converts class names to numbers or booleans, if those print as the same texts."""
    if texts == ["False", "True"]:
        return (False, True)
    for kind in (int, float):
        try:
            values = tuple(kind(text) for text in texts)
        except ValueError:
            continue
        if (
            all(abs(value) < np.inf for value in values)
            and [str(value) for value in values] == texts
        ):
            return values
    return tuple(texts)
