"""The private parts of Estimator that its backend needs."""

from __future__ import annotations

from fedtrain.bridge import tf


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
