"""Keeps the user's global settings of Keras, such as those in keras.json, from changing a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fedtrain.bridge import tf


@contextlib.contextmanager
def standard() -> Iterator[None]:
    """Gives Keras its default settings in this block. Build and call models only within it."""
    backend, precision = tf.keras.backend, tf.keras.mixed_precision
    settings = [
        (backend.image_data_format, backend.set_image_data_format, "channels_last"),
        (backend.epsilon, backend.set_epsilon, 1e-7),
        (backend.floatx, backend.set_floatx, "float32"),
        (lambda: precision.global_policy().name, precision.set_global_policy, "float32"),
    ]
    with contextlib.ExitStack() as stack:
        for read, write, default in settings:
            if (value := read()) != default:
                write(default)
                stack.callback(write, value)
        yield
