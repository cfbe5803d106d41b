"""What every task provides. Its TensorFlow methods import TensorFlow only when they are called."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from fedtrain.errors import UserError
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.likelihood import Likelihood
from fedtrain.tasks.metric_sums import ClassName, MetricSums, NamedArrays
from fedtrain.tasks.metrics import Metrics

if TYPE_CHECKING:
    from fedtrain.bridge import tf
    from fedtrain.tasks.noisy_scoring import NoisyScoring
    from fedtrain.tasks.tokens import Tokenizer

# A typed label is a class, some numbers, some zeros and ones (marks), a mask, or the model's own
# text or input.
LabelKind = Literal["class", "numbers", "marks", "mask", "text", "input"]

_ROWS_PER_SLICE, _VALUES_PER_SLICE = 2**16, 2**21


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """One kind of problem, with what was learnt about its labels.

    In these methods `y` is what `encode` returned, and `outputs` is what the model gives, with a
    row for each example.

    Attributes:
      title: what a report calls it.
      headline: the metric that is shown for each validation and each client.
      gives_logits: whether the outputs become probabilities.
      has_unbounded_gradients: whether the loss's gradient by the outputs can grow without limit.
      takes_example_losses: whether a --loss may give one value for each example, although there
        are outputs at each position.
      second_column: the option that names a column which completes the label, if there is one.
      quantile_levels: the shares at which `fit` needs quantiles of the label.
      unbounded_labels: those of a numeric label's columns that `fit` needs beyond 0 and 1.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    label_kind: ClassVar[LabelKind]
    headline: ClassVar[str]
    higher_is_better: ClassVar[bool]
    gives_logits: ClassVar[bool] = True
    has_unbounded_gradients: ClassVar[bool] = False
    takes_example_losses: ClassVar[bool] = False
    second_column: ClassVar[str] = ""
    quantile_levels: ClassVar[tuple[float, ...]] = ()
    unbounded_labels: ClassVar[slice] = slice(None)

    classes: tuple[ClassName, ...] = ()

    @classmethod
    def completed_labels(
        cls, labels: np.ndarray, clients: np.ndarray, locate: Callable[[int], str]
    ) -> np.ndarray:
        """Checks the labels of a task with a `second_column`, and returns them as it needs them.

        Args:
          labels: the label of each row, followed by the second column if that was given.
          clients: the number of each row's client.
          locate: names a row in a message.
        """
        return labels

    @classmethod
    @abc.abstractmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Self:
        """Builds the task from the statistics of the training labels."""

    def with_positive_class(self, label: str | None) -> Self:
        """Applies --positive_class, or refuses it."""
        if label:
            raise self._needs_classes("--positive_class")
        return self

    @property
    def continues_text(self) -> bool:
        """Whether the model gives outputs at each position of a text, for the token after it."""
        return self.label_kind == "text"

    @property
    def reconstructs(self) -> bool:
        """Whether an example's label is the model's own input."""
        return self.label_kind == "input"

    def for_inputs(self, shape: tuple[int, ...]) -> Self:
        """Returns the task for a model with this input, if its outputs depend on that."""
        return self

    def unscaled(self, values: np.ndarray) -> np.ndarray:
        """Returns encoded numeric labels, or outputs, in the label's own units."""
        return values

    def observed_and_predicted(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the first numeric label and its prediction, if the task has residuals."""
        return None

    def for_exact_fit(self) -> Self:
        """Returns the task as --backend=newton fits it."""
        return self

    def likelihood(self) -> Likelihood:
        """Returns the model that --backend=newton fits, or refuses the task."""
        raise UserError(f"--backend=newton cannot fit --task={self.name}; use another backend.")

    def noisy_scoring(self) -> NoisyScoring:
        """Returns how the metrics are measured under privacy per row, or refuses the task."""
        raise UserError(f"Cannot combine --privacy_unit=row with --task={self.name}. Remove one.")

    def exact_labels(self, labels: Labels) -> np.ndarray:
        """Returns the labels for the `likelihood`, which are not rounded to float32."""
        return self.encode(labels)

    @property
    def typical_time(self) -> float:
        """Roughly how long the rows are followed, if the label is a time."""
        return 0.0

    def with_baseline_hazard(self, times: Sequence[float], hazards: Sequence[float]) -> Self:
        """Returns the task with the hazard that has accumulated between each two `times`."""
        return self

    def reading(self, tokenizer: Tokenizer | None) -> Self:
        """Returns the task with the input's tokenizer, if its labels are tokens too."""
        return self

    @property
    def scored_classes(self) -> list[int]:
        """The classes whose probabilities the metric sums keep, for AUC and thresholds."""
        return []

    @property
    def decided_classes(self) -> tuple[ClassName, ...]:
        """The classes that are predicted by a threshold, in the order of `scored_classes`."""
        return ()

    @property
    def thresholds_in_use(self) -> tuple[float, ...]:
        return ()

    def with_thresholds(self, thresholds: tuple[float, ...]) -> Self:
        """Returns the task with a threshold for each of `decided_classes`, or the default."""
        return self

    @abc.abstractmethod
    def can_predict(self, labels: LabelStatistics) -> bool:
        """Whether a model for this task has outputs for all of these labels."""

    @property
    def label_names(self) -> tuple[str, ...]:
        """The label columns for which the outputs stand, where there are several."""
        return ()

    def has_the_outputs_of(self, other: Task) -> bool:
        return all(
            getattr(self, name) == getattr(other, name)
            for name in ("name", "classes", "num_outputs", "label_names")
        )

    @property
    @abc.abstractmethod
    def num_outputs(self) -> int: ...

    @property
    def output_shape(self) -> tuple[int, ...]:
        """What the model gives for one example."""
        return (self.num_outputs,)

    @abc.abstractmethod
    def encode(self, labels: Labels) -> np.ndarray:
        """The labels as the loss takes them."""

    def is_known(self, y: np.ndarray) -> np.ndarray:
        """For each example, whether its label is one that the model can predict."""
        return np.ones(len(y), bool)

    def report_unseen(self, labels: Labels, subject: str) -> None:  # noqa: B027
        """Warns of labels that the model cannot predict, or refuses them if they are the rule."""

    def class_counts(self, labels: LabelStatistics) -> np.ndarray:
        """Returns how many of the labels are of each class."""
        return np.zeros(0, np.int64)

    def weighted_counts(self, labels: LabelStatistics) -> np.ndarray:
        """Returns the total weight of each class's rows, from which --class_weights balances."""
        return np.zeros(0)

    def filled_in(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Puts the model's own prediction in place of each unknown label, as if it were right."""
        return y

    def strata(self, y: np.ndarray) -> np.ndarray:
        """One value for each example, by which a partition tells like labels from unlike ones."""
        return y.reshape(len(y), math.prod(y.shape[1:]))[:, 0]

    def class_weights(self, setting: tuple[str, ...], counts: np.ndarray) -> np.ndarray:
        """Returns the weights that --class_weights asks for, given the `weighted_counts`."""
        if setting:
            raise self._needs_classes("--class_weights")
        return np.zeros(0, np.float32)

    def _needs_classes(self, flag: str) -> UserError:
        this = "a regression" if self.name == "regression" else f"--task={self.name}"
        return UserError(f"{flag} needs classes, but this is {this}. Remove it.")

    @abc.abstractmethod
    def label_spec(self) -> tf.TensorSpec:
        """A batch of encoded labels."""

    @abc.abstractmethod
    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's loss, and its gradient by that example's outputs."""

    def position_weights(self, y: tf.Tensor) -> tf.Tensor | float | None:
        """Where an example has a label at each position, each one's weight in its loss."""
        return None

    @property
    def loss_scale(self) -> float:
        """The factor that takes `loss` to the labels' own units."""
        return 1.0

    @abc.abstractmethod
    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        """The wrong labels on which a client trains under --fault=flip_labels."""

    @abc.abstractmethod
    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> MetricSums: ...

    def slices(self, rows: int) -> Iterator[slice]:
        """Cuts `rows` rows into slices that are small enough to score in double precision."""
        size = max(1, min(_ROWS_PER_SLICE, _VALUES_PER_SLICE // math.prod(self.output_shape)))
        return (slice(start, start + size) for start in range(0, rows or 1, size))

    def metric_sums(self, y: np.ndarray, outputs: np.ndarray) -> MetricSums:
        parts_sums = (self.slice_sums(y[rows], outputs[rows]) for rows in self.slices(len(y)))
        return functools.reduce(lambda a, b: a.merge(b), parts_sums)

    def no_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `y` and `outputs` for no examples."""
        spec = self.label_spec()
        y = np.zeros((0, *spec.shape[1:]), spec.dtype.name)
        return y, np.zeros((0, *self.output_shape), np.float32)

    def empty_sums(self) -> MetricSums:
        return self.slice_sums(*self.no_rows())

    def score(self, y: np.ndarray, outputs: np.ndarray) -> Metrics:
        return self.metric_sums(y, outputs).metrics()

    @abc.abstractmethod
    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns terms for each row, whose sums give the headline metric.

        The last column is the denominator of the others. For accuracy, they are a hit and a 1.
        """

    def headline_from_ratios(self, ratios: pd.DataFrame) -> pd.Series:
        return ratios[0]

    def headline_from_sums(self, sums: np.ndarray) -> float:
        """Returns the headline metric, given the sums of `headline_parts` over some rows."""
        with np.errstate(all="ignore"):
            return self.headline_from_ratios(pd.DataFrame([sums[:-1] / sums[-1]])).iloc[0]

    def headline_by_group(
        self, y: np.ndarray, outputs: np.ndarray, groups: pd.Categorical
    ) -> pd.Series:
        """The headline metric of each group of rows; NaN for a group whose outputs are NaN."""

        def parts(rows: slice) -> np.ndarray:
            is_missing = np.isnan(outputs[rows]).any(axis=tuple(range(1, outputs.ndim)))
            return np.where(
                is_missing[:, None], np.nan, self.headline_parts(y[rows], outputs[rows])
            )

        table = pd.DataFrame(np.concatenate([parts(rows) for rows in self.slices(len(y))]))
        sums = table.groupby(groups, observed=True).sum(min_count=1)
        return self.headline_from_ratios(sums.iloc[:, :-1].div(sums.iloc[:, -1], axis=0))

    def outputs_for(self, y: np.ndarray) -> np.ndarray:
        """The outputs of a model that is sure of these labels, such as "the last value"."""
        raise NotImplementedError(f"--task={self.name} has no forecasts")

    @abc.abstractmethod
    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two arguments of a user's --metrics function."""

    def headline_and_loss(
        self, y: np.ndarray, outputs: np.ndarray, class_weights: np.ndarray
    ) -> tuple[float, float]:
        """Returns the headline metric and the loss, weighted by class, or NaN if undefined."""
        metrics = self.score(y, outputs)
        headline, loss = np.array([metrics[self.headline], metrics["loss"]], float)
        return headline, loss

    @abc.abstractmethod
    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        """The best output for a model that cannot see the features."""

    @property
    def predicted_from(self) -> tuple[str, tuple[int, ...]]:
        """The output of the export that `prediction_columns` takes, and its shape for one row."""
        return "logits", (self.num_outputs,)

    @abc.abstractmethod
    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns that `predict` writes, by name."""

    def further_columns(
        self, outputs: np.ndarray, at_times: Sequence[float], exposure: np.ndarray | None
    ) -> NamedArrays:
        """Returns the columns of `predict` that need --at_times, or the rows' exposure."""
        if at_times:
            raise UserError(f"--at_times would be ignored: the task is {self.title}. Remove it.")
        return {}

    @abc.abstractmethod
    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """What the export's signatures return."""

    def exported(self, inputs: Callable[[], tf.Tensor], outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns all that the export gives. `inputs` makes the model's, if those are needed."""
        return self.exported_outputs(outputs)

    @property
    def predicted_names(self) -> list[str]:
        """If the export's `prediction` is text, that text for each `class_id`."""
        return []


def with_row_weights(y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Appends the rows' weights to `y` as a last column, so that they are batched together."""
    return (
        y
        if weights is None
        else np.column_stack([y.reshape(len(y), -1), weights]).astype(np.float32)
    )
