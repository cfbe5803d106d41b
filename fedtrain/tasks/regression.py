"""Numeric targets: the mean squared error, and the metrics of the residuals."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Part, Stays, Sums
from fedtrain.errors import UserError
from fedtrain.tasks import intervals
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.likelihood import GeneralisedLinear, Likelihood
from fedtrain.tasks.metric_sums import MetricSums
from fedtrain.tasks.metrics import Metrics, finite, mean
from fedtrain.tasks.moments import Moments
from fedtrain.tasks.noisy_scoring import NoisyScoring, OfRegression

if TYPE_CHECKING:
    from fedtrain.bridge import tf

_MOST_TARGETS_WITH_INTERVALS = 32  # Their covariances grow with the square of the number.


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """Predicts numbers. It trains on (target - mean) / scale, and reports in the target's units.

    Several columns of a table each have their own mean and scale. No one unit fits them all, so
    their `loss` stays the standardised one that is trained on.

    Attributes:
      names: the label columns, where a table has several.
    """

    name = "regression"
    title = "regression"
    label_kind = "numbers"
    headline = "rmse"
    higher_is_better = False
    gives_logits = False
    has_unbounded_gradients = True

    width: int = 1
    mean: float | tuple[float, ...] = 0.0
    scale: float | tuple[float, ...] = 1.0
    names: tuple[str, ...] = ()

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Regression:
        means, deviations = labels.moments.mean, np.sqrt(labels.moments.variance)
        if not standardise:
            return cls(width=len(means), names=labels.names)
        scales = np.where(deviations > 0, deviations, 1.0)
        if len(means) == 1:
            return cls(mean=means.item(), scale=scales.item())
        return cls((), len(means), tuple(means.tolist()), tuple(scales.tolist()), labels.names)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return np.shape(labels.moments.mean) == (self.width,)

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def num_outputs(self) -> int:
        return self.width

    def encode(self, labels: Labels) -> np.ndarray:
        return self.exact_labels(labels).astype(np.float32)

    def exact_labels(self, labels: Labels) -> np.ndarray:
        if labels.shape[1] != self.width:
            raise UserError(f"The target has {labels.shape[1]} columns; expected {self.width}.")
        return (labels - self.mean) / self.scale

    def likelihood(self) -> Likelihood:
        if self.width > 1:
            raise UserError(f"--backend=newton fits one --label at a time, and not {self.width}.")
        return GeneralisedLinear(
            model="least squares",
            offset=np.ravel(self.mean).item(),
            scale=np.ravel(self.scale).item(),
            estimates_variance=True,
            of_rows=_half_squared_errors,
        )

    def observed_and_predicted(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.unscaled(y)[:, 0], self.unscaled(outputs)[:, 0]

    def unscaled(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64) * self.scale + self.mean

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, self.width])

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        errors = outputs - self.filled_in(y, outputs)
        return tf.reduce_mean(errors * errors, axis=1), errors * (2 / self.width)

    def filled_in(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.where(tf.math.is_nan(y), tf.stop_gradient(outputs), y) if self.width > 1 else y

    @property
    def loss_scale(self) -> float:
        return 1.0 if isinstance(self.scale, tuple) else self.scale**2

    def noisy_scoring(self) -> NoisyScoring:
        return OfRegression(self)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        return -y

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> RegressionSums:
        targets, is_known = self.unscaled(y), ~np.isnan(y)
        with np.errstate(all="ignore"):
            errors = np.where(is_known, self.unscaled(outputs) - targets, 0)
            squared, absolute = errors**2, np.abs(errors)
            values = np.where(is_known, y, 0).astype(np.float64)
            each = [squared, absolute, values, values**2, is_known]
        spread = Covariances.of(np.hstack(each) if self._has_intervals else np.zeros((0, 0)))
        sums = squared.sum(axis=0), absolute.sum(axis=0)
        return RegressionSums(self, Moments.of_known(targets), *sums, spread)

    @property
    def _has_intervals(self) -> bool:
        return self.width <= _MOST_TARGETS_WITH_INTERVALS

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        is_known = ~np.isnan(y)
        squared_errors = np.where(is_known, self.unscaled(outputs) - self.unscaled(y), 0) ** 2
        if not self.names:  # The targets of an array share one unit, so their errors are pooled.
            squared_errors, is_known = squared_errors.mean(axis=1), is_known.mean(axis=1)
        return np.column_stack([squared_errors, is_known, np.ones(len(y))])

    def headline_from_ratios(self, ratios: pd.DataFrame) -> pd.Series:
        half = ratios.shape[1] // 2
        return np.sqrt(ratios.iloc[:, :half] / ratios.iloc[:, half:].to_numpy()).mean(axis=1)

    def outputs_for(self, y: np.ndarray) -> np.ndarray:
        return y

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = (len(y),) if self.width == 1 else y.shape
        return self.unscaled(y).reshape(shape), self.unscaled(outputs).reshape(shape)

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return np.nanmean(y, axis=0)

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [f"prediction_{name}" for name in self.names or range(self.width)]
        names = names if self.width > 1 else ["prediction"]
        return dict(zip(names, self.unscaled(outputs).T, strict=True))

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": outputs, "prediction": outputs * self.scale + self.mean}


def _half_squared_errors(
    y: np.ndarray, predictors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    errors = predictors - y[:, 0]
    return errors**2 / 2, errors, np.ones(len(y))


@dataclasses.dataclass(frozen=True)
class RegressionSums(MetricSums):
    """A regression's metric sums, for each output. A metric is the mean over the outputs.

    Attributes:
      spread: the covariances of the squared and absolute errors, the encoded targets, their
        squares, and whether they are known.
    """

    task: Annotated[Regression, Stays()]
    targets: Annotated[Moments, Sums()]
    squared_errors: Annotated[np.ndarray, Sums()]
    absolute_errors: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None

    def merge(self, other: RegressionSums) -> RegressionSums:
        return RegressionSums(
            self.task,
            self.targets.merge(other.targets),
            self.squared_errors + other.squared_errors,
            self.absolute_errors + other.absolute_errors,
            self.spread.merge(other.spread),
        )

    @property
    def _loss_units(self) -> np.ndarray:
        """What each target's squared error is multiplied by in the loss."""
        return self.task.loss_scale / np.square(np.broadcast_to(self.task.scale, self.task.width))

    def metrics(self) -> Metrics:
        known = self.targets.total_weight
        is_scored = known > 0 if known.any() else slice(None)
        with np.errstate(all="ignore"):  # Without rows or without variance, a figure is None.
            loss = mean((self.squared_errors * self._loss_units / known)[is_scored])
            each = {
                "rmse": np.sqrt(self.squared_errors / known),
                "mae": self.absolute_errors / known,
                "r2": 1 - self.squared_errors / self.targets.squared_deviations,
            }
        metrics: Metrics = {"num_examples": self.targets.count, "loss": loss}
        metrics |= {name: mean(values[is_scored]) for name, values in each.items()}
        if self.task.names:
            metrics["per_target"] = {
                target: {name: finite(values[k]) for name, values in each.items()}
                for k, target in enumerate(self.task.names)
            }
        return metrics

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        if not self.spread.count:
            return {}
        metrics, width, rows = self.metrics(), self.task.width, self.targets.count / inflation
        means, nothing = self.spread.mean.reshape(5, width), np.zeros(width)
        if not means[4].all():
            return {}
        # Each figure is a mean over the rows in which its target is known, and so a ratio.
        figures = means[:4] / means[4]
        squared, _, target, target_squared = figures

        def interval(value: float | None, *gradients: np.ndarray) -> Interval | None:
            by_means = np.array(gradients) / means[4]
            gradient = np.append(by_means, -(by_means * figures).sum(axis=0)) / width
            return intervals.around(value, self.spread.standard_error(gradient, rows), "log")

        with np.errstate(all="ignore"):
            variance = target_squared - target**2
            by_errors = 1 / (variance * np.square(self.task.scale))
            by_variance = squared * by_errors / variance
            found = {
                "loss": interval(metrics["loss"], self._loss_units, *[nothing] * 3),
                "rmse": interval(metrics["rmse"], 0.5 / np.sqrt(squared), *[nothing] * 3),
                "mae": interval(metrics["mae"], nothing, np.ones(width), nothing, nothing),
            }
        # Targets follow each other far more closely than errors do, which `inflation` leaves out.
        if metrics["r2"] is not None and inflation == 1:
            gradients = (by_errors, nothing, 2 * target * by_variance, -by_variance)
            unexplained = interval(1 - metrics["r2"], *gradients)
            found["r2"] = unexplained and [1 - unexplained[1], 1 - unexplained[0]]
        return intervals.defined(found)
