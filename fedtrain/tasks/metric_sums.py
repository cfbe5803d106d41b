"""The sums from which every task computes its metrics, and the scores of single classes."""

from __future__ import annotations

import abc
import dataclasses
from typing import Protocol, Self

import numpy as np

from fedtrain.tasks import small_counts
from fedtrain.tasks.calibration import Estimate
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.rankings import Bins, Ranking, Scores

ClassName = str | int | float | bool
NamedArrays = dict[str, np.ndarray]


class Ranked(Protocol):
    """What thresholds and charts need of a model's results, whether they are exact or noisy."""

    @property
    def ranking(self) -> Ranking | None: ...

    def uncertainties(self) -> dict[str, float]: ...


class MetricSums(abc.ABC):
    """The sums from which metrics are computed. Merging two gives those of all their rows.

    Attributes:
      ranking: the scores of the task's `scored_classes`, if it has any.
      spread: the covariances of single rows' figures, which give the intervals.
    """

    ranking: Ranking | None
    spread: Covariances

    @abc.abstractmethod
    def merge(self, other: Self) -> Self: ...

    @abc.abstractmethod
    def metrics(self) -> Metrics: ...

    @abc.abstractmethod
    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        """95% intervals of some metrics. `inflation` rows count as one independent row."""

    def for_a_total(self, bins: Bins, is_counted: np.ndarray, keeps_spread: bool) -> Self:
        """Returns the sums in a shape that is the same at every site, with no single row's score.

        Args:
          bins: the bins into which the scores are counted.
          is_counted: marks one row of each subject.
          keeps_spread: whether the total is going to give intervals.
        """
        ranking, spread = self.ranking, self.spread
        return dataclasses.replace(  # type: ignore[type-var]
            self,
            ranking=ranking.binned(bins, is_counted) if isinstance(ranking, Scores) else None,
            spread=spread if keeps_spread else Covariances.of(np.zeros((0, len(spread.mean)))),
        )

    def cells(self) -> np.ndarray:
        """Returns the counts of rows that the metrics show or give away."""
        return np.zeros(0, np.int64)

    def rounded(self, min_count: int) -> Self:
        """Returns sums whose metrics hide the small `cells`. See `small_counts`."""
        return self

    def can_be_recalibrated(self, min_count: int) -> bool:
        """Whether the metrics have a calibration slope, with so many rows of either class."""
        return False

    def recalibrated(self, fits: dict[str, Estimate]) -> Self:
        """Returns binned sums with the slope and the intercept, which do not follow from bins."""
        return self

    def fewest_rows_behind(self) -> dict[str, int]:
        """For each metric that tells of a group smaller than all rows, the size of that group."""
        return {}

    def uncertainties(self) -> dict[str, float]:
        """The most by which binning can have changed each metric that it affects."""
        return self.ranking.uncertainties() if self.ranking else {}


def per_class_scores(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> NamedArrays:
    """Returns each class's precision, recall and F1. A score with a zero denominator is 0."""
    return {
        "precision": tp / np.maximum(tp + fp, 1),
        "recall": tp / np.maximum(tp + fn, 1),
        "f1": 2 * tp / np.maximum(2 * tp + fp + fn, 1),
    }


def per_class_table(
    classes: tuple[ClassName, ...], rows: int | np.ndarray, outcomes: np.ndarray, rounded_to: int
) -> Metrics:
    """Returns the `per_class` table of the metrics.

    Args:
      classes: the classes' names.
      rows: the number of rows that were scored, for all classes or for each.
      outcomes: the true positives, false positives and false negatives of each class.
      rounded_to: the k of `small_counts`.
    """
    tp, fp, fn = outcomes
    scores = per_class_scores(*small_counts.blurred(outcomes, rounded_to))
    counts = {"support": tp + fn, "tp": tp, "fp": fp, "tn": rows - tp - fp - fn, "fn": fn}
    columns = {key: values.tolist() for key, values in scores.items()}
    columns |= {key: small_counts.shown(values, rounded_to) for key, values in counts.items()}
    return {
        str(name): {key: values[k] for key, values in columns.items()}
        for k, name in enumerate(classes)
    }


def right_rows(right: int, rows: int, rounded_to: int) -> float:
    """Returns the number of correct rows, blurred if it or that of the wrong rows is small."""
    if not small_counts.are_small([right, rows - right], rounded_to).any():
        return right
    return rounded_to / 2 if right < rows / 2 else rows - rounded_to / 2
