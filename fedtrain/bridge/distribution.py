"""The private parts of TensorFlow's distribution strategies that clusters need."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fedtrain.bridge import tf

_Nest = TypeVar("_Nest")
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


def packed(values: object) -> tf.Tensor:
    """Returns a nest of tensors as one, since each would travel in a request of its own."""
    return tf.stack([tf.io.serialize_tensor(value) for value in tf.nest.flatten(values)])


def unpacked(strings: tf.Tensor, specs: _Nest) -> _Nest:
    """Undoes `packed`. `specs` is the same nest with a TensorSpec in place of each tensor."""
    flat = tf.nest.flatten(specs)
    values = [
        tf.ensure_shape(tf.io.parse_tensor(string, spec.dtype), spec.shape)
        for string, spec in zip(tf.unstack(strings, len(flat)), flat, strict=True)
    ]
    return tf.nest.pack_sequence_as(specs, values)
