"""Counts of events, over an exposure such as person-years: the Poisson loss and its metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from scipy import special

from fedtrain.answers import Part, Stays, Sums
from fedtrain.errors import UserError
from fedtrain.tasks import intervals
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.likelihood import GeneralisedLinear, Likelihood
from fedtrain.tasks.metric_sums import MetricSums, NamedArrays
from fedtrain.tasks.metrics import Metrics, finite
from fedtrain.tasks.noisy_scoring import NoisyScoring, OfCounts

if TYPE_CHECKING:
    from fedtrain.bridge import tf

# Once a prediction is this many mean counts above its label, the loss goes on as a straight line.
_FAR_ABOVE = 10


@dataclasses.dataclass(frozen=True)
class EventCounts(Task):
    """Predicts a rate. A label is a count and its exposure, which is 1 if none is given.

    The model's output is the logarithm of the rate relative to the mean `rate`. The loss is half
    the Poisson deviance, and is trained on in units of the `mean_count`.

    Attributes:
      names: the label and the --exposure_column, if there is one.
    """

    name = "counts"
    title = "counts"
    label_kind = "numbers"
    headline = "deviance"
    higher_is_better = False
    gives_logits = False
    has_unbounded_gradients = True
    second_column = "exposure_column"

    rate: float = 1.0
    mean_count: float = 1.0
    names: tuple[str, ...] = ()

    @classmethod
    def completed_labels(
        cls, labels: np.ndarray, clients: np.ndarray, locate: Callable[[int], str]
    ) -> np.ndarray:
        counts = labels[:, 0]
        exposures = labels[:, 1] if labels.shape[1] > 1 else np.where(np.isnan(counts), np.nan, 1)
        for row in np.flatnonzero((counts < 0) | (counts % 1 > 0))[:1]:
            raise UserError(
                f"{locate(row)} has the count {counts[row]:g}, but --task=counts needs whole "
                "numbers from 0 on. For a rate, give the count and its --exposure_column."
            )
        for row in np.flatnonzero(exposures <= 0)[:1]:
            raise UserError(
                f"{locate(row)} has the exposure {exposures[row]:g}, which must be above 0; "
                "correct it, or leave such rows out with a --query."
            )
        return np.column_stack([counts, exposures])

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> EventCounts:
        count, exposure = labels.moments.mean.tolist()
        if not count:
            raise UserError("The training rows have no count above 0, or too few; check --label.")
        return cls((), count / exposure, count, labels.names)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return np.shape(labels.moments.mean) == (2,)

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def num_outputs(self) -> int:
        return 1

    def encode(self, labels: Labels) -> np.ndarray:
        return labels.astype(np.float32)

    def exact_labels(self, labels: Labels) -> np.ndarray:
        return labels

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, 2])

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The straight line keeps one step that overshoots from making the next ones infinite."""
        from fedtrain.bridge import tf

        counts = y[:, :1] / self.mean_count
        # A row that only fills up a batch has the exposure 0.
        logs = outputs + tf.math.log(tf.maximum(y[:, 1:] * (self.rate / self.mean_count), 1e-30))
        highest = tf.math.log(counts + _FAR_ABOVE)
        expected = tf.exp(tf.minimum(logs, highest))
        continued = expected * (1 + tf.nn.relu(logs - highest))
        losses = continued - counts * logs + tf.math.xlogy(counts, counts) - counts
        return losses[:, 0], expected - counts

    @property
    def loss_scale(self) -> float:
        return self.mean_count

    def likelihood(self) -> Likelihood:
        def of_rows(y: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            counts, expected = self.observed_and_predicted(y, logs[:, None])
            return special.kl_div(counts, expected), expected - counts, expected

        return GeneralisedLinear(
            model="Poisson regression",
            ratio="rate ratio",
            offset=np.log(self.rate),
            of_rows=of_rows,
        )

    def noisy_scoring(self) -> NoisyScoring:
        return OfCounts(self)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.concat([tf.nn.relu(2 * self.rate * y[:, 1:] - y[:, :1]), y[:, 1:]], axis=1)

    def _rates(self, outputs: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.rate * np.exp(outputs[:, 0].astype(np.float64))

    def observed_and_predicted(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y[:, 0].astype(np.float64), self._rates(outputs) * y[:, 1]

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> CountSums:
        counts, expected = self.observed_and_predicted(y, outputs)
        with np.errstate(all="ignore"):
            errors = np.abs(expected - counts)
            each = np.column_stack([2 * special.kl_div(counts, expected), errors**2, errors])
            return CountSums(self, len(y), each.sum(axis=0), Covariances.of(each))

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        deviances = 2 * special.kl_div(*self.observed_and_predicted(y, outputs))
        return np.column_stack([deviances, np.ones(len(y))])

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.observed_and_predicted(y, outputs)

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    @property
    def _output_name(self) -> str:
        return "rate" if self.names else "prediction"

    def prediction_columns(self, outputs: np.ndarray) -> NamedArrays:
        return {self._output_name: self._rates(outputs)}

    def further_columns(
        self, outputs: np.ndarray, at_times: Sequence[float], exposure: np.ndarray | None
    ) -> NamedArrays:
        others = super().further_columns(outputs, at_times, exposure)
        return others if exposure is None else {"prediction": self._rates(outputs) * exposure}

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        return {"logits": outputs, self._output_name: self.rate * tf.exp(outputs)}


@dataclasses.dataclass(frozen=True)
class CountSums(MetricSums):
    """The metric sums of predicted counts.

    Attributes:
      sums: those of the rows' deviances, squared errors and absolute errors.
      spread: the covariances of the same three.
    """

    task: Annotated[EventCounts, Stays()]
    rows: Annotated[int, Sums()]
    sums: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None

    def merge(self, other: CountSums) -> CountSums:
        spread = self.spread.merge(other.spread)
        return CountSums(self.task, self.rows + other.rows, self.sums + other.sums, spread)

    def metrics(self) -> Metrics:
        deviance, squared, absolute = self.sums / (self.rows or np.nan)
        figures = {
            "loss": deviance / 2,
            "deviance": deviance,
            "rmse": squared**0.5,
            "mae": absolute,
        }
        return {"num_examples": self.rows, **{name: finite(v) for name, v in figures.items()}}

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        found, rows = self.metrics(), self.rows / inflation
        deviance, squared, absolute = (self.spread.error_of_ratio(n, None, rows) for n in range(3))
        errors = {
            "loss": deviance / 2,
            "deviance": deviance,
            "rmse": squared / 2 / (found["rmse"] or np.nan),
            "mae": absolute,
        }
        return intervals.defined(
            {n: intervals.around(found[n], e, "log") for n, e in errors.items()}
        )
