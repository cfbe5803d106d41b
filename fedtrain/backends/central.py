"""What the Estimator and parameter-server backends share."""

from __future__ import annotations

import functools
from typing import Any

from fedtrain.algorithms import schedules
from fedtrain.backends.cluster.job import Job
from fedtrain.bridge import tf
from fedtrain.config import Config
from fedtrain.errors import RunError

_legacy = tf.keras.optimizers.legacy  # the newer ones do not run in Estimator's graphs
_OPTIMIZERS = {
    "sgd": _legacy.SGD,
    "momentum": functools.partial(_legacy.SGD, momentum=0.9),
    "adagrad": _legacy.Adagrad,
    "adam": _legacy.Adam,
    "ftrl": _legacy.Ftrl,
}


class _Schedule(tf.keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, config: Config) -> None:
        self._config = config

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return schedules.learning_rate(self._config, tf.cast(step, tf.float32), tf)


def make_optimizer(config: Config) -> Any:
    """Clips and decays as a federated client does, after replicas' gradients are summed."""

    def adjust(pairs: list[tuple[Any, tf.Variable]]) -> list[tuple[Any, tf.Variable]]:
        gradients, variables = zip(*pairs, strict=True)
        if config.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, config.clip_norm)
        if config.weight_decay:
            dense = map(tf.convert_to_tensor, gradients)
            gradients = tuple(g + config.weight_decay * v for g, v in zip(dense, variables))
        return list(zip(gradients, variables, strict=True))

    rate = config.learning_rate if config.schedule == "constant" else _Schedule(config)
    return _OPTIMIZERS[config.optimizer](rate, gradient_transformers=[adjust])


def diverged(step: int) -> RunError:
    return RunError(
        f"Training diverged after step {step}. Lower --learning_rate, set --clip_norm, or scale "
        "the features. The last good checkpoint is kept."
    )


def next_pause(job: Job, step: int) -> int:
    """The next step at which to record, validate or save."""
    config = job.config
    intervals = [every for every in (config.eval_every, config.checkpoint_every) if every]
    return min([config.steps, *((step // every + 1) * every for every in intervals)])
