"""How each task's metrics follow from noisy counts and means, for privacy per row.

A row may add only a bounded amount to an answer. So it falls into one cell of a few tables, and has
a few figures that are clipped. docs/privacy.md says what that does to each metric.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from fedtrain.tasks.metric_sums import NamedArrays, per_class_scores, per_class_table
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.rankings import Histogram

if TYPE_CHECKING:
    from fedtrain.tasks.classification import Classification
    from fedtrain.tasks.counts import EventCounts
    from fedtrain.tasks.multilabel import Multilabel
    from fedtrain.tasks.regression import Regression
    from fedtrain.tasks.survival import Survival

Figures = Mapping[str, float]
_SUREST_MISTAKE = 4.0  # A row's cross-entropy counts as no more than this above that of a guess.


class NoisyScoring:
    """By default a metric is the mean of the figure of its name, and there are no tables.

    In these methods `edges` are the lower edges of the bins of probability, and `cells` holds the
    noisy counts, which may be negative.

    Attributes:
      bounds: for each figure, the most that it counts as, or None if the rows must show that.
      shares: the metrics that lie between 0 and 1.
    """

    bounds: Mapping[str, float | None]
    shares: tuple[str, ...] = ()

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        """Returns each row's figures. One that is not known is NaN."""
        raise NotImplementedError

    def reach(self, figure: str) -> float:
        """Returns by what factor a figure may pass the range that shows through the noise.

        A mean of errors needs their tail, and one of squared errors needs more of it.
        """
        return {"target": 1, "squared": 4}.get(figure.partition(" ")[0], 2)

    def shape(self, edges: np.ndarray) -> tuple[int, ...]:
        """Returns the number of tables, and the shape of each."""
        return (0, 0)

    def cells(self, y: np.ndarray, outputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Returns for each row and table the flat index of its cell, or -1."""
        return np.zeros((len(y), 0), int)

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        """Returns the metrics that are single numbers. One that is not known is NaN."""
        return dict(means)

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        """Returns the other entries of the metrics."""
        return {}

    def ranking(self, cells: np.ndarray, edges: np.ndarray) -> Histogram | None:
        return None

    def lost_to_bins(self, cells: np.ndarray, edges: np.ndarray) -> dict[str, float]:
        """Returns by how much some metrics could be higher, were the order within bins known."""
        ranking = self.ranking(cells, edges)
        return ranking.uncertainties() if ranking else {}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.clip(above / np.maximum(below, 1e-9), 0, 1)


def _whole(counts: np.ndarray) -> np.ndarray:
    return np.rint(counts).clip(0).astype(np.int64)


class _OfScores(NoisyScoring):
    """Counts the negative and the positive rows in each bin of probability, for each label."""

    task: Classification | Multilabel
    shares = (
        "accuracy", "precision", "recall", "f1", "micro_f1", "specificity", "npv", "auc", "pr_auc",
        "brier",
    )  # fmt: skip

    def _scores(self, y: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's truth, which is 0, 1 or NaN, and its log odds, for each label."""
        raise NotImplementedError

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        return self.task.predicted(outputs)

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        truth, log_odds = self._scores(y, outputs)
        known = (~np.isnan(truth)).sum(axis=1)
        losses = np.logaddexp(0, (1 - 2 * truth) * log_odds)
        each = {"loss": losses, "brier": (special.expit(log_odds) - truth) ** 2}
        return {
            name: np.where(np.isnan(truth), 0, values).sum(axis=1) / np.where(known, known, np.nan)
            for name, values in each.items()
        }

    def shape(self, edges: np.ndarray) -> tuple[int, ...]:
        return (len(self.task.scored_classes), 2, len(edges))

    def cells(self, y: np.ndarray, outputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
        truth, log_odds = self._scores(y, outputs)
        bins = edges.searchsorted(special.expit(log_odds), "right") - 1
        # A score that lies on the threshold goes to the side of the model's own decision.
        first = edges.searchsorted(self.task.thresholds_in_use or 0.5)
        bins = np.where(self._decisions(outputs), bins.clip(first), bins.clip(max=first - 1))
        bins = bins.clip(0, len(edges) - 1)
        return np.where(np.isnan(truth + log_odds), -1, (truth == 1) * len(edges) + bins)

    def _outcomes(self, cells: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Returns each label's true and false positives, and its false and true negatives."""
        is_above = edges >= np.reshape(self.task.thresholds_in_use or 0.5, (-1, 1, 1))
        (fp, tp), (tn, fn) = ((cells * side).sum(axis=2).T for side in (is_above, ~is_above))
        return np.array([tp, fp, fn, tn]).clip(0)

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        # The noise cancels out in these sums, as it would not if the counts were clipped first.
        negatives, positives = cells[:, 0, ::-1], cells[:, 1, ::-1]
        hits, called = positives.cumsum(axis=1), (positives + negatives).cumsum(axis=1)
        pairs = hits[:, -1].clip(0) * negatives.sum(axis=1)
        by_label = per_class_scores(*self._outcomes(cells, edges)[:3]) | {
            "auc": _ratio((negatives * (hits - positives / 2)).sum(axis=1), pairs),
            "pr_auc": _ratio((positives * _ratio(hits, called)).sum(axis=1), hits[:, -1]),
        }
        return {name: values.mean() for name, values in by_label.items()} | dict(means)

    def ranking(self, cells: np.ndarray, edges: np.ndarray) -> Histogram:
        rows = _whole(cells).transpose(0, 2, 1).reshape(-1, 2)
        bins, nothing = (edges,) * len(cells), np.zeros(len(cells), int)
        return Histogram(bins, len(cells), False, rows.sum(axis=1), rows, 0.0 * rows, nothing)


@dataclasses.dataclass(frozen=True)
class OfTwoClasses(_OfScores):
    task: Classification
    bounds = {"loss": math.log(2) + _SUREST_MISTAKE, "brier": 1.0}

    def _scores(self, y: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positive = self.task.scored_classes[0]
        truth = np.where(self.task.is_known(y), y == positive, np.nan)
        return truth[:, None], (outputs[:, positive] - outputs[:, 1 - positive])[:, None]

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        return (self.task.predicted(outputs) == self.task.positive)[:, None]

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        tp, fp, fn, tn = self._outcomes(cells, edges)[:, 0]
        return {
            "accuracy": float(_ratio(tp + tn, tp + fp + fn + tn)),
            **super().metrics(cells, edges, means, variances),
            "specificity": float(_ratio(tn, tn + fp)),
            "npv": float(_ratio(tn, tn + fn)),
        }

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        task, (tp, fp, fn, tn) = self.task, _whole(self._outcomes(cells, edges)[:, 0])
        confusion = np.array([[tn, fp], [fn, tp]] if task.positive else [[tp, fn], [fp, tn]])
        threshold = {} if task.threshold is None else {"threshold": task.threshold}
        return {**threshold, "positive_class": task.decided_classes[0], **_of(confusion, task)}


def _outcomes_of(confusion: np.ndarray) -> np.ndarray:
    hits = confusion.diagonal()
    return np.array([hits, confusion.sum(axis=0) - hits, confusion.sum(axis=1) - hits]).clip(0)


def _of(confusion: np.ndarray, task: Classification) -> Metrics:
    table = per_class_table(task.classes, confusion.sum(), _outcomes_of(confusion), 1)
    return {"per_class": table, "confusion_matrix": confusion.tolist()}


@dataclasses.dataclass(frozen=True)
class OfSeveralLabels(_OfScores):
    task: Multilabel
    bounds = {**OfTwoClasses.bounds, "accuracy": 1.0}

    def _scores(self, y: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y, outputs.astype(np.float64)

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        is_right = ((self.task.predicted(outputs) == (y > 0)) | np.isnan(y)).all(axis=1)
        return super().figures(y, outputs) | {"accuracy": is_right.astype(float)}

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        pooled = per_class_scores(*self._outcomes(cells, edges)[:3].sum(axis=1))
        return {"micro_f1": float(pooled["f1"]), **super().metrics(cells, edges, means, variances)}

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        outcomes = _whole(self._outcomes(cells, edges))
        table = per_class_table(self.task.classes, outcomes.sum(axis=0), outcomes[:3], 1)
        for scores, threshold in zip(table.values(), self.task.thresholds_in_use, strict=True):
            scores["threshold"] = threshold
        return {"per_class": table}


@dataclasses.dataclass(frozen=True)
class OfManyClasses(NoisyScoring):
    """Counts the confusion matrix. Its noise grows with the classes, so accuracy is a figure."""

    task: Classification
    shares = ("accuracy", "precision", "recall", "f1")

    @property
    def bounds(self) -> dict[str, float | None]:  # type: ignore[override]
        return {"loss": math.log(self.task.num_outputs) + _SUREST_MISTAKE, "accuracy": 1.0}

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        is_known = self.task.is_known(y)
        own = np.take_along_axis(outputs, (y * is_known)[:, None], axis=1)[:, 0]
        losses = np.where(is_known, special.logsumexp(outputs, axis=1) - own, np.nan)
        return {"loss": losses, "accuracy": (self.task.predicted(outputs) == y).astype(float)}

    def shape(self, edges: np.ndarray) -> tuple[int, ...]:
        return (1, self.task.num_outputs, self.task.num_outputs)

    def cells(self, y: np.ndarray, outputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
        places = y.astype(np.int64) * self.task.num_outputs + self.task.predicted(outputs)
        return np.where(self.task.is_known(y), places, -1)[:, None]

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        scores = per_class_scores(*_outcomes_of(cells[0]))
        return dict(means) | {name: values.mean() for name, values in scores.items()}

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        return {"positive_class": None, **_of(_whole(cells[0]), self.task)}


@dataclasses.dataclass(frozen=True)
class OfRegression(NoisyScoring):
    """Each target has three figures, in the scale that it is trained in."""

    task: Regression

    @property
    def bounds(self) -> dict[str, float | None]:  # type: ignore[override]
        kinds = ("squared", "absolute", "target")
        return {f"{kind} {n}": None for n in range(self.task.width) for kind in kinds}

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        errors = np.abs(outputs.astype(np.float64) - y)
        kinds = {"squared": errors**2, "absolute": errors, "target": y}
        return {f"{kind} {n}": v[:, n] for kind, v in kinds.items() for n in range(y.shape[1])}

    def _by_target(self, means: Figures, variances: Figures) -> NamedArrays:
        squared, absolute, variance = (
            np.array([figures[f"{kind} {n}"] for n in range(self.task.width)]).clip(0)
            for figures, kind in ((means, "squared"), (means, "absolute"), (variances, "target"))
        )
        return {
            "loss": squared * self.task.loss_scale,
            "rmse": np.sqrt(squared) * self.task.scale,
            "mae": absolute * self.task.scale,
            "r2": 1 - squared / np.where(variance > 0, variance, np.nan),
        }

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        return {name: values.mean() for name, values in self._by_target(means, variances).items()}

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        each = self._by_target(means, variances)
        per_target = {
            target: {n: None if np.isnan(each[n][k]) else each[n][k] for n in ("rmse", "mae", "r2")}
            for k, target in enumerate(self.task.names)
        }
        return {"per_target": per_target} if per_target else {}


@dataclasses.dataclass(frozen=True)
class OfCounts(NoisyScoring):
    task: EventCounts
    bounds = dict.fromkeys(("deviance", "squared", "mae"))

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        counts, expected = self.task.observed_and_predicted(y, outputs)
        errors = np.abs(expected - counts)
        return {
            "deviance": 2 * special.kl_div(counts, expected),
            "squared": errors**2,
            "mae": errors,
        }

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        deviance, squared, absolute = np.array([means[name] for name in self.bounds]).clip(0)
        return {"loss": deviance / 2, "deviance": deviance, "rmse": squared**0.5, "mae": absolute}


@dataclasses.dataclass(frozen=True)
class OfSurvival(NoisyScoring):
    """Counts the censored rows and the events, by interval of time and bin of risk.

    A total does not show who is at which client, so the c-index is over the pairs of all rows.
    """

    task: Survival
    bounds = dict.fromkeys(["loss"])
    shares = ("c_index",)

    def figures(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        return {"loss": self.task.interval_losses(y, outputs)}

    def shape(self, edges: np.ndarray) -> tuple[int, ...]:
        return (1, 2, len(self.task.times), len(edges[::2]))

    def cells(self, y: np.ndarray, outputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
        (times, events), risks = (each.T for each in self.task.labels_and_predictions(y, outputs))
        intervals, bins = (
            np.searchsorted(self.task.times[1:], times),
            edges[::2].searchsorted(risks),
        )
        places = np.ravel_multi_index(
            (events == 1, intervals, bins - 1), self.shape(edges)[1:], "clip"
        )
        return np.where(np.isnan(times + risks), -1, places)[:, None]

    @staticmethod
    def _pairs(cells: np.ndarray) -> tuple[float, float, float]:
        """Returns the surely concordant pairs, those left open, and the comparable ones."""
        events, everyone = cells[0, 1], cells[0].sum(axis=0)
        later = everyone[::-1].cumsum(axis=0)[::-1] - everyone
        of_one_interval = events.sum(axis=1) @ everyone.sum(axis=1) / 2
        return (
            (events * (later.cumsum(axis=1) - later)).sum(),
            (events * later).sum() + of_one_interval,
            events.sum(axis=1) @ later.sum(axis=1) + of_one_interval,
        )

    def metrics(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> dict[str, float]:
        concordant, tied, comparable = self._pairs(cells)
        return {**means, "c_index": (concordant + tied / 2) / max(comparable, 1e-9)}

    def tables(
        self, cells: np.ndarray, edges: np.ndarray, means: Figures, variances: Figures
    ) -> Metrics:
        return {"num_events": int(_whole(cells[0, 1].sum()))}

    def lost_to_bins(self, cells: np.ndarray, edges: np.ndarray) -> dict[str, float]:
        _, tied, comparable = self._pairs(cells)
        return {"c_index": float(np.clip(tied / 2 / max(comparable, 1e-9), 0, 0.5))}
