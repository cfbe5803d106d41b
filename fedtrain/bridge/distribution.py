"""The private parts of TensorFlow's distribution strategies that clusters need."""

from __future__ import annotations

from collections.abc import Sequence

from fedtrain.bridge import tf


class WorkersOnlyStrategy(tf.distribute.ParameterServerStrategy):
    """ClusterCoordinator needs this strategy, which would refuse a cluster without a ps."""

    def _verify_args_and_config(self, cluster_resolver: object) -> None:
        pass


def iterator_spec(iterators: tf.distribute.coordinator.PerWorkerValues) -> tf.TypeSpec:
    """The type under which a scheduled function receives its worker's iterator."""
    return iterators._values[0]._type_spec


def create_slots(
    optimizer: tf.keras.optimizers.legacy.Optimizer, variables: Sequence[tf.Variable]
) -> None:
    """Makes the optimiser's variables before its first step, so that a checkpoint can fill them."""
    optimizer._create_all_weights(variables)
