"""Runs a traced Keras model on other variables than its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedtrain.bridge import tf
from fedtrain.bridge.graphs import ConcreteFunction


def call_on(
    concrete: ConcreteFunction,
    arguments: object,
    variables: Sequence[tf.Variable],
    handles: Sequence[tf.Tensor],
) -> Any:
    """Calls a concrete function, in any graph, with `handles` in place of `variables`.

    Building a model again inside a graph would break users' code that sets weights, and makes Keras
    swap the base classes of its layers for the whole process. TensorFlow has no public way to
    rebind captures; its version is pinned.
    """
    replacements = {id(v.handle): handle for v, handle in zip(variables, handles, strict=True)}

    def rebound(captured: tf.Tensor) -> tf.Tensor:
        if id(captured) in replacements:
            return replacements[id(captured)]
        return captured if captured.dtype == tf.resource else tf.constant(captured.numpy())

    return concrete._call_flat(
        tf.nest.flatten(arguments), list(map(rebound, concrete.captured_inputs))
    )
