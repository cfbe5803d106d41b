"""The private parts of Estimator that its backend needs."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from fedtrain.bridge import tf

FeatureColumn: TypeAlias = tf.__internal__.feature_column.FeatureColumn

# This package, and the folder in which TensorFlow, Estimator and Keras are installed.
_OUR_FOLDERS = (f"{Path(__file__).parents[1]}/", f"{Path(tf.__file__).parents[1]}/")


class SaverHook(tf.estimator.CheckpointSaverHook):
    """Takes the place of Estimator's own saver hook, so that a subclass decides when to save."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder, save_steps=1, save_graph_def=False)

    @property
    def global_step(self) -> tf.Tensor:
        return self._global_step_tensor

    def save_for_evaluator(self, session: tf.compat.v1.Session, step: int) -> None:
        """Writes Estimator's own checkpoint. Without a cluster, that also runs the evaluation."""
        self._save(session, step)


@contextlib.contextmanager
def without_deprecation_warnings() -> Iterator[None]:
    """Hides what TensorFlow says of our calls and its own: all of Estimator is deprecated.

    A warning about a line of the user's own code still shows.
    """

    def is_for_the_user(record: logging.LogRecord) -> bool:
        caller = re.match(r"From (.*?):\d+: .*deprecated", record.getMessage())
        return not (caller and caller[1].startswith(_OUR_FOLDERS))

    tf.get_logger().addFilter(is_for_the_user)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_for_the_user)
