"""The private parts of TensorFlow's distribution strategies that clusters need."""

from __future__ import annotations

from fedtrain.bridge import tf


class WorkersOnlyStrategy(tf.distribute.ParameterServerStrategy):
    """The strategy that ClusterCoordinator needs, changed to accept a cluster without a ps."""

    def _verify_args_and_config(self, cluster_resolver: object) -> None:
        pass


def iterator_spec(iterators: tf.distribute.coordinator.PerWorkerValues) -> tf.TypeSpec:
    """Returns the type under which a scheduled function receives its worker's iterator."""
    return iterators._values[0]._type_spec
