"""The metrics of a validation or a test: the task's, and those of the user's own functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from fedtrain.system import mistakes, references
from fedtrain.tasks.base import Task
from fedtrain.tasks.metrics import CUSTOM_LOSS, Metrics, finite, mean, objective


@dataclasses.dataclass(frozen=True)
class ScoringSettings:
    loss: str | Callable[..., object] | None
    metrics: str | Callable[..., object] | None


class Scoring:
    def __init__(self, task: Task, settings: ScoringSettings) -> None:
        self._task = task
        self._metrics = references.load(settings.metrics, "--metrics") if settings.metrics else None
        self._loss = None
        if settings.loss:
            from fedtrain.tasks.losses import Loss  # That loads TensorFlow.

            self._loss = Loss(task, np.zeros(0), settings.loss)

    def score(self, y: np.ndarray, outputs: np.ndarray) -> Metrics:
        metrics = self._with_custom_loss(y, outputs)
        if self._metrics and len(y):
            metrics.update(self._custom_metrics(self._metrics, y, outputs, taken=metrics))
        return metrics

    def objective(self, y: np.ndarray, outputs: np.ndarray) -> float | None:
        """The mean of the loss that is trained on."""
        return objective(self._with_custom_loss(y, outputs))

    def try_out(self, y: np.ndarray) -> None:
        """Scores made-up outputs, so that a mistake in a user's function shows before training."""
        if self._metrics or self._loss:
            shape = (len(y), self._task.num_outputs)
            self.score(y, np.random.default_rng(0).standard_normal(shape, np.float32))

    def _with_custom_loss(self, y: np.ndarray, outputs: np.ndarray) -> Metrics:
        metrics = self._task.score(y, outputs)
        if self._loss:
            from fedtrain.bridge import tf

            known = self._task.is_known(y)
            tensors = (tf.constant(values[known]) for values in (y, outputs))
            losses = self._loss.per_example(*tensors).numpy() if known.any() else np.zeros(0)
            metrics[CUSTOM_LOSS] = mean(losses.astype(np.float64))
        return metrics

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
            if name in (*taken, CUSTOM_LOSS):
                problem = f"returned {name!r}, which is a built-in metric; give yours another name"
                raise mistakes.wrong_result(function, "--metrics", problem)
            number = np.asarray(np.nan if value is None else value)
            if number.size != 1 or number.dtype.kind not in "biuf":
                problem = f"returned {name!r} as {value!r:.40}, which is not one number"
                raise mistakes.wrong_result(function, "--metrics", problem)
            figures[str(name)] = finite(number.item())
        return figures
