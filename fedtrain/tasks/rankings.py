"""How a model ranks some examples: each one's scores, or at a real site a histogram of them.

AUC, average precision, their curves and the choice of a threshold all follow from that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple, Self

import numpy as np

from fedtrain.answers import Counts, Stays, Sums
from fedtrain.tasks import calibration, intervals
from fedtrain.tasks.intervals import Interval

# For each column of scores, the lower edges of its bins. They ascend from 0.
Bins = tuple[np.ndarray, ...]


class Levels(NamedTuple):
    """The numbers of negative and positive examples at each score, from the highest down.

    Attributes:
      cuts: for each level, a threshold that it reaches and the next one does not.
    """

    cuts: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray

    @property
    def has_both(self) -> bool:
        return bool(self.negatives.any() and self.positives.any())

    @property
    def recalls(self) -> np.ndarray:
        return np.cumsum(self.positives) / self.positives.sum()

    @property
    def precisions(self) -> np.ndarray:
        return np.cumsum(self.positives) / np.cumsum(self.positives + self.negatives)

    @property
    def false_positive_rates(self) -> np.ndarray:
        return np.cumsum(self.negatives) / self.negatives.sum()

    def auc(self) -> float | None:
        """The chance that a positive example outscores a negative one; a tie counts half."""
        if not self.has_both:
            return None
        return float(self.negatives @ self._positives_above() / self.negatives.sum())

    def average_precision(self) -> float | None:
        if not self.positives.any():
            return None
        return float(self.positives @ self.precisions / self.positives.sum())

    def net_benefits(self, thresholds: np.ndarray) -> np.ndarray:
        """Returns the net benefit of treating from each threshold on (Vickers and Elkin, 2006).

        That is the share of true positives, less that of false ones times the threshold's odds.
        """
        treated = np.searchsorted(-self.cuts, -thresholds, "right")
        tp, fp = (np.append(0, np.cumsum(n))[treated] for n in (self.positives, self.negatives))
        return (tp - fp * thresholds / (1 - thresholds)) / (self.positives + self.negatives).sum()

    def _positives_above(self) -> np.ndarray:
        return self.recalls - self.positives / self.positives.sum() / 2

    def intervals(self, inflation: float) -> dict[str, Interval | None]:
        """Returns intervals of AUC (DeLong's) and average precision, by influence functions."""
        auc, precision = self.auc(), self.average_precision()
        negatives, positives = self.negatives.sum(), self.positives.sum()
        if auc is None or precision is None or min(negatives, positives) < 2:
            return {}
        negatives_above = self.false_positive_rates - self.negatives / negatives / 2
        auc_variance = self.positives @ (1 - negatives_above - auc) ** 2 / positives / (
            positives - 1
        ) + self.negatives @ (self._positives_above() - auc) ** 2 / negatives / (negatives - 1)
        # An example also moves the precision of every positive one that it outscores.
        shares = self.positives / np.cumsum(self.positives + self.negatives)
        raised = np.cumsum((shares * (1 - self.precisions))[::-1])[::-1]
        lowered = np.cumsum((shares * self.precisions)[::-1])[::-1]
        variance = self.positives @ (self.precisions - precision + raised) ** 2
        variance = (variance + self.negatives @ lowered**2) / positives / (positives - 1)
        return {
            "auc": intervals.around(auc, np.sqrt(auc_variance * inflation), "logit"),
            "pr_auc": intervals.around(precision, np.sqrt(variance * inflation), "logit"),
        }

    def unknown_order(self) -> tuple[float, float]:
        """The most by which the order within the levels could change AUC and average precision."""
        tied = self.negatives @ self.positives / (self.negatives.sum() * self.positives.sum())
        hits = np.cumsum(self.positives)
        before = np.cumsum(self.positives + self.negatives) - self.positives - self.negatives
        best = hits / np.maximum(before + self.positives, 1)
        worst = (hits - self.positives + 1) / (before + self.negatives + 1)
        return float(tied / 2), float(self.positives @ (best - worst) / self.positives.sum())


_NO_LEVELS = Levels(*[np.zeros(0)] * 3)


# Gives, for one scored class, whether each of some examples is of it, and their probabilities.
# The former is NaN where it is not known.
_Part = Callable[[int], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Scores:
    """For each example and each scored class, whether it is of that class, and the probability.

    They are worked out for a class at a time, so a thousand classes take no more memory than one.

    Attributes:
      classes: how many classes are scored. They are the first columns.
      has_likeliest: whether a last column has the probability of each example's likeliest class.
        The calibration is then that column's, and not the classes'.
    """

    classes: int
    parts: tuple[_Part, ...]
    has_likeliest: bool = False

    @property
    def columns(self) -> int:
        return self.classes + self.has_likeliest

    def merge(self, other: Self) -> Scores:
        return dataclasses.replace(self, parts=self.parts + other.parts)

    def _column(self, column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the known examples' classes and probabilities, and which examples those are."""
        truth, scores = map(
            np.concatenate, zip(*(part(column) for part in self.parts), strict=True)
        )
        is_known = ~np.isnan(truth)
        return truth[is_known] > 0, scores[is_known], is_known

    def levels(self, column: int) -> Levels:
        """Returns one column's examples grouped by score, or no levels if a score is NaN."""
        is_positive, scores, _ = self._column(column)
        if not len(scores) or np.isnan(scores).any():
            return _NO_LEVELS
        distinct, counts = np.unique(scores, return_counts=True)
        places = np.searchsorted(distinct, np.sort(scores[is_positive]))
        positives = np.bincount(places, minlength=len(distinct)).astype(np.float64)
        cuts = (distinct + np.append(0, distinct[:-1])) / 2
        return Levels(cuts[::-1], (counts - positives)[::-1], positives[::-1])

    def uncertainties(self) -> dict[str, float]:
        return {}

    def recalibration_sums(self) -> Callable[[np.ndarray], np.ndarray]:
        """Returns the function that `calibration.slope_and_intercept` needs, for one class."""
        return calibration.sums_of(*self._column(0)[:2])

    def calibration(self) -> np.ndarray:
        each = map(self._column, _calibrated_columns(self))
        return np.stack([calibration.binned(p, (None, p, is_true)) for is_true, p, _ in each])

    def binned(self, bins: Bins, is_counted: np.ndarray) -> Histogram:
        """Returns the histogram of the scores. `is_counted` marks one row of each subject."""
        subjects, rows, probabilities, unscored = [], [], [], []
        for column, edges in enumerate(bins):
            is_positive, scores, is_known = self._column(column)
            is_scored = ~np.isnan(scores)
            places = edges.searchsorted(scores[is_scored], "right") - 1
            counted, negatives, positives, total = (
                np.bincount(places, values[is_scored], len(edges))
                for values in (is_counted[is_known], ~is_positive, is_positive, scores)
            )
            subjects.append(counted)
            rows.append(np.column_stack([negatives, positives]))
            probabilities.append(np.column_stack([negatives + positives, total]))
            unscored.append((~is_scored).sum())
        return Histogram(
            bins,
            self.classes,
            self.has_likeliest,
            np.concatenate(subjects).astype(np.int64),
            np.concatenate(rows).astype(np.int64),
            np.concatenate(probabilities).astype(np.float32),
            np.array(unscored, np.int64),
        )


@dataclasses.dataclass(frozen=True)
class Histogram:
    """Counts of examples by their score, as real sites give them. Those in one bin count as tied.

    The arrays have a row for each bin, with one column of `Scores` after another.

    Attributes:
      rows: the negative and the positive examples.
      probabilities: the number of probabilities that were added up, and their sum.
      unscored: for each column, the examples whose score is NaN.
    """

    bins: Annotated[Bins, Stays()]
    classes: Annotated[int, Stays()]
    has_likeliest: Annotated[bool, Stays()]
    subjects: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Sums(over="subjects")]
    probabilities: Annotated[np.ndarray, Sums(over="subjects")]
    unscored: Annotated[np.ndarray, Sums()]

    def _places(self, column: int) -> slice:
        first = sum(map(len, self.bins[:column]))
        return slice(first, first + len(self.bins[column]))

    def levels(self, column: int) -> Levels:
        """Returns one column's examples grouped by bin, or no levels if a score is NaN."""
        rows = self.rows[self._places(column)]
        is_used = rows.any(axis=1) & (self.unscored[column] == 0)
        return Levels(self.bins[column][is_used][::-1], *rows[is_used][::-1].T.astype(np.float64))

    def calibration(self) -> np.ndarray:
        def of_column(column: int) -> np.ndarray:
            places, edges = self._places(column), self.bins[column]
            rows, (added, total) = self.rows[places], self.probabilities[places].T.astype(float)
            # Without masks, a site leaves out the probabilities of a bin in which it has few rows.
            centres = (edges + np.append(edges[1:], 1)) / 2
            means = np.where(added > 0, total / np.maximum(added, 1), centres)
            means = means * np.nan if self.unscored[column] else means
            return calibration.binned(means, (rows.sum(1), means * rows.sum(1), rows[:, 1]))

        return np.stack([of_column(column) for column in _calibrated_columns(self)])

    def uncertainties(self) -> dict[str, float]:
        """The most by which the means over the classes can differ from the exact ones."""
        each = map(self.levels, range(self.classes))
        bounds = [levels.unknown_order() for levels in each if levels.has_both]
        return dict(zip(("auc", "pr_auc"), np.mean(bounds, axis=0).tolist())) if bounds else {}


def _calibrated_columns(ranking: Scores | Histogram) -> Iterable[int]:
    return [ranking.classes] if ranking.has_likeliest else range(ranking.classes)


Ranking = Scores | Histogram


def areas(ranking: Ranking, columns: list[int]) -> dict[str, float | None]:
    """AUC and average precision, as means over those of `columns` for which they are defined."""
    each = [(levels.auc(), levels.average_precision()) for levels in map(ranking.levels, columns)]
    found = [[pair[k] for pair in each if pair[k] is not None] for k in (0, 1)]
    means = [float(np.mean(np.array(values, float))) if values else None for values in found]
    return dict(zip(("auc", "pr_auc"), means, strict=True))
