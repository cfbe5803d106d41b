"""Prepares a model's graph for the converters to ONNX and TFLite."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Callable, Iterator

from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from fedtrain.bridge import tf
from fedtrain.bridge.graphs import ConcreteFunction, trace
from fedtrain.bridge.installed import keras


def frozen(
    function: Callable[..., dict[str, tf.Tensor]], *specs: tf.TensorSpec
) -> ConcreteFunction:
    """Traces a function with its weights as constants, and plain loops for its recurrent layers."""
    with keras.within_loops():
        traced = trace(function, *specs)
    constant = convert_variables_to_constants_v2(traced, lower_control_flow=False)

    def named(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(sorted(traced.structured_outputs), constant(*inputs), strict=True))

    return trace(named, *specs)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what the converters print and log in this block."""
    loggers = [logging.getLogger(name) for name in ("tf2onnx", "absl", "tensorflow")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
