"""The metrics of a validation or a test: the task's, and those of the user's own functions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Annotated

import numpy as np

from fedtrain.answers import Counts, Part, Stays, Sums
from fedtrain.system import mistakes, references
from fedtrain.tasks import intervals
from fedtrain.tasks.base import Task
from fedtrain.tasks.metric_sums import MetricSums, NamedArrays
from fedtrain.tasks.metrics import (
    CUSTOM_LOSS,
    YIELDING,
    Metrics,
    Selection,
    finite,
)
from fedtrain.tasks.moments import Moments

_MOST_TRIED_VALUES = 2**24


@dataclasses.dataclass(frozen=True)
class ScoringSettings:
    loss: str | Callable[..., object] | None
    metrics: str | Callable[..., object] | None


@dataclasses.dataclass(frozen=True)
class Results:
    """A model's results on some rows. Those of several clients add up.

    Attributes:
      subjects_in_cells: what `sums.cells()` would be with one row of each subject.
      custom_loss: the rows' losses under --loss, if that is given.
      last_value: for a forecast, the sums of `headline_parts` if the last known label is repeated.
      inflation: how many rows are worth one independent row, as a mean over the rows.
      own_metrics: what --metrics gives. It needs all the rows at once, so it does not add up.
    """

    task: Annotated[Task, Stays()]
    subjects: Annotated[np.ndarray, Counts()]
    sums: Annotated[MetricSums, Part(over="subjects")]
    subjects_in_cells: Annotated[np.ndarray | None, Sums(over="subjects")]
    custom_loss: Annotated[Moments | None, Sums(over="subjects")]
    last_value: Annotated[np.ndarray | None, Sums(over="subjects")]
    inflation: Annotated[Moments, Sums(over="subjects")]
    own_metrics: Annotated[Metrics, Stays()]

    def has_small_counts(self, min_count: int) -> bool:
        if self.subjects_in_cells is None or min_count == 1:
            return False
        return bool((np.asarray(self.subjects_in_cells)[self.sums.cells() > 0] < min_count).any())

    def metrics(
        self, with_intervals: bool = False, min_count: int = 1, is_rounded: bool = False
    ) -> Metrics:
        """Returns the metrics. They give away no count of fewer than `min_count` subjects.

        With `is_rounded` the counts are rounded even if none is small.
        """
        is_rounded = is_rounded or self.has_small_counts(min_count)
        sums = self.sums.rounded(min_count) if is_rounded else self.sums
        metrics = sums.metrics() | ({"rounded_to": min_count} if is_rounded else {})
        if (losses := self.custom_loss) is not None:
            metrics[CUSTOM_LOSS] = finite(losses.mean) if losses.count else None
        if self.last_value is not None:
            name = f"last_value_{self.task.headline}"
            metrics[name] = finite(self.task.headline_from_sums(self.last_value))
        if with_intervals:
            found = sums.intervals(max(1.0, float(self.inflation.mean)))
            metrics["intervals"] = {n: v for n, v in found.items() if n not in self.own_metrics}
        return metrics | self.own_metrics


class Scoring:
    def __init__(self, task: Task, settings: ScoringSettings) -> None:
        self._task = task
        self._metrics = references.load(settings.metrics, "--metrics") if settings.metrics else None
        self._loss = None
        if settings.loss:
            from fedtrain.tasks.losses import Loss  # That loads TensorFlow.

            self._loss = Loss(task, np.zeros(0), settings.loss)

    def results(
        self, y: np.ndarray, outputs: np.ndarray, last_y: np.ndarray | None = None
    ) -> Results:
        """Scores the outputs. For a forecast's test, `last_y` has each row's last known label."""
        task, last_value, inflation = self._task, None, 1.0
        if last_y is not None:
            last_value = task.headline_parts(y, task.outputs_for(last_y)).sum(axis=0, dtype=float)
            # Forecasts that follow each other err alike, so they are worth fewer independent rows.
            inflation = intervals.inflation_of(task.headline_parts(y, outputs)[:, 0])
        results = Results(
            task,
            subjects=np.array(len(y)),
            sums=task.metric_sums(y, outputs),
            subjects_in_cells=None,
            custom_loss=self._custom_losses(y, outputs),
            last_value=last_value,
            inflation=Moments(len(y), np.array(inflation), np.zeros(())),
            own_metrics={},
        )
        if not self._metrics or not len(y):
            return results
        own = self._custom_metrics(self._metrics, y, outputs, results.metrics())
        return dataclasses.replace(results, own_metrics=own)

    def score(self, y: np.ndarray, outputs: np.ndarray) -> Metrics:
        return self.results(y, outputs).metrics()

    def objective(self, y: np.ndarray, outputs: np.ndarray) -> float | None:
        """The mean of the loss that is trained on."""
        if (losses := self._custom_losses(y, outputs)) is not None:
            return finite(losses.mean) if losses.count else None
        return self._task.score(y, outputs)["loss"]

    def try_out(self, y: np.ndarray, select_by: str | None = None) -> None:
        """Scores made-up outputs, so that a mistake in a user's function shows before training."""
        if not (self._metrics or self._loss or select_by):
            return
        y = y[: _MOST_TRIED_VALUES // math.prod(self._task.output_shape) + 1]
        shape = (len(y), *self._task.output_shape)
        metrics = self.score(y, np.random.default_rng(0).standard_normal(shape, np.float32))
        if select_by:
            Selection.of(select_by).check(metrics)

    def figures_by_row(self, y: np.ndarray, outputs: np.ndarray) -> NamedArrays:
        """Returns the figures of the task's `NoisyScoring`, and each row's --loss if any."""
        figures = self._task.noisy_scoring().figures(y, outputs)
        if self._loss:
            figures[CUSTOM_LOSS] = np.full(len(y), np.nan)
            figures[CUSTOM_LOSS][self._task.is_known(y)] = self._losses_of_known(y, outputs)
        return figures

    def _custom_losses(self, y: np.ndarray, outputs: np.ndarray) -> Moments | None:
        if not self._loss:
            return None
        with np.errstate(all="ignore"):  # The losses of a model that has diverged are not finite.
            return Moments.of(self._losses_of_known(y, outputs))

    def _losses_of_known(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        from fedtrain.bridge import tf

        assert self._loss is not None
        known = self._task.is_known(y)
        tensors = (tf.constant(values[known]) for values in (y, outputs))
        return self._loss.per_example(*tensors).numpy() if known.any() else np.zeros(0)

    def _custom_metrics(
        self, function: Callable[..., object], y: np.ndarray, outputs: np.ndarray, taken: Metrics
    ) -> Metrics:
        with mistakes.explaining_errors(function, "--metrics"):
            result = function(*self._task.labels_and_predictions(y, outputs))
        if not isinstance(result, Mapping):
            problem = (
                f"returned {'nothing' if result is None else type(result).__name__}, not a dict"
            )
            raise mistakes.wrong_result(function, "--metrics", problem)
        figures = {}
        for name, value in result.items():
            if name in (*taken, CUSTOM_LOSS) and name not in YIELDING:
                problem = f"returned {name!r}, which is a built-in metric; give yours another name"
                raise mistakes.wrong_result(function, "--metrics", problem)
            number = np.asarray(np.nan if value is None else value)
            if number.size != 1 or number.dtype.kind not in "biuf":
                problem = f"returned {name!r} as {value!r:.40}, which is not one number"
                raise mistakes.wrong_result(function, "--metrics", problem)
            figures[str(name)] = finite(number.item())
        return figures
