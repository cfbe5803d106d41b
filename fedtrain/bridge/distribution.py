"""The private parts of TensorFlow's distribution strategies that clusters need."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fedtrain.bridge import tf

_OFFERED: dict[str, object] = {}  # TensorFlow itself keeps only weak references to these.


class WorkersOnlyStrategy(tf.distribute.ParameterServerStrategy):
    """The strategy that ClusterCoordinator needs, changed to accept a cluster without a ps."""

    def _verify_args_and_config(self, cluster_resolver: object) -> None:
        pass


def iterator_spec(iterators: tf.distribute.coordinator.PerWorkerValues) -> tf.TypeSpec:
    """Returns the type under which a scheduled function receives its worker's iterator."""
    return iterators._values[0]._type_spec


def offer_by_name(name: str, function: Callable[..., list[np.ndarray]]) -> None:
    """Lets the graphs that this process is sent call a Python function.

    `tf.numpy_function` picks a name of its own, which another process cannot know.
    """
    from tensorflow.python.ops.script_ops import _py_funcs

    _py_funcs._funcs[name] = _OFFERED[name] = function


def call_by_name(
    name: str, inputs: list[tf.Tensor], results: list[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Calls the function that the process which runs the graph offers under this name."""
    outputs = tf.raw_ops.PyFunc(input=inputs, token=name, Tout=[spec.dtype for spec in results])
    return [
        tf.ensure_shape(value, spec.shape) for value, spec in zip(outputs, results, strict=True)
    ]
