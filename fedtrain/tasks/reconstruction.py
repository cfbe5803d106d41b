"""Reconstruction: the model gives back its input, and a large error marks an unusual example."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Part, Sums
from fedtrain.tasks import intervals
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.metric_sums import MetricSums
from fedtrain.tasks.metrics import Metrics, finite

if TYPE_CHECKING:
    from fedtrain.bridge import tf


@dataclasses.dataclass(frozen=True)
class Reconstruction(Task):
    """Minimises the mean squared difference between the model's outputs and its input.

    That is the encoded input, so a table's numbers count in standard deviations, and bytes from 0
    to 1. It needs no stability guard: the loss is a mean over as many values as the input has.

    Attributes:
      shape: that of the model's input.
    """

    name = "reconstruction"
    title = "reconstruction"
    label_kind = "input"
    headline = "rmse"
    higher_is_better = False
    gives_logits = False
    takes_example_losses = True

    shape: tuple[int, ...] = ()

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Reconstruction:
        """Returns a task without a shape. `for_inputs` adds that."""
        return cls()

    def for_inputs(self, shape: tuple[int, ...]) -> Reconstruction:
        return Reconstruction(shape=shape)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return True

    @property
    def num_outputs(self) -> int:
        return self.shape[-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    def encode(self, labels: Labels) -> np.ndarray:
        """Takes the model's inputs, which are the labels as they are."""
        return np.asarray(labels, np.float32)

    def strata(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(len(y), np.int32)

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, *self.shape])

    def position_weights(self, y: tf.Tensor) -> float | None:
        return 1 / math.prod(self.shape[:-1]) if len(self.shape) > 1 else None

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.shape)))

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        errors = outputs - y
        return tf.reduce_mean(errors * errors, self._axes), errors * (2 / math.prod(self.shape))

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        return -y

    def _errors(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns each example's mean squared and mean absolute error."""
        with np.errstate(all="ignore"):
            errors = np.abs(outputs.astype(np.float64) - y)
            return np.column_stack([(errors**2).mean(self._axes), errors.mean(self._axes)])

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> ReconstructionSums:
        errors = self._errors(y, outputs)
        return ReconstructionSums(len(y), errors.sum(axis=0), Covariances.of(errors))

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.column_stack([self._errors(y, outputs)[:, 0], np.ones(len(y))])

    def headline_from_ratios(self, ratios: pd.DataFrame) -> pd.Series:
        return np.sqrt(ratios[0])

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y, outputs

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return y.mean(axis=0, dtype=np.float64)

    @property
    def predicted_from(self) -> tuple[str, tuple[int, ...]]:
        return "error", (1,)

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"error": outputs[:, 0]}

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": outputs, "prediction": outputs}

    def exported(self, inputs: Callable[[], tf.Tensor], outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return self.exported_outputs(outputs) | {"error": self.loss(inputs(), outputs)[0]}


@dataclasses.dataclass(frozen=True)
class ReconstructionSums(MetricSums):
    """The sums of the examples' mean squared and mean absolute errors, and how those vary."""

    rows: Annotated[int, Sums()]
    errors: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None

    def merge(self, other: ReconstructionSums) -> ReconstructionSums:
        spread = self.spread.merge(other.spread)
        return ReconstructionSums(self.rows + other.rows, self.errors + other.errors, spread)

    def metrics(self) -> Metrics:
        with np.errstate(all="ignore"):
            squared, absolute = self.errors / self.rows
        figures = {"loss": squared, "rmse": np.sqrt(squared), "mae": absolute}
        return {"num_examples": self.rows, **{name: finite(v) for name, v in figures.items()}}

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        metrics, rows = self.metrics(), self.rows / inflation
        loss, mae = (
            intervals.around(metrics[name], self.spread.error_of_ratio(place, None, rows), "log")
            for place, name in enumerate(("loss", "mae"))
        )
        return intervals.defined(
            {"loss": loss, "rmse": loss and np.sqrt(loss).tolist(), "mae": mae}
        )
