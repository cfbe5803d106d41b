"""Changes an attribute of one of Keras' objects for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from fedtrain.bridge import tf


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute in this block. It bypasses `__setattr__`, where Keras would track it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def replacing_call(
    layer: tf.keras.layers.Layer, call: Callable[..., tf.Tensor]
) -> contextlib.AbstractContextManager[None]:
    unconverted = tf.autograph.experimental.do_not_convert(lambda *a, **k: call(*a, **k))
    return replacing(layer, "call", unconverted)
