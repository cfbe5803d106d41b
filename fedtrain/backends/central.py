"""What the Estimator and parameter-server backends share."""

from __future__ import annotations

import copy
import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from fedtrain.algorithms import stability
from fedtrain.algorithms.schedules import Schedule
from fedtrain.bridge import tf
from fedtrain.bridge.installed import keras
from fedtrain.errors import Diverged

Pairs = list[tuple[tf.Tensor, tf.Variable]]


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    optimizer: str
    clip_norm: float
    stability_guard: bool
    weight_decay: float
    schedule: Schedule


class _KerasSchedule(tf.keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule.rate(tf.cast(step, tf.float32), tf)


def make_optimizer(settings: OptimizerSettings) -> keras.Optimizer:
    """Makes an optimiser that clips and decays the summed gradients as a federated client does."""

    def adjust(pairs: Pairs) -> Pairs:
        gradients, variables = zip(*pairs, strict=True)
        if settings.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, settings.clip_norm)
        if settings.weight_decay:
            dense = map(tf.convert_to_tensor, gradients)
            gradients = tuple(g + settings.weight_decay * v for g, v in zip(dense, variables))
        # Keras refuses a constraint on a variable whose gradient comes as slices.
        pairs = list(zip(gradients, variables, strict=True))
        return [(tf.convert_to_tensor(g) if v.constraint else g, v) for g, v in pairs]

    schedule = settings.schedule
    rate = schedule.learning_rate if schedule.schedule == "constant" else _KerasSchedule(schedule)
    return keras.OPTIMIZERS[settings.optimizer](rate, gradient_transformers=[adjust])


def guarded(optimizer: keras.Optimizer, squared_norms: tf.Tensor) -> keras.Optimizer:
    """Returns a copy of the optimiser, on the same variables, that applies the stability guard."""
    replicas = tf.distribute.get_replica_context()
    mean_squared_norm = replicas.all_reduce("MEAN", tf.reduce_mean(squared_norms))

    result = copy.copy(optimizer)

    def scale(pairs: Pairs) -> Pairs:
        rate = result.learning_rate
        rate = rate(result.iterations) if callable(rate) else rate
        factor = stability.factor(mean_squared_norm, rate)
        return [(g if g is None else tf.scalar_mul(factor, g), v) for g, v in pairs]

    result.gradient_transformers = [scale, *optimizer.gradient_transformers]
    return result


def guard_record(
    schedule: Schedule, last_step: int, mean_squared_norms: ArrayLike
) -> dict[str, float]:
    """Returns the stability guard's metrics for the steps up to `last_step`."""
    steps = np.arange(last_step - np.size(mean_squared_norms), last_step).clip(0)
    return stability.record(mean_squared_norms, schedule.rate(steps))


def diverged(step: int) -> Diverged:
    return Diverged(f"Training diverged after step {step}.")
